{{/* Short enough for the suffixes that a StatefulSet's pods and revisions get. */}}
{{- define "shardline.name" -}}
{{- $full := ternary .Release.Name (printf "%s-shardline" .Release.Name) (contains "shardline" .Release.Name) -}}
{{- $full | trunc 46 | trimSuffix "-" -}}
{{- end }}

{{- define "shardline.selector" -}}
app.kubernetes.io/name: shardline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "shardline.labels" -}}
{{ include "shardline.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "shardline.spansHosts" -}}
{{- if gt (int .Values.hosts) 1 }}true{{ end -}}
{{- end }}

{{/* Values that are each valid, and would do nothing together. */}}
{{- define "shardline.checkValues" -}}
{{- $several := include "shardline.spansHosts" . -}}
{{- if and $several .Values.autoscaling.enabled -}}
{{- fail "`autoscaling.enabled` needs `hosts: 1`: scaling a StatefulSet would add hosts, not replicas" -}}
{{- else if and .Values.cache.sizePerHost (not $several) -}}
{{- fail "`cache.sizePerHost` needs several `hosts`: for one, use `cache.existingClaim`" -}}
{{- else if and .Values.cache.sizePerHost .Values.cache.existingClaim -}}
{{- fail "`cache.sizePerHost` and `cache.existingClaim` are two caches: give only one" -}}
{{- else if and .Values.cache.storageClassName (not .Values.cache.sizePerHost) -}}
{{- fail "`cache.storageClassName` needs `cache.sizePerHost`" -}}
{{- end -}}
{{- end }}
