# Teaches SmolLM2 two-digit sums on two CPU cores. `make demo` writes the data and runs this.
output_dir: runs/quickstart
device: cpu
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/sums-train.jsonl
  eval: data/sums-test.jsonl
rewards:
  - name: accuracy
sampling:
  group_size: 8
  max_new_tokens: 24
optimizer:
  lr: 2e-5
  schedule: linear
  min_lr_ratio: 0.1
train:
  steps: 30
  prompts_per_step: 8
  max_staleness: 1
rollout:
  engine: transformers
eval:
  every: 15
  temperature: 1.0
  greedy: true
checkpoint:
  every: null
