# GSM8K with two vLLM workers and two learner ranks: four GPUs or, slowly, a CPU.
# The data is train.jsonl and test.jsonl of github.com/openai/grade-school-math. Say where yours are:
#   groupwise train examples/gsm8k.yaml data.train=PATH/train.jsonl data.eval=PATH/test.jsonl
output_dir: runs/gsm8k
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../../shared/data/gsm8k/train.jsonl
  eval: ../../shared/data/gsm8k/test.jsonl
  prompt_column: question
  answer_column: answer
rewards:
  - name: accuracy
sampling:
  group_size: 8
  max_new_tokens: 256
optimizer:
  lr: 3e-6
train:
  steps: 100
  prompts_per_step: 8
  max_staleness: 1
rollout:
  engine: vllm
  workers: 2
learner:
  workers: 2
  micro_batch_tokens: 2048
eval:
  every: 25
  max_prompts: 200
