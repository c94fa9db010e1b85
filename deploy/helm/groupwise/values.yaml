# cluster: a standing RayCluster that takes any number of runs. job: one RayJob that frees its GPUs when it ends.
mode: cluster

# Build it from deploy/Dockerfile and push it where the cluster can pull it.
image:
  repository: groupwise
  tag: ""  # by default the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names of Secrets
rayVersion: 2.61.0  # the image's

# One volume that every pod mounts. It holds the runs and the model cache, and is kept on uninstall.
storage:
  existingClaim: ""
  storageClassName: ""
  accessMode: ReadWriteMany  # ReadWriteOnce will do if all pods are on one node
  size: 500Gi
  mountPath: /shared

# Object storage that mirrors each run, under its path in the runs folder. A run's own checkpoint.remote wins.
checkpoint:
  remote: ""  # such as s3://bucket/runs
  existingSecret: ""  # its keys become environment variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL

secrets:
  # A Secret of your own with auth_token (Ray's) and api_token. Otherwise both are generated once and kept on upgrade.
  # Set it under tools that render the chart without asking the cluster, such as Argo CD.
  existingSecret: ""
  huggingFace:
    token: ""  # kept on upgrade, so it need be given only once
    existingSecret: ""
    key: token

# The four kinds of Ray pod take the same keys; head has no replicas or GPUs.
# memoryGiB includes shmGiB, half of which is Ray's object store. gracePeriodSeconds is the time for the step under
# way and a checkpoint when the pod is evicted.
# A RayJob's submitter and the pod of `helm test` are scheduled like the head.
head:
  cpus: 4
  memoryGiB: 16
  shmGiB: 4
  gracePeriodSeconds: 600
learner:
  replicas: 1
  gpus: 1
  cpus: 8
  memoryGiB: 64
  shmGiB: 16
  gracePeriodSeconds: 600
  # maxReplicas: above replicas, Ray's autoscaler adds pods as runs ask for them
  # nodeSelector, tolerations, affinity, runtimeClassName, priorityClassName, annotations, env
rollout:
  # With 0 and no maxReplicas there are no rollout pods: the learner pods sample too, and the keys below are unused.
  # A run with rollout.colocate needs that, and learner.memoryGiB for the state that it offloads between turns.
  replicas: 1
  gpus: 1
  cpus: 8
  memoryGiB: 48
  shmGiB: 16
  gracePeriodSeconds: 30
reward:
  replicas: 1
  gpus: 0  # a reward_model with gpus needs some
  cpus: 4
  memoryGiB: 16
  shmGiB: 4
  gracePeriodSeconds: 600  # it holds the scored groups that a checkpoint saves
gpuResource: nvidia.com/gpu

# For every Ray pod, in Kubernetes' own form.
env: []
envFrom: []
volumes: []
volumeMounts: []

nccl:
  env:
    NCCL_DEBUG: WARN
rdma:
  enabled: false  # for learner and rollout pods, which must be allowed to lock memory: see docs/deploy.md
  resource: rdma/ib
  count: 1

kueue:
  queue: ""  # a LocalQueue

# With mode: job.
job:
  # config: the training config, as a mapping or as text from --set-file job.config=config.yaml
  files: {}  # name: text, saved beside it, such as rewards.py
  allowChanges: false  # passes --allow-changes
  backoffLimit: 5  # retries, each of which resumes on a new cluster
  ttlSecondsAfterFinished: 0

service:
  enabled: true
  replicas: 1
  host: 0.0.0.0
  port: 8000
  type: ClusterIP
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  # nodeSelector, tolerations, affinity
  ingress:
    enabled: false
    className: ""
    host: ""
    tlsSecret: ""
    annotations: {}
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  grafanaDashboard: false  # a ConfigMap for Grafana's sidecar

networkPolicy:
  enabled: true
  # Besides the release's own pods, these may reach Ray's dashboard and Jobs API.
  dashboardFrom:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}
  serviceFrom: []  # empty is anyone, who still needs the token

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
