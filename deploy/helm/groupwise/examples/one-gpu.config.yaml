# For one-gpu.values.yaml: the learner and the sampler take turns on the GPU.
output_dir: qwen-0.5b-gsm8k
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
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
  prompts_per_step: 16
  max_staleness: 0
