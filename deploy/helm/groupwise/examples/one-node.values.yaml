# A standing cluster on one node with 4 GPUs of 48 GB or more, 32 CPUs and 224 GiB. Train one-node.config.yaml on it.
storage:
  accessMode: ReadWriteOnce
  size: 200Gi
head:
  cpus: 2
  nodeSelector: &node {nvidia.com/gpu.present: "true"}
  tolerations: &gpu
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
# One pod holds all four GPUs, and with no rollout pods the samplers share them with the learner.
learner: {replicas: 1, gpus: 4, cpus: 20, memoryGiB: 144, shmGiB: 32, nodeSelector: *node, tolerations: *gpu}
rollout: {replicas: 0}
reward: {replicas: 1, cpus: 4, nodeSelector: *node, tolerations: *gpu}
service: {nodeSelector: *node, tolerations: *gpu}
