# Every switch that the examples leave off.
mode: job
image: {tag: "1.0", pullSecrets: [registry]}
storage: {existingClaim: mine, mountPath: /mnt/rl}
secrets:
  existingSecret: mine
  huggingFace: {existingSecret: hub, key: HF_TOKEN}
rollout:
  replicas: 0
  maxReplicas: 8
  annotations: {k8s.v1.cni.cncf.io/networks: ib}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: spot, operator: Exists}]}]
  env: [{name: NCCL_DEBUG, value: INFO}]
reward: {gpus: 1}
env: [{name: HF_HOME, value: /data/hub}]
envFrom: [{secretRef: {name: wandb}}]
volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
volumeMounts: [{name: data, mountPath: /data}]
nccl: {env: {NCCL_BUFFSIZE: 8388608}}
rdma: {enabled: true}
kueue: {queue: research}
job:
  config: {seed: 1}
  files: {rewards.py: "print('{{ text }}')\n"}
  allowChanges: true
service:
  ingress: {enabled: true, host: rl.example.com, className: nginx, tlsSecret: certificate}
  serviceMonitor: {enabled: true, labels: {release: prometheus}}
  grafanaDashboard: true
networkPolicy:
  serviceFrom: [{namespaceSelector: {matchLabels: {team: rl}}}]
checkpoint: {remote: "s3://bucket/runs", existingSecret: storage-keys}
