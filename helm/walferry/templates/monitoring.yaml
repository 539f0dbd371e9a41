{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
# Pods rather than a Service's endpoints: a blocked pod is not ready, and that is when its metrics matter.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "walferry.fullname" $ }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "walferry.labels" $ | fromYaml | merge (deepCopy .labels) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "walferry.releaseSelector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
      # The rules and the dashboard find a pipeline by these two labels.
      relabelings:
        - action: replace
          targetLabel: job
          replacement: walferry
        - action: replace
          targetLabel: pipeline
          sourceLabels: [__meta_kubernetes_pod_annotation_walferry_pipeline]
{{- end }}
{{- end }}

{{- with .Values.monitoring.rules }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "walferry.fullname" $ }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "walferry.labels" $ | fromYaml | merge (deepCopy .labels) | toYaml | nindent 4 }}
spec:
  {{- /* The file is valid for any Prometheus as it is, and a comment names each number that is a value here. */}}
  {{- $rules := $.Files.Get "files/alerts.yml" }}
  {{- range $name, $value := .thresholds }}
    {{- $pattern := printf "[0-9.]+([^0-9\n]*# threshold: %s\n)" $name }}
    {{- $rules = regexReplaceAll $pattern $rules (print (toJson $value | trimAll "\"") "${1}") }}
  {{- end }}
  {{- $rules | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "walferry.fullname" $ }}-dashboard
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "walferry.labels" $ | fromYaml | merge (deepCopy .labels) | toYaml | nindent 4 }}
data:
  walferry.json: |
    {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
