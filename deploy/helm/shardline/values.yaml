image:
  # No image is published: build the Dockerfile, and push it to a registry of yours.
  repository: shardline
  # By default the chart's appVersion, with `-cuda`, or with `-cpu` if `gpusPerHost` is 0.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A hub id, or a folder under /model.
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: ""
  # A PersistentVolumeClaim to mount read-only at /model.
  existingClaim: ""

# More of the launcher's flags, and more variables in a container's own form.
args: []
env: []

# Copies of the model, each on `hosts` pods. One host makes a Deployment; several, a StatefulSet a replica.
replicas: 1
hosts: 1
# 0 serves on the CPU.
gpusPerHost: 1
gpuResource: nvidia.com/gpu
# 0 means one for each GPU, or one on a CPU.
shardsPerHost: 0
# The GPUs are added to these. The launcher plans within the memory limit.
resources: {}
# /dev/shm, which NCCL uses. It counts against the memory limit.
sharedMemory: 1Gi

# Downloaded models, at /data. With neither of these, they last as long as the pod.
cache:
  # Shared by all pods, so it must allow that.
  existingClaim: ""
  # With several hosts: the size of a claim for each pod.
  sizePerHost: ""
  storageClassName: ""

# Each names a Secret of yours, and a key in it.
secrets:
  hubToken: {name: "", key: token}
  apiKey: {name: "", key: token}
  # Without a name, the chart makes one and keeps it over upgrades.
  clusterToken: {name: "", key: token}

service:
  type: ClusterIP
  # An address of each family that the cluster has. Some load balancers need SingleStack.
  ipFamilyPolicy: PreferDualStack
  port: 80
  # 0 serves no gRPC.
  grpcPort: 0

shutdown:
  # A pod that is deleted serves on for this long, while proxies learn of it.
  unlistSeconds: 10
  # Then its open requests get this long. The pod's grace period is the sum, and 15 s more.
  drainSeconds: 90

# For one host. Without a spare GPU, swap the two.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# With several hosts, lets other pods reach only the HTTP and gRPC ports. Nothing else guards the ports of
# gloo and NCCL, which the cluster token does not cover.
networkPolicy:
  enabled: true

# For one host. It needs an adapter that offers `tgi_queue_size` as a pod metric.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  waitingRequestsPerReplica: 4

# It needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

otlpEndpoint: ""

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""
