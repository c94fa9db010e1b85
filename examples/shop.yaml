# Two turns with an environment, shop.py: SmolLM2 guesses a price, is told how far off it is, and answers again.
output_dir: runs/shop
device: cpu
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/prices-train.jsonl
  eval: data/prices-test.jsonl
episode:
  function: shop.py:play
  max_turns: 2
  max_turn_tokens: 24
sampling:
  group_size: 8
  max_new_tokens: 64
optimizer:
  lr: 3e-5
  schedule: linear
  min_lr_ratio: 0.3
train:
  steps: 12
  prompts_per_step: 6
rollout:
  engine: transformers
eval:
  every: 4
  temperature: 1.0
