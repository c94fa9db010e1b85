# An agent on the `openai` package, agent.py: SmolLM2 learns to give five-digit sums to a tool.
output_dir: runs/agent
device: cpu
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: agent.jinja
data:
  train: data/long-sums-train.jsonl
  eval: data/long-sums-test.jsonl
episode:
  function: agent.py:play
  max_turns: 2
  max_turn_tokens: 28
sampling:
  group_size: 8
  max_new_tokens: 64
optimizer:
  lr: 2e-5
  schedule: linear
  min_lr_ratio: 0.3
train:
  steps: 8
  prompts_per_step: 4
rollout:
  engine: transformers
eval:
  every: null
  temperature: 1.0
