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
  max_new_tokens: 16
optimizer:
  lr: 3e-5
  schedule: linear
  min_lr_ratio: 0.3
train:
  steps: 16
  prompts_per_step: 8
  max_staleness: 1
rollout:
  engine: transformers
eval:
  temperature: 1.0
  also_greedy: true
