{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "shardline.name" . }}
  labels: {{- include "shardline.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ toJson .Values.disruptionBudget.maxUnavailable }}
  # A replica that lacks a host serves nobody, so its other pods must not hold a drain up.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "shardline.selector" . | nindent 6 }}
{{- end }}
