{{- include "shardline.checkValues" . -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "shardline.name" . }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
    app.kubernetes.io/component: api
spec:
  type: {{ .Values.service.type }}
  ipFamilyPolicy: {{ .Values.service.ipFamilyPolicy }}
  selector:
    {{- include "shardline.selector" . | nindent 4 }}
    {{- if include "shardline.spansHosts" . }}
    # Only leaders take requests.
    apps.kubernetes.io/pod-index: "0"
    {{- end }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
    {{- with .Values.service.grpcPort }}
    - {name: grpc, port: {{ int . }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
{{- if include "shardline.spansHosts" . }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "shardline.name" . }}-hosts
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
    app.kubernetes.io/component: hosts
spec:
  clusterIP: None
  # Workers must find the leader before it can become ready.
  publishNotReadyAddresses: true
  selector: {{- include "shardline.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- end }}
