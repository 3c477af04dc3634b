{{- if include "shardline.spansHosts" . }}
{{- range $replica := until (int .Values.replicas) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "shardline.name" $ }}-{{ $replica }}
  labels: {{- include "shardline.labels" $ | nindent 4 }}
spec:
  serviceName: {{ include "shardline.name" $ }}-hosts
  replicas: {{ int $.Values.hosts }}
  # No pod is ready until all are there.
  podManagementPolicy: Parallel
  # An old leader refuses a new worker, so a rolling update would stop at its first pod.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "shardline.selector" $ | nindent 6 }}
      shardline/replica: {{ quote $replica }}
  template: {{- include "shardline.pod" (dict "root" $ "replica" $replica) | nindent 4 }}
  {{- with $.Values.cache.sizePerHost }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ . }}}
        {{- with $.Values.cache.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
{{- end }}
{{- end }}
