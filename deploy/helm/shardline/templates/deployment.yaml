{{- if not (include "shardline.spansHosts" .) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "shardline.name" . }}
  labels: {{- include "shardline.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  # The default of ten minutes is too short to download a large model.
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels: {{- include "shardline.selector" . | nindent 6 }}
  template: {{- include "shardline.pod" (dict "root" .) | nindent 4 }}
{{- end }}
