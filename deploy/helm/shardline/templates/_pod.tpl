{{/* The pod of both workloads. It takes `root` and, with several hosts, the number of its `replica`. */}}
{{- define "shardline.pod" -}}
{{- $values := .root.Values -}}
{{- $name := include "shardline.name" .root -}}
{{- $several := include "shardline.spansHosts" .root -}}
{{- $gpus := int $values.gpusPerHost -}}
{{- $device := ternary "cuda" "cpu" (gt $gpus 0) -}}
{{- $resources := deepCopy $values.resources -}}
{{- if $gpus }}{{ $resources = merge $resources (dict "limits" (dict $values.gpuResource $gpus)) }}{{ end -}}
{{- $secrets := dict "HF_TOKEN" $values.secrets.hubToken "API_KEY" $values.secrets.apiKey -}}
{{- if $several -}}
{{- $token := $values.secrets.clusterToken -}}
{{- $own := dict "name" (printf "%s-cluster" $name) "key" $token.key -}}
{{- $_ := set $secrets "SHARDLINE_CLUSTER_TOKEN" (ternary $own $token (empty $token.name)) -}}
{{- end -}}
metadata:
  labels:
    {{- include "shardline.labels" .root | nindent 4 }}
    {{- if $several }}
    shardline/replica: {{ .replica | quote }}
    {{- end }}
    {{- with $values.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with $values.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  # A Service's variables could be taken for the launcher's.
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $values.shutdown.unlistSeconds $values.shutdown.drainSeconds 15 }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $field := list "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
  {{- with get $values $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  containers:
    - name: shardline
      image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default (printf "%s-%s" .root.Chart.AppVersion $device)) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        - {{ printf "--model-id=%s" $values.model.id | quote }}
        {{- with $values.model.revision }}
        - {{ printf "--revision=%s" . | quote }}
        {{- end }}
        - --device={{ $device }}
        - --num-shard={{ mul $values.hosts (int $values.shardsPerHost | default (max $gpus 1)) }}
        # Every address that the pod has, of IPv4 and IPv6.
        - "--hostname=::"
        # Not every runtime lets a user other than root open port 80.
        - --port=8080
        {{- if $values.service.grpcPort }}
        - --grpc-port=8081
        {{- end }}
        {{- if $several }}
        - --nnodes={{ int $values.hosts }}
        - --node-rank=$(POD_INDEX)
        - --master-addr={{ $name }}-{{ .replica }}-0.{{ $name }}-hosts
        - --master-port=29500
        {{- end }}
        - --graceful-termination-timeout={{ int $values.shutdown.drainSeconds }}
        - --json-output
        {{- with $values.otlpEndpoint }}
        - {{ printf "--otlp-endpoint=%s" . | quote }}
        - --otlp-service-name={{ $name }}
        {{- end }}
        {{- range $values.args }}
        {{- /* Helm reads every number as a float, and would print a large one with an exponent. */}}
        - {{ ternary . (toJson .) (kindIs "string" .) | quote }}
        {{- end }}
      env:
        - {name: HF_HOME, value: /data}
        {{- if $several }}
        - name: POD_INDEX
          valueFrom:
            fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
        {{- end }}
        {{- range $variable, $secret := $secrets }}
        {{- if $secret.name }}
        - name: {{ $variable }}
          valueFrom:
            secretKeyRef: {{ toJson $secret }}
        {{- end }}
        {{- end }}
        {{- with $values.env }}{{ toYaml . | nindent 8 }}{{ end }}
      ports:
        - {name: http, containerPort: 8080}
        {{- if $values.service.grpcPort }}
        - {name: grpc, containerPort: 8081}
        {{- end }}
        {{- if $several }}
        # Only a leader listens here.
        - {name: hosts, containerPort: 29500}
        {{- end }}
      # The port opens at once, and the launcher watches its own shards. Killing a pod for being unready
      # would cut a long download short, or lose the answers that a restart of the shards keeps.
      startupProbe:
        httpGet: {path: /live, port: http}
        periodSeconds: 1
        failureThreshold: 60
      livenessProbe:
        httpGet: {path: /live, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 3
      lifecycle:
        preStop:
          exec: {command: [sleep, {{ int $values.shutdown.unlistSeconds | quote }}]}
      resources: {{ toJson $resources }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: cache, mountPath: /data}
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        {{- if $values.model.existingClaim }}
        - {name: model, mountPath: /model, readOnly: true}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemory }}}
    {{- if $values.cache.existingClaim }}
    - name: cache
      persistentVolumeClaim: {claimName: {{ quote $values.cache.existingClaim }}}
    {{- else if not $values.cache.sizePerHost }}
    - {name: cache, emptyDir: {}}
    {{- end }}
    {{- with $values.model.existingClaim }}
    - name: model
      persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
    {{- end }}
{{- end }}
