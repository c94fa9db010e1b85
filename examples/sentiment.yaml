# A reward model at work: distilbert's SST-2 classifier teaches distilgpt2 to write positive reviews. Runs on a CPU.
output_dir: runs/sentiment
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
  group_size: 8
  max_new_tokens: 12
objective:
  kl_coef: 0.02
optimizer:
  lr: 5e-5
train:
  steps: 15
  prompts_per_step: 8
rollout:
  engine: transformers
eval:
  temperature: 1.0
  completions: 2
doctor:
  ignore: [mostly_truncated]  # a review is cut after 12 tokens on purpose
