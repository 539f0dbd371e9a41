{{- range include "walferry.pipelines" . | fromJsonArray }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .fullname }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "walferry.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ .component | quote }}
spec:
  replicas: {{ $.Values.standby.enabled | ternary 2 1 }}
  strategy:
    {{- if .fenced }}
    # The new pod stands by, which counts as ready, and takes over when the old one stops.
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
    {{- else }}
    # Under at-least-once nothing fences the old pod, so it must be gone before the new one starts.
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- include "walferry.releaseSelector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ .component | quote }}
  template:
    metadata:
      labels:
        {{- include "walferry.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ .component | quote }}
        {{- with $.Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        walferry/pipeline: {{ .settings.NAME | quote }}
        {{- with $.Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "walferry.fullname" $ }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ .settings.DRAIN_SECONDS | default 20 | float64 | ceil | add 10 }}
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
          args: [run]
          env:
            {{- range $name, $value := .settings }}
            - name: WALFERRY_{{ $name }}
              {{- /* Kubernetes reads $$ as $, and $(A) as a variable. */}}
              value: {{ kindIs "string" $value | ternary $value (toRawJson $value) | replace "$" "$$" | quote }}
            {{- end }}
            {{- range $name, $_ := .secrets }}
            - name: WALFERRY_{{ $name }}_FILE
              value: /etc/walferry/secrets/{{ $name }}
            {{- end }}
            {{- with $.Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ .settings.HTTP_PORT | default 8080 }}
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
          resources:
            {{- toYaml .resources | nindent 12 }}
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
            {{- range $name, $_ := $.Values.certificates }}
            - name: certificates-{{ $name }}
              mountPath: /etc/walferry/certificates/{{ $name }}
              readOnly: true
            {{- end }}
      volumes:
        - name: scratch
          emptyDir:
            sizeLimit: {{ $.Values.scratch.sizeLimit }}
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
      {{- if $.Values.affinity }}
      affinity:
        {{- toYaml $.Values.affinity | nindent 8 }}
      {{- else if $.Values.standby.enabled }}
      affinity:
        podAntiAffinity:
          # Only preferred: were it required, an update's third pod would wait for ever on two nodes.
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "walferry.releaseSelector" $ | nindent 20 }}
                    app.kubernetes.io/component: {{ .component | quote }}
      {{- end }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with get $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
{{- end }}
