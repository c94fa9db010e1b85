"""TRL's `GRPOTrainer` as a learner alone, on the made-up tokens that groupwise's learner is timed on."""

import tempfile
import time
from typing import Any

import torch

from benchmarks.apart import Side
from benchmarks.work import Work


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class TrlSide(Side):
    """Its weights and AdamW's moments are in bfloat16, which is less work than groupwise's float32 copies."""

    def steps(self, work: Work, count: int) -> list[float]:
        """The seconds of each step, from when its batch is scored and on the device until its update is done."""
        from datasets import Dataset
        from peft import LoraConfig
        from transformers import TrainerCallback
        from trl import GRPOTrainer

        config, groups = self._config, work.batch(self._config)
        began, ended = [], []

        def rollout(prompts: list[str], _trainer: Any) -> dict[str, Any]:
            """Each prompt is its group's number, and comes once for each completion."""
            rollouts = [groups[int(prompt)].rollout for prompt in prompts]
            return {
                "prompt_ids": [rollout.request.prompt.token_ids.tolist() for rollout in rollouts],
                "completion_ids": [
                    rollout.completions[index % work.size].token_ids.tolist() for index, rollout in enumerate(rollouts)
                ],
                "logprobs": None,
            }

        def position(prompts: list[str], **_: Any) -> list[float]:
            return [index % work.size for index in range(len(prompts))]

        class Trainer(GRPOTrainer):
            def _generate_and_score_completions(self, *args: Any) -> Any:
                batch = super()._generate_and_score_completions(*args)
                began.append(_now())
                return batch

        class Clock(TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                ended.append(_now())

        adapter = config.lora.rank and LoraConfig(
            r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        with tempfile.TemporaryDirectory() as folder:
            trainer = Trainer(
                config.model.name,
                position,
                self._arguments(folder, work, count),
                Dataset.from_dict({"prompt": [str(number) for number in range(work.groups)]}),
                callbacks=[Clock()],
                peft_config=adapter,
                rollout_func=rollout,
            )
            trainer.train()
        expected, seen = (
            count * work.groups * work.size * (work.prompt + work.length),
            trainer.state.num_input_tokens_seen,
        )
        if seen != expected:
            raise RuntimeError(f"TRL trained on {seen} tokens, and was given {expected}")
        return [end - start for start, end in zip(began, ended, strict=True)]

    def _arguments(self, folder: str, work: Work, count: int) -> Any:
        from trl import GRPOConfig

        config, completions = self._config, work.groups * work.size
        room = max(config.learner.micro_batch_tokens // (work.prompt + work.length - 1), 1)
        rows = max(size for size in range(1, room + 1) if completions % size == 0)
        return GRPOConfig(
            folder,
            use_cpu=config.device == "cpu",
            model_init_kwargs={"dtype": config.model.dtype},
            bf16=config.device == "cuda",
            gradient_checkpointing=config.learner.gradient_checkpointing,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=completions // rows,
            num_generations=work.size,
            max_completion_length=work.length,
            mask_truncated_completions=False,
            loss_type="grpo",
            beta=0.0,
            max_steps=count,
            learning_rate=config.optimizer.lr,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
