# For four-nodes.values.yaml: 16 GPUs learn and 16 sample.
output_dir: qwen-7b-math
model:
  name: Qwen/Qwen2.5-7B-Instruct
data:
  train: {path: open-r1/OpenR1-Math-220k, split: train}
  eval_fraction: 0.005
  prompt_column: problem
  answer_column: answer
  system_prompt: Reason step by step, and put the final answer in \boxed{}.
  max_prompt_tokens: 1024
rewards:
  - name: accuracy
scoring:
  workers: 8
sampling:
  group_size: 16
  max_new_tokens: 4096
objective:
  type: dapo
optimizer:
  lr: 1e-6
  warmup_updates: 10
train:
  steps: 500
  prompts_per_step: 128
  max_staleness: 2
learner:
  workers: 16
rollout:
  workers: 16
checkpoint:
  every_minutes: 20
