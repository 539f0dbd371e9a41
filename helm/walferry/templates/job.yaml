{{- /* Under --reuse-values, a release of an earlier chart has no `job` at all. */}}
{{- with (.Values.job).args }}
{{- $entry := include "walferry.entry" (dict "root" $ "given" $.Values.job.pipeline "field" "job.pipeline") }}
{{- if and (gt (len $.Values.pipelines) 1) (not $.Values.job.pipeline) }}
  {{- fail "job.pipeline is required, since the release has several pipelines" }}
{{- end }}
{{- range $pipeline := include "walferry.pipelines" $ | fromJsonArray }}
{{- $name := include "walferry.jobName" (dict "root" $ "pipeline" $pipeline) }}
{{- /* A command such as `reset` must not run again with each upgrade that still has these values. */}}
{{- if and (eq $pipeline.entry $entry) (not (lookup "batch/v1" "Job" $.Release.Namespace $name)) }}
{{- /* Another name than the daemons', so that their Deployment, monitor and disruption budget leave it out. */}}
{{- $own := dict "app.kubernetes.io/name" "walferry-job" "app.kubernetes.io/component" $pipeline.component }}
{{- $labels := include "walferry.labels" $ | fromYaml | merge $own }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
  annotations:
    # It is the record that the command has run. Were it deleted, a rollback would run the command again.
    helm.sh/resource-policy: keep
spec:
  backoffLimit: 0
  template:
    {{- include "walferry.pod" (dict
      "root" $
      "labels" $labels
      "pipeline" $pipeline.settings.NAME
      "args" $.Values.job.args
      "settings" $pipeline.settings
      "secrets" $pipeline.secrets
      "env" $.Values.extraEnv
      "envFrom" $.Values.envFrom
      "resources" $pipeline.resources
      "spec" (dict "restartPolicy" "Never")
    ) | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
