# PPO with a critic, on the task of sentiment.yaml: one completion for each prompt. Runs on a CPU.
output_dir: runs/ppo
device: cpu
model:
  name: distilbert/distilgpt2
data:
  train: data/reviews-train.jsonl
  eval: data/reviews-test.jsonl
rewards:
  - name: reward_model
    label: sentiment
    args:
      model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: positive
      output: probability
sampling:
  group_size: 1
  max_new_tokens: 12
objective:
  type: ppo
  kl_coef: 0.02
  minibatches: 2
optimizer:
  lr: 5e-5
train:
  steps: 20
  prompts_per_step: 48
rollout:
  engine: transformers
eval:
  every: 5
  temperature: 1.0
  completions: 2
doctor:
  ignore: [mostly_truncated]  # a review is cut after 12 tokens on purpose
