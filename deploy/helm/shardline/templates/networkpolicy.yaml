{{- if and (include "shardline.spansHosts" .) .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "shardline.name" . }}
  labels: {{- include "shardline.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "shardline.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # The launchers need only `--master-port`, which asks for the cluster token. But gloo and NCCL ask for nothing,
    # and take whichever ports are free.
    - from:
        - podSelector:
            matchLabels: {{- include "shardline.selector" . | nindent 14 }}
    - ports:
        - port: 8080
        {{- if .Values.service.grpcPort }}
        - port: 8081
        {{- end }}
{{- end }}
