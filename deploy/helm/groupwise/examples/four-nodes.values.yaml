# One run on 4 nodes with 8 GPUs of 80 GB: two learn, and up to two spot nodes sample. Install it with
#   --values four-nodes.values.yaml --set-file job.config=four-nodes.config.yaml
# The storage class, node labels and RDMA resource are examples; use your cluster's.
mode: job
storage:
  storageClassName: shared-filesystem
  size: 2Ti
head: {cpus: 8, memoryGiB: 32, shmGiB: 8}
learner:
  replicas: 2
  gpus: 8
  cpus: 64
  memoryGiB: 800
  shmGiB: 64
  runtimeClassName: nvidia
  nodeSelector: {karpenter.sh/capacity-type: on-demand}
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
reward: {replicas: 2, cpus: 16, memoryGiB: 48, shmGiB: 16}
rdma:
  enabled: true
nccl:
  env:
    NCCL_SOCKET_IFNAME: eth0
service:
  replicas: 2
