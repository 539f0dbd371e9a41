{{- if .Values.standby.enabled }}
{{- range include "walferry.pipelines" . | fromJsonArray }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .fullname }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "walferry.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  # A blocked pipeline is not ready, and must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "walferry.releaseSelector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ .component | quote }}
{{- end }}
{{- end }}
