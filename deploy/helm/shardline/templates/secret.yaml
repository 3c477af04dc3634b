{{- if and (include "shardline.spansHosts" .) (not .Values.secrets.clusterToken.name) }}
{{- $name := printf "%s-cluster" (include "shardline.name" .) }}
{{- $key := .Values.secrets.clusterToken.key }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "shardline.labels" . | nindent 4 }}
data:
  {{ quote $key }}: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" $key (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
