# Teaches SmolVLM to count the dots in pictures that make_data.py draws. Runs on a CPU.
output_dir: runs/dots
device: cpu
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision: true
  # One tile of half the usual side, which is a quarter of the tokens.
  processor_kwargs: {do_image_splitting: false, max_image_size: {longest_edge: 256}, image_seq_len: 16}
data:
  train: data/dots-train.jsonl
  eval: data/dots-test.jsonl
  image_column: image
rewards:
  - name: accuracy
sampling:
  group_size: 8
  max_new_tokens: 8
  stop: [".", "\n"]
optimizer:
  lr: 2e-5
train:
  steps: 24
  prompts_per_step: 8
rollout:
  engine: transformers
eval:
  every: 6
  temperature: 1.0
  completions: 4
