{{/* The release's name, marked as walferry's. */}}
{{- define "walferry.fullname" -}}
{{- contains "walferry" .Release.Name | ternary .Release.Name (printf "%s-walferry" .Release.Name) -}}
{{- end }}

{{- define "walferry.releaseSelector" -}}
app.kubernetes.io/name: walferry
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "walferry.labels" -}}
{{ include "walferry.releaseSelector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{/* The entries of `pipelines`, as JSON. A release that lists none has one. */}}
{{- define "walferry.entries" -}}
{{- $originals := list }}
{{- range $entry, $own := .Values.pipelines }}
  {{- if $own.original }}
    {{- $originals = append $originals $entry }}
  {{- end }}
{{- end }}
{{- if gt (len $originals) 1 }}
  {{- fail (printf "only one pipeline can be the original, but %s are" (join " and " $originals)) }}
{{- end }}
{{- .Values.pipelines | default (dict "pipeline" (dict "original" true)) | toJson }}
{{- end }}

{{/* The entry that is `given` in the value `field`: by default the only one, or the original. */}}
{{- define "walferry.entry" -}}
{{- $entries := include "walferry.entries" .root | fromJson }}
{{- $chosen := .given | default "" }}
{{- range $entry, $own := $entries }}
  {{- if and (not $chosen) (or $own.original (eq (len $entries) 1)) }}
    {{- $chosen = $entry }}
  {{- end }}
{{- end }}
{{- if not (hasKey $entries $chosen) }}
  {{- fail (printf "%s must name one of: %s" .field (keys $entries | sortAlpha | join ", ")) }}
{{- end }}
{{- $chosen }}
{{- end }}

{{/* The name of the Job for a `pipeline`. It changes only with the command and its id. */}}
{{- define "walferry.jobName" -}}
{{- $job := .root.Values.job }}
{{- $digest := list .pipeline.fullname $job.args ($job.id | default "" | toString) | toJson | sha256sum | trunc 8 }}
{{- printf "%s-job-%s" (trunc 50 .pipeline.fullname | trimSuffix "-") $digest }}
{{- end }}

{{/* Refuses an upgrade that would remove or rename a running pipeline, whose slot would go on holding WAL. */}}
{{- define "walferry.refuseOrphans" -}}
{{- if .Release.IsUpgrade }}
  {{- $names := list }}
  {{- range include "walferry.pipelines" . | fromJsonArray }}
    {{- $names = append $names (toString .settings.NAME) }}
  {{- end }}
  {{- $selector := include "walferry.releaseSelector" . | fromYaml }}
  {{- range (lookup "apps/v1" "Deployment" .Release.Namespace "").items }}
    {{- $labels := pick (.metadata.labels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" }}
    {{- $name := dig "spec" "template" "metadata" "annotations" "walferry/pipeline" "" . }}
    {{- if and (deepEqual $labels $selector) .spec.replicas (not (has $name $names)) }}
      {{- fail (printf "these values have no pipeline named %s, whose slot would go on holding WAL. To keep the pipeline of a release that had only one, list it under `pipelines` with `original: true`. To retire it, first set `stopped`, and run the Job [drop, --yes]" $name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The release's pipelines as a JSON array, each with the shared values merged in, and checked. */}}
{{- define "walferry.pipelines" -}}
{{- $pipelines := list }}
{{- $owners := dict }}
{{- range $entry, $own := include "walferry.entries" . | fromJson }}
  {{- $suffix := empty $own.original | ternary (printf "-%s" $entry) "" }}
  {{- $component := empty $own.original | ternary $entry "pipeline" }}
  {{- $settings := dict "NAME" (print $.Release.Name $suffix) "SCRATCH_BYTES" $.Values.scratch.sizeLimit }}
  {{- if $.Values.envFrom }}
    {{- /* The pod's spec rests on these, so envFrom, which the chart cannot read, must not change them. */}}
    {{- $_ := merge $settings (dict "DELIVERY" "exactly-once" "DRAIN_SECONDS" 20 "HTTP_PORT" 8080) }}
  {{- end }}
  {{- $secrets := dict }}
  {{- range $layer := list $.Values $own }}
    {{- range $name, $value := $layer.settings }}
      {{- $_ := set $settings $name $value }}
      {{- $_ := unset $secrets $name }}
    {{- end }}
    {{- range $name, $reference := $layer.secretSettings }}
      {{- $_ := set $secrets $name $reference }}
      {{- $_ := unset $settings $name }}
    {{- end }}
  {{- end }}

  {{- range $name := list "POSTGRES_URL" "KAFKA_BOOTSTRAP_SERVERS" }}
    {{- if not (or (get $settings $name) (hasKey $secrets $name) $.Values.envFrom) }}
      {{- fail (printf "%s is required: set it in settings, secretSettings or envFrom" $name) }}
    {{- end }}
  {{- end }}
  {{- range $name, $_ := $settings }}
    {{- if regexMatch "(PASSWORD|PASSPHRASE|_SECRET|_TOKEN|_KEY_PEM|^HASH_KEY)$" $name }}
      {{- fail (printf "settings.%s would be readable in the Deployment: move it to secretSettings" $name) }}
    {{- end }}
  {{- end }}
  {{- if regexMatch "://[^/@]*:[^/@]*@|(^|[ ?&])(ssl)?password *=" (get $settings "POSTGRES_URL" | toString) }}
    {{- fail "settings.POSTGRES_URL holds a password: move the password, or the whole URL, to secretSettings" }}
  {{- end }}

  {{- $fenced := get $settings "DELIVERY" | toString | trim | lower | ne "at-least-once" }}
  {{- if and $.Values.standby.enabled (not $fenced) }}
    {{- fail "standby.enabled needs DELIVERY exactly-once: under at-least-once nothing stops a former leader from writing" }}
  {{- end }}

  {{- range $name, $mirror := $.Values.mirrors }}
    {{- $followed := include "walferry.entry" (dict "root" $ "given" $mirror.pipeline "field" (printf "mirrors.%s.pipeline" $name)) }}
    {{- if and (eq $followed $entry) (not (hasKey $secrets "CONSUMER_METADATA")) }}
      {{- if regexMatch "^(false|f|no|n|off|0)$" (get $settings "CONSUMER_METADATA" | toString | trim | lower) }}
        {{- fail (printf "mirrors.%s needs CONSUMER_METADATA: remove that setting, and the chart turns it on" $name) }}
      {{- end }}
      {{- $_ := set $settings "CONSUMER_METADATA" true }}
    {{- end }}
  {{- end }}

  {{- $slot := get $settings "SLOT" | default $settings.NAME }}
  {{- range $claim := list (print "component " $component) (print "NAME " $settings.NAME) (print "SLOT " $slot) }}
    {{- if hasKey $owners $claim }}
      {{- fail (printf "pipelines %s and %s share the %s: each needs its own" (get $owners $claim) $entry $claim) }}
    {{- end }}
    {{- $_ := set $owners $claim $entry }}
  {{- end }}

  {{- $pipelines = append $pipelines (dict
    "fullname" (print (include "walferry.fullname" $) $suffix)
    "entry" $entry
    "component" $component
    "stopped" (or $.Values.stopped $own.stopped)
    "settings" $settings
    "secrets" $secrets
    "fenced" $fenced
    "resources" (mergeOverwrite (deepCopy $.Values.resources) ($own.resources | default dict))
  ) }}
{{- end }}
{{- toJson $pipelines }}
{{- end }}
