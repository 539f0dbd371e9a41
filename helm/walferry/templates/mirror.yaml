{{- $pipelines := dict }}
{{- range include "walferry.pipelines" . | fromJsonArray }}
  {{- $_ := set $pipelines .component . }}
{{- end }}
{{- /* Another name than the daemons', so that their monitor, alerts and disruption budget leave mirrors out. */}}
{{- $selector := dict "app.kubernetes.io/name" "walferry-mirror" "app.kubernetes.io/instance" .Release.Name }}
{{- $labels := include "walferry.labels" . | fromYaml | merge (deepCopy $selector) }}

{{- range $entry, $mirror := .Values.mirrors }}
{{- $only := eq (len $pipelines) 1 | ternary (keys $pipelines | first) "" }}
{{- $pipeline := get $pipelines ($mirror.pipeline | default $only) }}
{{- if not $pipeline }}
  {{- fail (printf "mirrors.%s.pipeline must name one of: %s" $entry (keys $pipelines | sortAlpha | join ", ")) }}
{{- end }}
{{- if regexMatch "://[^/@]*:[^/@]*@|[?&](ssl)?password=" $mirror.to }}
  {{- fail (printf "mirrors.%s.to holds a password: put it in a Secret, and name that in mirrors.%s.password" $entry $entry) }}
{{- end }}
{{- /* A mirror only reads Kafka. It gets neither the source's password nor the key of the hashes. */}}
{{- $needed := "^(NAME|TOPIC_PREFIX|DELIVERY|HTTP_HOST|STALL_SECONDS|METRICS_TABLE_LABEL|(KAFKA|SCHEMA_REGISTRY|LOG)_.*)$" }}
{{- $secrets := dict }}
{{- range $name, $reference := $pipeline.secrets }}
  {{- if regexMatch $needed $name }}
    {{- $_ := set $secrets $name $reference }}
  {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "walferry.fullname" $ }}-mirror-{{ $entry }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
    app.kubernetes.io/component: {{ $entry | quote }}
spec:
  replicas: 1
  strategy:
    # The new pod waits for the old one's lock in the target, which counts as ready.
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
      app.kubernetes.io/component: {{ $entry | quote }}
  template:
    metadata:
      labels:
        {{- toYaml $labels | nindent 8 }}
        app.kubernetes.io/component: {{ $entry | quote }}
        {{- with $.Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        walferry/pipeline: {{ $pipeline.settings.NAME | quote }}
        {{- with $.Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "walferry.fullname" $ }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
        {{- with $.Values.podSecurityContext }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: walferry
          image: "{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}"
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            {{- range concat (list "mirror" "--port=8080" (print "--to=" $mirror.to) "--") ($mirror.tables | default list) }}
            {{- /* Kubernetes reads $$ as $, and $(A) as a variable. */}}
            - {{ replace "$" "$$" . | quote }}
            {{- end }}
          env:
            {{- range $name, $value := $pipeline.settings }}
            {{- if regexMatch $needed $name }}
            - name: WALFERRY_{{ $name }}
              value: {{ kindIs "string" $value | ternary $value (toRawJson $value) | replace "$" "$$" | quote }}
            {{- end }}
            {{- end }}
            {{- range $name, $_ := $secrets }}
            - name: WALFERRY_{{ $name }}_FILE
              value: /etc/walferry/secrets/{{ $name }}
            {{- end }}
            {{- with $mirror.password }}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef:
                  {{- toYaml . | nindent 18 }}
            {{- end }}
            {{- with $mirror.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            {{- mergeOverwrite (deepCopy $.Values.resources) ($mirror.resources | default dict) | toYaml | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: scratch
              mountPath: /tmp
            {{- if $secrets }}
            - name: secrets
              mountPath: /etc/walferry/secrets
              readOnly: true
            {{- end }}
            {{- range $name, $_ := $.Values.certificates }}
            - name: certificates-{{ $name }}
              mountPath: /etc/walferry/certificates/{{ $name }}
              readOnly: true
            {{- end }}
      volumes:
        - name: scratch
          emptyDir:
            sizeLimit: {{ $.Values.scratch.sizeLimit }}
        {{- with $secrets }}
        - name: secrets
          projected:
            defaultMode: 288 # 0440
            sources:
              {{- range $name, $reference := . }}
              - secret:
                  name: {{ $reference.name | quote }}
                  items:
                    - key: {{ $reference.key | quote }}
                      path: {{ $name }}
              {{- end }}
        {{- end }}
        {{- range $name, $source := $.Values.certificates }}
        - name: certificates-{{ $name }}
          {{- if $source.secret }}
          secret:
            secretName: {{ $source.secret | quote }}
            defaultMode: 288 # 0440: libpq refuses a private key that everyone can read
          {{- else }}
          configMap:
            name: {{ $source.configMap | quote }}
          {{- end }}
        {{- end }}
      {{- range $field := list "affinity" "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with get $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
{{- end }}

{{- if and .Values.mirrors .Values.monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "walferry.fullname" . }}-mirror
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (deepCopy .Values.monitoring.podMonitor.labels) $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.monitoring.podMonitor.interval }}
      relabelings:
        - action: replace
          targetLabel: job
          replacement: walferry-mirror
        - action: replace
          targetLabel: pipeline
          sourceLabels: [__meta_kubernetes_pod_annotation_walferry_pipeline]
{{- end }}
