{{- include "walferry.refuseOrphans" . }}
{{- range include "walferry.pipelines" . | fromJsonArray }}
{{- $component := dict "app.kubernetes.io/component" .component }}
{{- $selector := include "walferry.releaseSelector" $ | fromYaml | merge (deepCopy $component) }}
{{- $labels := include "walferry.labels" $ | fromYaml | merge (deepCopy $component) }}
{{- $spec := dict "terminationGracePeriodSeconds" (.settings.DRAIN_SECONDS | default 20 | float64 | ceil | add 10) }}
{{- if and $.Values.standby.enabled (not $.Values.affinity) }}
  {{- /* Only preferred: were it required, an update's third pod would wait for ever on two nodes. */}}
  {{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $selector) }}
  {{- $preferred := list (dict "weight" 100 "podAffinityTerm" $term) }}
  {{- $_ := set $spec "affinity" (dict "podAntiAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" $preferred)) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .fullname }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- if .stopped }}
  replicas: 0
  {{- else }}
  replicas: {{ $.Values.standby.enabled | ternary 2 1 }}
  {{- end }}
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
      {{- toYaml $selector | nindent 6 }}
  template:
    {{- include "walferry.pod" (dict
      "root" $
      "labels" $labels
      "pipeline" .settings.NAME
      "args" (list "run")
      "settings" .settings
      "secrets" .secrets
      "env" $.Values.extraEnv
      "envFrom" $.Values.envFrom
      "resources" .resources
      "port" (.settings.HTTP_PORT | default 8080)
      "spec" $spec
    ) | nindent 4 }}
{{- end }}
