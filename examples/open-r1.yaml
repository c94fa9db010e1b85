# open-r1's maths set-up, for a GPU cluster: four rewards and a KL coefficient of 0.04.
# See its layout first: groupwise check examples/open-r1.yaml --gpus 8x80
output_dir: runs/open-r1
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: {path: AI-MO/NuminaMath-TIR, split: train}
  eval: {path: AI-MO/NuminaMath-TIR, split: test}
  prompt_column: problem
  answer_column: solution
  max_prompt_tokens: 512
  system_prompt: >-
    Work the problem out step by step between <think> and </think>.
    Then give the final result alone between <answer> and </answer>.
rewards:
  - name: accuracy
  - name: format
  - name: reasoning_steps
  - name: cosine
sampling:
  group_size: 16
  max_new_tokens: 1024
objective:
  type: grpo
  kl_coef: 0.04
optimizer:
  lr: 2e-5
  schedule: cosine
  warmup_ratio: 0.1
train:
  epochs: 1
  prompts_per_step: 32
eval:
  every: 100
checkpoint:
  every: 100
