"""From a TRL or open-r1 recipe to a config."""

from typing import Any

from groupwise.errors import InputError
from groupwise.services.convert.conversion import Conversion
from groupwise.services.convert.trl_keys import DEFAULTS, KEYS

_SIMPLE = {
    "seed": "seed",
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "trust_remote_code": "model.trust_remote_code",
    "chat_template": "model.chat_template",
    "chat_template_kwargs": "model.chat_template_kwargs",
    "dataset_prompt_column": "data.prompt_column",
    "system_prompt": "data.system_prompt",
    "shuffle_dataset": "data.shuffle",
    "max_prompt_length": "data.max_prompt_tokens",
    "num_generations": "sampling.group_size",
    "max_completion_length": "sampling.max_new_tokens",
    "temperature": "sampling.temperature",
    "top_p": "sampling.top_p",
    "top_k": "sampling.top_k",
    "repetition_penalty": "sampling.repetition_penalty",
    "beta": "objective.kl_coef",
    "use_bias_correction_kl": "objective.kl_ratio",
    "delta": "objective.dual_clip",
    "mask_truncated_completions": "objective.mask_truncated",
    "entropy_coef": "objective.entropy_coef",
    "router_aux_loss_coef": "objective.aux_coef",
    "learning_rate": "optimizer.lr",
    "adam_epsilon": "optimizer.eps",
    "weight_decay": "optimizer.weight_decay",
    "max_grad_norm": "optimizer.max_grad_norm",
    "gradient_checkpointing": "learner.gradient_checkpointing",
    "vllm_tensor_parallel_size": "rollout.tensor_parallel",
    "save_total_limit": "checkpoint.keep",
}
_BY_LOSS = {
    "sapo": {f"sapo_temperature_{sign}": f"objective.sapo_tau_{sign}" for sign in ("pos", "neg")},
    "vespo": {
        key: f"objective.{key}" for key in ("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg")
    },
}
_SAME_REWARDS = ("accuracy", "format", "tag_count", "reasoning_steps", "length")
_TRL_REWARDS = {"accuracy_reward", "reasoning_accuracy_reward", "think_format_reward"}
_SCHEDULES = {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"} | {
    name: name for name in ("constant", "linear", "cosine")
}


class TrlConversion(Conversion):
    def __init__(self, recipe: dict[str, Any], gpus: int) -> None:
        super().__init__(recipe, KEYS, f" for {gpus} GPUs, with TRL's defaults written out.")
        self._gpus = gpus

    def run(self) -> None:
        self.put("output_dir", self["output_dir"])
        for key, path in (_SIMPLE | _BY_LOSS.get(str(self["loss_type"]), {})).items():
            self.put(path, self.number(key) if isinstance(DEFAULTS[key], float) else self[key])
        for convert_part in (
            self._model_and_data,
            self._lora,
            self._rewards,
            self._objective,
            self._batches,
            self._optimizer,
            self._reporting,
        ):
            convert_part()

    def _model_and_data(self) -> None:
        self.refusals += [f"{key}: is missing" for key in ("model_name_or_path", "dataset_name") if not self[key]]
        half = self["bf16"] or "bfloat16" in (self["dtype"], self["torch_dtype"])
        self._used.update(("dtype", "torch_dtype"))
        self.put("model.dtype", "bfloat16" if half else "float32")
        source = {"path": self["dataset_name"]} | ({"config": self["dataset_config"]} if self["dataset_config"] else {})
        self.put("data.train", source | {"split": self["dataset_train_split"]})
        split = self["dataset_test_split"]
        if self["eval_strategy"] not in ("no", False):
            self.put("data.eval", source | {"split": split})
        self.put("data.answer_column", "solution")  # the column that TRL's and open-r1's rewards read
        if "max_prompt_length" not in self._recipe or self._recipe["max_prompt_length"] is None:
            self.notes.append("TRL has no limit on prompts; data.max_prompt_tokens sets one.")
        self.notes.append("A prompt over data.max_prompt_tokens is left out and reported, never cut.")
        self.put("sampling.top_k", max(int(self.number("top_k")), 0))

    def _lora(self) -> None:
        rank, alpha, dropout = self.count("lora_r"), self.number("lora_alpha"), self.number("lora_dropout")
        targets, stabilised = self["lora_target_modules"], self["use_rslora"]
        if not self["use_peft"]:
            return
        self.put("lora.rank", rank)
        self.put("lora.alpha", alpha * rank**0.5 if stabilised else alpha)
        if targets is None:
            self.notes.append("Every linear layer is adapted; for most models PEFT's default is q_proj and v_proj.")
        elif targets not in ("all-linear", ["all-linear"]):
            self.put("lora.targets", [targets] if isinstance(targets, str) else targets)
        if dropout:
            self.notes.append("lora_dropout is left out: dropout makes the learner disagree with the sampler.")

    def _rewards(self) -> None:
        names, weights = self["reward_funcs"], self["reward_weights"]
        names = [names] if isinstance(names, str) else names
        if self["reward_model_name_or_path"]:
            names = ["reward_model", *(names if "reward_funcs" in self._recipe else ())]
        if not isinstance(names, list) or not (
            weights is None or (isinstance(weights, list) and len(weights) == len(names))
        ):
            raise InputError("reward_funcs and reward_weights must be lists of the same length")
        rewards = [
            self._reward(str(name)) | {"weight": weight}
            for name, weight in zip(names, weights or [1.0] * len(names), strict=True)
        ]
        self.put("rewards", rewards)

    def _reward(self, name: str) -> dict[str, Any]:
        if name == "cosine":
            correct = [self["cosine_max_value_correct"], self["cosine_min_value_correct"]]
            wrong = [self["cosine_min_value_wrong"], self["cosine_max_value_wrong"]]
            self.notes.append("cosine_max_len counted characters; the cosine reward's max_tokens counts tokens.")
            return {"name": name, "args": {"max_tokens": self["cosine_max_len"], "correct": correct, "wrong": wrong}}
        if name == "repetition_penalty":
            self.notes.append("repetition_penalty counts n-grams of tokens, where open-r1 counts words.")
            return {
                "name": name,
                "args": {"ngram": self["repetition_n_grams"], "max_penalty": self["repetition_max_penalty"]},
            }
        if name in ("soft_overlong_punishment", "get_soft_overlong_punishment"):
            return {"name": "soft_overlong", "args": {"buffer_tokens": self["soft_punish_cache"]}}
        if name == "reward_model":
            return {"name": name, "args": {"model": self["reward_model_name_or_path"]}}
        if name in _TRL_REWARDS:
            self.notes.append(f"{name} is TRL's own function, so trl must be installed.")
            return {"name": f"trl.rewards:{name}"}
        if "." in name:
            return {"name": name if ":" in name else ":".join(name.rsplit(".", 1))}
        if name not in _SAME_REWARDS:
            instead = (
                "use unit_tests" if name in ("code", "binary_code") else "put your own function there as file.py:name"
            )
            self.refusals.append(f"reward_funcs: '{name}' is not built in; {instead}")
        return {"name": name}

    def _objective(self) -> None:
        kinds = {name: name for name in ("grpo", "dapo", "dr_grpo", "cispo", "sapo", "vespo")} | {"bnpo": "dapo"}
        kind = self.choice("loss_type", kinds)
        if self["loss_type"] == "bnpo":
            self.notes.append("bnpo averages over each micro-batch; dapo is the same average over the whole update.")
        low = self.number("epsilon")
        high = self.number("epsilon_high") or low
        if kind == "cispo":  # TRL's value is the ratio's cap itself
            low, high = 1.0, high - 1
            if high < 0:
                self.refusals.append(
                    "epsilon_high: for cispo it caps the ratio itself, so it must be at least 1, such as 5"
                )
        if self.choice("importance_sampling_level", {"token": False, "sequence": True}):
            if kind not in ("grpo", "dapo", "dr_grpo"):
                self.refusals.append(f"importance_sampling_level: a sequence-level ratio does not go with {kind}")
            self.put("objective.normalizer", {"dapo": "token", "dr_grpo": "constant"}.get(kind, "completion"))
            kind = "gspo"
        self.put("objective.type", kind)
        if kind not in ("sapo", "vespo"):  # which do not clip, in TRL either
            self.put("objective.clip_low", low)
            self.put("objective.clip_high", max(high, 0.0))
        scale = self.choice(
            "scale_rewards", {"group": "group", "batch": "batch", "none": "none", True: "group", False: "none"}
        )
        normalize = self.choice(
            "multi_objective_aggregation", {"sum_then_normalize": False, "normalize_then_sum": True}
        )
        self.put("objective.advantage_scale", "batch" if normalize else scale)
        self.put("objective.normalize_rewards", normalize)

        modes = {
            f"{level}_{action}": (level, action) for level in ("token", "sequence") for action in ("truncate", "mask")
        }
        level, action = self.choice("vllm_importance_sampling_mode", modes)
        cap = self["vllm_importance_sampling_cap"] or self["vllm_importance_sampling_clip_max"]
        corrected = all([self["use_vllm"], self["vllm_importance_sampling_correction"]])
        if corrected and self.number("repetition_penalty") != 1:
            self.notes.append("The sampler correction is off: with a repetition penalty its ratio would be biased.")
            corrected = False
        if corrected and self._recipe.get("vllm_importance_sampling_mode") is None:
            level, action = "token", "truncate"
            self.notes += [
                "The sampler correction is by token. TRL's default, sequence_mask, can erase the gradient of a long",
                "completion; to have it, set objective.correction to mask and objective.correction_level to sequence.",
            ]
        self.put("objective.correction", action if corrected else "none")
        if corrected:
            self.put("objective.correction_level", level)
            self.put("objective.correction_cap", cap)

    def _batches(self) -> None:
        """TRL counts completions, and calls each optimizer update a step."""
        per_pass = self.count("per_device_train_batch_size") * self._gpus
        per_update = per_pass * self.count("gradient_accumulation_steps")
        sampled = per_pass * self.count("steps_per_generation") if self["steps_per_generation"] else per_update
        sampled = self.count("generation_batch_size") if self["generation_batch_size"] else sampled
        group, iterations = self.count("num_generations"), self.count("num_iterations")
        if sampled % group:
            self.refusals.append(
                f"num_generations: with --gpus {self._gpus} a batch has {sampled} completions, "
                f"which is no number of groups of {group}"
            )
        if sampled % per_update and per_update % sampled:
            self.refusals.append(
                f"steps_per_generation: {sampled} completions are no number of updates of {per_update}"
            )
        if sampled < per_update and iterations > 1:
            self.refusals.append(
                "num_iterations: TRL would repeat a batch inside one update; raise steps_per_generation"
            )
        sampled = max(sampled, per_update)
        self._updates = sampled // per_update * iterations
        self.put("train.prompts_per_step", max(sampled // group, 1))
        self.put("objective.minibatches", sampled // per_update)
        self.put("objective.updates_per_batch", self._updates)
        self.put("train.max_staleness", 0)
        self.notes.append("max_staleness 0 is synchronous, as TRL is; 1 lets sampling overlap with training.")
        epochs = self.number("num_train_epochs")
        if self.number("max_steps") > 0:
            self.put("train.steps", self._steps(self.number("max_steps")))
        else:
            self.put("train.epochs", epochs)

    def _steps(self, updates: float) -> int:
        return max(-(-int(updates) // self._updates), 1)

    def _optimizer(self) -> None:
        self.choice("optim", dict.fromkeys(("adamw_torch_fused", "adamw_torch")))
        self.put("optimizer.betas", [self.number("adam_beta1"), self.number("adam_beta2")])
        self.put("optimizer.schedule", self.choice("lr_scheduler_type", _SCHEDULES))
        extra = self["lr_scheduler_kwargs"]
        if not isinstance(extra, dict) or extra.keys() - {"min_lr", "min_lr_rate"}:
            self.refusals.append("lr_scheduler_kwargs: only min_lr and min_lr_rate have a counterpart")
        elif extra:
            floor = extra.get("min_lr_rate") or float(extra.get("min_lr") or 0) / (self.number("learning_rate") or 1)
            self.put("optimizer.min_lr_ratio", floor)
        warmup = max(self.number("warmup_ratio"), self.number("warmup_steps"))
        if self.number("warmup_steps") >= 1 and self.number("max_steps") > 0:
            warmup = min(warmup / self.number("max_steps"), 1.0)
        elif self.number("warmup_steps") >= 1:
            self.put("optimizer.warmup_updates", int(warmup))
            warmup = 0.0
        self.put("optimizer.warmup_ratio", 0.0 if self["lr_scheduler_type"] == "constant" else warmup)

    def _reporting(self) -> None:
        for section, prefix in (("eval", "eval"), ("checkpoint", "save")):
            strategy, every = self[f"{prefix}_strategy"], self.number(f"{prefix}_steps")
            every *= self.number("max_steps") if every < 1 else 1  # TRL takes a fraction of the run
            self.config.setdefault(section, {})["every"] = (
                self._steps(every) if strategy == "steps" and every >= 1 else None
            )
            if strategy not in ("no", False) and self.config[section]["every"] is None:
                self.notes.append(
                    f"{prefix}_strategy: {strategy} has no fixed number of steps; set {section}.every to one."
                )
        sinks, project = str(self["report_to"]), self["wandb_project"]
        self.put("logging.tensorboard", "tensorboard" in sinks or None)
        self.put("logging.wandb_project", project if "wandb" in sinks else None)
