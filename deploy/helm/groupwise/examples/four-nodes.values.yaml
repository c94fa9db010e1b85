# One run on 4 nodes with 8 GPUs of 80 GB: two learn, and up to two spot nodes sample. Install it with
#   --values four-nodes.values.yaml --set-file job.config=four-nodes.config.yaml
# The storage class, node labels and RDMA resource are examples; use your cluster's.
mode: job
storage:
  storageClassName: shared-filesystem
  size: 2Ti
# Only rollout pods go on spot nodes: the others hold state that a checkpoint needs.
head:
  cpus: 8
  memoryGiB: 32
  shmGiB: 8
  nodeSelector: &on-demand {karpenter.sh/capacity-type: on-demand}  # the submitter's too
learner:
  replicas: 2
  gpus: 8
  cpus: 64
  memoryGiB: 800
  shmGiB: 64
  runtimeClassName: nvidia
  nodeSelector: *on-demand
  tolerations: &gpu
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
rollout:
  replicas: 1
  maxReplicas: 2
  gpus: 8
  cpus: 64
  memoryGiB: 400
  shmGiB: 64
  runtimeClassName: nvidia
  nodeSelector: {karpenter.sh/capacity-type: spot}
  tolerations: *gpu
reward: {replicas: 2, cpus: 16, memoryGiB: 48, shmGiB: 16, nodeSelector: *on-demand}
rdma:
  enabled: true
nccl:
  env:
    NCCL_SOCKET_IFNAME: eth0
service:
  replicas: 2
