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
train:
  steps: 20
  prompts_per_step: 8
  max_staleness: 1
rollout:
  engine: transformers
eval:
  temperature: 1.0
  greedy: true
