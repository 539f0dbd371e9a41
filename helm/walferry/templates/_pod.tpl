{{/*
The template of a pod that runs walferry once: a daemon's, a mirror's or a Job's. It takes a dict of
`root` (the chart's context), `labels`, `pipeline` (its NAME), `args`, `settings`, `secrets`, `env`, `envFrom`,
`resources`, `port` (for a pod that is probed) and `spec` (further fields of the pod's spec).
*/}}
{{- define "walferry.pod" -}}
{{- $values := .root.Values -}}
metadata:
  labels:
    {{- merge (deepCopy .labels) $values.podLabels | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "walferry/pipeline" (toString .pipeline)) $values.podAnnotations | toYaml | nindent 4 }}
spec:
  serviceAccountName: {{ include "walferry.serviceAccount" .root | quote }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- range $field, $value := merge (pick $values "affinity" "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" | deepCopy) (.spec | default dict) }}
  {{- with $value }}
  {{ $field }}:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  securityContext:
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
    {{- with $values.podSecurityContext }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  containers:
    - name: walferry
      image: {{ include "walferry.image" .root | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        {{- range .args }}
        - {{ include "walferry.literal" . }}
        {{- end }}
      env:
        {{- range $name, $value := .settings }}
        - name: WALFERRY_{{ $name }}
          value: {{ include "walferry.literal" $value }}
        {{- end }}
        {{- range $name, $_ := .secrets }}
        - name: WALFERRY_{{ $name }}_FILE
          value: /etc/walferry/secrets/{{ $name }}
        {{- end }}
        {{- with .env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .envFrom }}
      envFrom:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .port }}
      ports:
        - name: http
          containerPort: {{ . }}
      # /healthz fails only when the loop is stuck, so an outage elsewhere restarts no pod.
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
      {{- end }}
      resources:
        {{- toYaml .resources | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: scratch
          mountPath: /tmp
        {{- if .secrets }}
        - name: secrets
          mountPath: /etc/walferry/secrets
          readOnly: true
        {{- end }}
        {{- range $name, $_ := $values.certificates }}
        - name: certificates-{{ $name }}
          mountPath: /etc/walferry/certificates/{{ $name }}
          readOnly: true
        {{- end }}
        {{- with $values.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: scratch
      emptyDir:
        sizeLimit: {{ $values.scratch.sizeLimit }}
    {{- with .secrets }}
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
    {{- range $name, $source := $values.certificates }}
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
    {{- with $values.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{/* A value as an argument or a variable. Kubernetes reads $$ as $, and $(A) as a variable. */}}
{{- define "walferry.literal" -}}
{{ kindIs "string" . | ternary . (toRawJson .) | replace "$" "$$" | quote }}
{{- end }}

{{- define "walferry.image" -}}
{{- $image := .Values.image }}
{{- if $image.digest }}
  {{- print $image.repository "@" $image.digest }}
{{- else }}
  {{- print $image.repository ":" ($image.tag | default .Chart.AppVersion) }}
{{- end }}
{{- end }}

{{- define "walferry.serviceAccount" -}}
{{- $account := .Values.serviceAccount }}
{{- if and $account.name $account.annotations }}
  {{- fail "serviceAccount.name is an existing account, which the chart leaves alone: annotate it yourself, and remove serviceAccount.annotations" }}
{{- end }}
{{- $account.name | default (include "walferry.fullname" .) }}
{{- end }}
