{{- $pipelines := dict }}
{{- range include "walferry.pipelines" . | fromJsonArray }}
  {{- $_ := set $pipelines .entry . }}
{{- end }}
{{- /* Another name than the daemons', so that their monitor and disruption budget leave mirrors out. */}}
{{- $selector := dict "app.kubernetes.io/name" "walferry-mirror" "app.kubernetes.io/instance" .Release.Name }}
{{- $labels := include "walferry.labels" . | fromYaml | merge (deepCopy $selector) }}

{{- range $entry, $mirror := .Values.mirrors }}
{{- $pipeline := include "walferry.entry" (dict "root" $ "given" $mirror.pipeline "field" (printf "mirrors.%s.pipeline" $entry)) | get $pipelines }}
{{- if regexMatch "://[^/@]*:[^/@]*@|[?&](ssl)?password=" $mirror.to }}
  {{- fail (printf "mirrors.%s.to holds a password: put it in a Secret, and name that in mirrors.%s.password" $entry $entry) }}
{{- end }}
{{- /* A mirror only reads Kafka. It gets neither the source's password nor the key of the hashes. */}}
{{- $needed := "^(NAME|TOPIC_PREFIX|DELIVERY|HTTP_HOST|STALL_SECONDS|METRICS_TABLE_LABEL|(KAFKA|SCHEMA_REGISTRY|LOG|VERIFY)_.*)$" }}
{{- $inherited := dict "settings" dict "secrets" dict }}
{{- range $kind, $chosen := $inherited }}
  {{- range $name, $value := get $pipeline $kind }}
    {{- if regexMatch $needed $name }}
      {{- $_ := set $chosen $name $value }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if not (or $inherited.settings.KAFKA_BOOTSTRAP_SERVERS $inherited.secrets.KAFKA_BOOTSTRAP_SERVERS $mirror.envFrom) }}
  {{- fail (printf "a mirror does not get the daemon's envFrom: set KAFKA_BOOTSTRAP_SERVERS in settings, or in mirrors.%s.envFrom" $entry) }}
{{- end }}
{{- $env := $mirror.extraEnv | default list }}
{{- with $mirror.password }}
  {{- $env = prepend $env (dict "name" "PGPASSWORD" "valueFrom" (dict "secretKeyRef" .)) }}
{{- end }}
{{- $args := list "mirror" "--port=8080" (print "--to=" $mirror.to) }}
{{- range $mirror.rename }}
  {{- $args = append $args (print "--rename=" .) }}
{{- end }}
{{- range $mirror.history }}
  {{- $args = append $args (print "--history=" .) }}
{{- end }}
{{- with $mirror.onTableFault }}
  {{- $args = append $args (print "--on-table-fault=" .) }}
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
    {{- include "walferry.pod" (dict
      "root" $
      "labels" (merge (dict "app.kubernetes.io/component" $entry) $labels)
      "pipeline" $pipeline.settings.NAME
      "args" (concat $args (list "--") ($mirror.tables | default list))
      "settings" $inherited.settings
      "secrets" $inherited.secrets
      "env" $env
      "envFrom" $mirror.envFrom
      "resources" (mergeOverwrite (deepCopy $.Values.resources) ($mirror.resources | default dict))
      "port" 8080
    ) | nindent 4 }}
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
        - action: replace
          targetLabel: mirror
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
{{- end }}
