# A standing cluster on one node with one GPU of 24 GB or more, 12 CPUs and 48 GiB. Train one-gpu.config.yaml on it.
storage:
  accessMode: ReadWriteOnce
  size: 50Gi
head:
  cpus: 2
  memoryGiB: 8
  shmGiB: 2
  nodeSelector: &node {nvidia.com/gpu.present: "true"}
  tolerations: &gpu
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
learner: {replicas: 1, gpus: 1, cpus: 6, memoryGiB: 26, shmGiB: 4, nodeSelector: *node, tolerations: *gpu}
rollout: {replicas: 0}  # the learner's pod samples too
reward: {replicas: 1, cpus: 2, memoryGiB: 6, shmGiB: 2, nodeSelector: *node, tolerations: *gpu}
service: {nodeSelector: *node, tolerations: *gpu}
