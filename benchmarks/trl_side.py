"""Trains a groupwise config's task with TRL's `GRPOTrainer`, and logs times and evaluations as a run directory would.

python -m benchmarks.trl_side CONFIG WEIGHTS [a.b=value ...]
"""

import json
import sys
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.against_trl import TARGET
from groupwise import Config, load_config
from groupwise.rewards.answers import is_correct

MICRO_BATCH = 16  # completions


def accuracy(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    return [float(is_correct(each[0]["content"], gold)) for each, gold in zip(completions, answer, strict=True)]


def read(config: Config, path: str) -> list[dict[str, Any]]:
    with open(path) as file:
        rows = map(json.loads, file)
        return [
            {"prompt": [{"role": "user", "content": row[config.data.prompt_column]}], "answer": row["answer"]}
            for row in rows
        ]


class Clock(TrainerCallback):
    def __init__(self, config: Config) -> None:
        self._config = config

    def _log(self, name: str, row: dict[str, float]) -> None:
        with (self._config.output_dir / name).open("a") as file:
            print(json.dumps(row), file=file)

    def on_train_begin(self, _args: Any, state: Any, _control: Any, **parts: Any) -> None:
        self._evaluate(0, parts["model"], parts["processing_class"])

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.time()

    def on_step_end(self, _args: Any, state: Any, control: Any, **parts: Any) -> None:
        step = state.global_step
        self._log("metrics.jsonl", {"step": step, "step_time": time.time() - self._began, "time/unix": time.time()})
        control.should_training_stop |= self._evaluate(step, parts["model"], parts["processing_class"]) >= TARGET

    @torch.no_grad()
    def _evaluate(self, step: int, model: Any, tokenizer: Any) -> float:
        config, started = self._config, time.time()
        if not config.data.eval or step % config.eval.every:
            return 0.0
        rows = read(config, config.data.eval[0].path)
        prompts = tokenizer.apply_chat_template(
            [row["prompt"] for row in rows], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        with torch.random.fork_rng(), torch.autocast("cpu", enabled=config.model.dtype == "bfloat16"):
            tokens = model.generate(
                **prompts, do_sample=True, top_k=0, max_new_tokens=config.sampling.max_new_tokens, use_cache=True
            )
        texts = tokenizer.batch_decode(tokens[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
        mean = sum(is_correct(text, row["answer"]) for text, row in zip(texts, rows, strict=True)) / len(rows)
        self._log("evals.jsonl", {"step": step, "reward": mean, "time/evaluation": time.time() - started})
        return mean


def trl_arguments(config: Config, weights: str) -> GRPOConfig:
    optimizer, sampling = config.optimizer, config.sampling
    floor = optimizer.lr * (optimizer.min_lr_ratio if optimizer.schedule == "linear" else 1 - 1e-9)
    return GRPOConfig(
        str(config.output_dir),
        seed=config.seed,
        use_cpu=True,
        model_init_kwargs={"dtype": weights},
        bf16=weights != config.model.dtype,  # autocast
        gradient_checkpointing=False,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=config.train.prompts_per_step * sampling.group_size // MICRO_BATCH,
        num_generations=sampling.group_size,
        max_completion_length=sampling.max_new_tokens,
        loss_type="grpo",
        max_steps=config.train.steps,
        learning_rate=optimizer.lr,
        lr_scheduler_type="polynomial",
        lr_scheduler_kwargs={"lr_end": floor},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )


def main(path: str, weights: str, *overrides: str) -> None:
    config = load_config(path, overrides)
    arguments = trl_arguments(config, weights)
    data = Dataset.from_list(read(config, config.data.train[0].path))
    GRPOTrainer(config.model.name, accuracy, arguments, data, callbacks=[Clock(config)]).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
