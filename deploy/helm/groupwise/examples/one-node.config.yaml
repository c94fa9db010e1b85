# For one-node.values.yaml: all four GPUs sample, and then all four learn.
output_dir: qwen-1.5b-gsm8k
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: {path: openai/gsm8k, config: main, split: train}
  eval: {path: openai/gsm8k, config: main, split: test}
  prompt_column: question
  answer_column: answer
rewards:
  - name: accuracy
sampling:
  group_size: 8
  max_new_tokens: 512
optimizer:
  lr: 2e-6
train:
  steps: 200
  prompts_per_step: 32
rollout:
  colocate: true
