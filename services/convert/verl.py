"""From verl's settings to a config."""

import re
from pathlib import PurePosixPath
from typing import Any

from groupwise.errors import InputError
from groupwise.services.convert.conversion import SCHEDULES, Conversion
from groupwise.services.convert.hydra import UnknownValueError
from groupwise.services.convert.verl_keys import KEYS, PREFIX, VERSION, full_name

_LOSSES = {"vanilla": "grpo", "gspo": "gspo_token", "cispo": "cispo", "sapo": "sapo"}
_NORMALIZERS = {"token-mean": "token", "seq-mean-token-mean": "completion", "seq-mean-token-sum-norm": "constant"}
_LEAVES_ONE_OUT = {"grpo": False, "grpo_vectorized": False, "rloo": True, "rloo_vectorized": True}
_K2_GRADIENT = ("mse", "k2", "low_var_kl+", "k3+", "kl+", "k1+")
_REPLACED_BATCHES = 9  # stands in for no limit; DAPO's recipe samples at most 10 batches a step


class VerlConversion(Conversion):
    """Converts verl's settings. Keys are written here without `actor_rollout_ref.`, and shown to the user with it."""

    def __init__(self, settings: dict[str, Any]) -> None:
        if stray := next((key for key in settings if full_name(key) != key), None):
            raise InputError(f"{stray}: is no key of verl {VERSION}; did you mean '{full_name(stray)}'?")
        short = {full_name(key.removeprefix(PREFIX)): key.removeprefix(PREFIX) for key in settings}
        recipe = {short.get(key, key): value for key, value in settings.items()}
        self._unknown = {key: value for key, value in recipe.items() if isinstance(value, UnknownValueError)}
        super().__init__(recipe | {key: KEYS.default(key) for key in self._unknown}, KEYS)

    def _flag(self, key: str) -> bool:
        if self[key] not in (None, True, False):  # verl would take any text, such as 'no', for true
            raise InputError(f"{full_name(key)}: {self[key]!r:.60} is neither true nor false")
        return bool(self[key])

    def _spelling(self, *keys: str) -> str:
        """Of the keys that versions of verl have for one setting, the first that is set, or else the last."""
        return next(iter([key for key in keys if self[key] != KEYS.default(key)]), keys[-1])

    def _mapping(self, section: str) -> dict[str, Any] | None:
        """The keys under a section whose content is the user's own, nested again."""
        mapping: dict[str, Any] = {}
        if self[section] is not None:
            self.refuse(section, "must be a mapping")
        for key in (key for key in self._recipe if key.startswith(section + ".")):
            *parents, name = key.removeprefix(section + ".").split(".")
            node = mapping
            for parent in parents:
                if not isinstance(node.get(parent), dict):
                    node[parent] = {}
                node = node[parent]
            node[name] = self[key]
        return mapping or None

    def run(self) -> None:
        self._model()
        self._data()
        self._batches()
        self._advantages()
        self._loss()
        self._kl()
        self._correction()
        self._rewards()
        self._dynamic_sampling()
        self._lora()
        self._optimizer()
        self._evaluation()
        self._reporting()
        if needed := [key for key in self._unknown if key in self._used or KEYS.refusal_for(key)]:
            # Other refusals may follow from a default that stood in for an unknown value.
            self.refusals = [f"{full_name(key)}: cannot be worked out: {self._unknown[key]}" for key in needed]

    def _model(self) -> None:
        self.require("model.path", "data.train_files")
        self.put("model.dtype", self.choice("rollout.dtype", {"bfloat16": "bfloat16", "float32": "float32"}))
        trusted = [self._flag("model.trust_remote_code"), self._flag("data.trust_remote_code")]
        self.put("model.trust_remote_code", any(trusted))
        self.put("model.chat_template_kwargs", self._mapping("data.apply_chat_template_kwargs"))
        self.put("model.processor_kwargs", self._mapping("data.mm_processor_kwargs"))
        self.put("model.freeze_vision", self._flag("actor.freeze_vision_tower") or None)
        # R3 replays the sampler's routes, as groupwise does. R2 replays those of the learner's first pass.
        if self[replay := self._spelling("actor.router_replay.mode", "actor.megatron.router_replay.mode")]:
            self.put("learner.router_replay", self.choice(replay, {"disabled": None, "R3": True}))

    def _data(self) -> None:
        self.put("data.train", self._sources("data.train_files"))
        self.put("data.eval", self._sources("data.val_files"))
        self.put("data.answer_column", "reward_model.ground_truth")
        # A full dump names a column for every medium, whether or not the data has it.
        is_chosen = "data.image_key" in self._recipe and "data.video_key" not in self._recipe
        if self["data.image_key"] != KEYS.default("data.image_key") or is_chosen:
            self.put("data.image_column", self["data.image_key"])
        self.put("data.shuffle", self._flag("data.shuffle"))
        self.put("data.max_prompt_tokens", self.count("data.max_prompt_length"))
        if not self._flag("data.filter_overlong_prompts"):
            self.notes.append("A prompt over data.max_prompt_tokens is left out and reported, never cut.")
        self.notes.append("Relative paths start at this file's folder; verl's started at the working directory.")

    def _sources(self, key: str) -> list[dict[str, str]] | None:
        if not self[key]:
            return None
        paths = self[key] if isinstance(self[key], list) else [self[key]]
        if not all(isinstance(path, str) and path for path in paths):
            raise InputError(f"{key}: {self[key]!r:.60} is neither a path nor a list of paths")
        if any(path.startswith("hdfs://") for path in paths):
            self.refuse(key, "HDFS is not read; copy the files to a disk or to S3")
        # verl's files are mostly called train and test, so they are told apart by their folders.
        parts = [(*PurePosixPath(path).parent.parts, PurePosixPath(path).stem) for path in paths]
        for depth in range(1, max(map(len, parts)) + 1):
            names = ["_".join(part[-depth:]) for part in parts]
            if len(set(names)) == len(set(parts)):
                break
        if depth == 1 and len(set(names)) == len(names):
            return [{"path": path} for path in paths]
        if len(set(names)) < len(names):
            names = [f"{name}_{number}" for number, name in enumerate(names, 1)]
        return [{"path": path, "name": name} for path, name in zip(paths, names, strict=True)]

    def _batches(self) -> None:
        """verl counts both sizes of batch in prompts, and a step is one batch, as here."""
        if self.count("rollout.n") < 2:
            self.refuse("rollout.n", "must be at least 2, since a completion is compared with its group")
        self._max_tokens = self.count(self._spelling("rollout.response_length", "data.max_response_length"))
        self.put("sampling.max_new_tokens", self._max_tokens)
        self.put("sampling.top_k", max(int(self.number("rollout.top_k")), 0))
        batch, mini = self.count("data.train_batch_size"), self.count("actor.ppo_mini_batch_size")
        if batch % mini:
            self.refuse("actor.ppo_mini_batch_size", f"{mini} does not divide data.train_batch_size, {batch}")
        self._updates = batch // mini * self.count("actor.ppo_epochs")
        self.put_batches(batch, batch // mini, self._updates)
        epochs = self.count("trainer.total_epochs")
        if self["trainer.total_training_steps"] is None:
            self.put("train.epochs", epochs)
        else:
            self.put("train.steps", self.count("trainer.total_training_steps"))
            self.notes.append(f"All of train.steps are run; verl stops sooner if total_epochs, {epochs}, ends first.")

    def _advantages(self) -> None:
        if self["algorithm.adv_estimator"] == "gae":
            objection = "gae, verl's default, trains a second model as critic; choose grpo, or see objective.type ppo"
            self.refuse("algorithm.adv_estimator", objection)
        elif self.choice("algorithm.adv_estimator", _LEAVES_ONE_OUT):
            self.put("objective.leave_one_out", True)
            self.put("objective.advantage_scale", "none")
        else:
            scaled = self._flag("algorithm.norm_adv_by_std_in_grpo")
            self.put("objective.advantage_scale", "group" if scaled else "none")

    def _loss(self) -> None:
        kind = self.choice("actor.policy_loss.loss_mode", _LOSSES)
        self._normalizer = self.choice("actor.loss_agg_mode", _NORMALIZERS)
        self.put("objective.type", kind)
        # verl's SAPO averages its own term by completion, whatever loss_agg_mode says.
        self.put("objective.normalizer", "completion" if kind == "sapo" else self._normalizer)
        if kind == "sapo":
            self.put("objective.sapo_tau_pos", self.number("actor.tau_pos"))
            self.put("objective.sapo_tau_neg", self.number("actor.tau_neg"))
        else:
            self._clips(dual=kind == "grpo")
        if kind == "gspo_token" and self._normalizer != "completion":
            self.notes.append("gspo follows loss_agg_mode here; older verl always used the normalizer completion.")
        if self._normalizer == "constant" and self["actor.loss_scale_factor"] is None:
            self.notes.append("The loss is divided by max_new_tokens; verl divides by the width of the padded batch.")
        elif self._normalizer == "constant" and self.number("actor.loss_scale_factor") != self._max_tokens:
            self.refuse("actor.loss_scale_factor", f"the constant is the longest completion, {self._max_tokens}")
        if self.number("actor.entropy_coeff") and self._normalizer != "token":
            self.refuse("actor.entropy_coeff", "the bonus is a mean over tokens, so it needs loss_agg_mode token-mean")

    def _clips(self, *, dual: bool) -> None:
        # verl reads clip_ratio only for a side that is set to null.
        sides = ("actor.clip_ratio_low", "actor.clip_ratio_high")
        keys = ["actor.clip_ratio" if self._recipe.get(key, 0) is None else key for key in sides]
        low, high = map(self.number, keys)
        if "actor.clip_ratio" not in keys and self.number("actor.clip_ratio") not in (0.2, low, high):
            self.notes.append("clip_ratio has no effect in verl unless clip_ratio_low or clip_ratio_high is null.")
        self.put("objective.clip_low", min(low, 1.0))  # a ratio is never below 0
        self.put("objective.clip_high", high)
        if dual:
            if self.number("actor.clip_ratio_c") <= 1 + high:
                self.refuse("actor.clip_ratio_c", f"must be above 1 + clip_ratio_high = {1 + high:g}")
            self.put("objective.dual_clip", self.number("actor.clip_ratio_c"))

    def _kl(self) -> None:
        if self._flag("algorithm.use_kl_in_reward") and self.number("algorithm.kl_ctrl.kl_coef"):
            self.refuse("algorithm.use_kl_in_reward", "with groups, KL is a term of the loss; see actor.use_kl_loss")
        coefficient = self.number("actor.kl_loss_coef") if self._flag("actor.use_kl_loss") else 0.0
        self.put("objective.kl_coef", coefficient)
        if not coefficient:
            return
        if self._normalizer != self.config["objective"]["normalizer"]:
            self.refuse("actor.loss_agg_mode", "KL shares sapo's normalizer, so it must be seq-mean-token-mean")
        # Where the ratio r is 1, as in a step's only update, r * k3 has the gradient of k2.
        kinds = dict.fromkeys(("low_var_kl", "k3"), False)
        if self.choice("actor.kl_loss_type", kinds | dict.fromkeys(_K2_GRADIENT if self._updates == 1 else (), True)):
            self.put("objective.kl_ratio", True)
            self.notes.append("With one update a step, kl_ratio has the gradient of verl's k2; the logged value is k3.")

    def _correction(self) -> None:
        level, cap = "algorithm.rollout_correction.rollout_is", "algorithm.rollout_correction.rollout_is_threshold"
        self.put("objective.correction", "none")
        if self[level] is None or not self._flag("rollout.calculate_log_probs"):
            return
        if "_" in str(self[cap]):
            self.refuse(cap, "the correction has an upper cap only")
        else:
            self.put("objective.correction", "truncate")
            self.put("objective.correction_level", self.choice(level, {"token": "token", "sequence": "sequence"}))
            self.put("objective.correction_cap", self.number(cap))

    def _rewards(self) -> None:
        manager = self._spelling("reward_model.reward_manager", "reward.reward_manager.name")
        penalties = self._overlong() if self.choice(manager, {"naive": False, "prime": False, "dapo": True}) else []
        self.put("rewards", [self._custom_reward() or self._accuracy(penalised=bool(penalties)), *penalties])

    def _custom_reward(self) -> dict[str, Any] | None:
        key = self._spelling("custom_reward_function.path", "reward.custom_reward_function.path")
        name = self[self._spelling("custom_reward_function.name", "reward.custom_reward_function.name")]
        old = self._mapping("custom_reward_function.reward_kwargs")
        new = self._mapping("reward.custom_reward_function.reward_kwargs")
        if not self[key]:
            return None
        origin = str(self[key]).removeprefix("file://")
        if origin.startswith("pkg://"):
            origin = origin.removeprefix("pkg://").replace("/", ".")
        elif not origin.endswith(".py"):
            self.refuse(key, f"{origin!r:.60} is neither a .py file nor pkg://module")
        return {"name": f"{origin}:{name}"} | ({"args": old or new} if old or new else {})

    def _accuracy(self, *, penalised: bool) -> dict[str, Any]:
        self.notes.append(
            "verl picks a scorer by data_source; accuracy stands in for those of mathematics, and accepts more ways to "
            "write an answer. For code, use unit_tests."
        )
        if not penalised and self.config["objective"].get("advantage_scale") != "none":
            return {"name": "accuracy"}  # dividing by the group's deviation cancels the scale of a lone reward
        files = ["/".join(source["path"].lower().split("/")[-2:]) for source in self.config["data"].get("train", [])]
        if all("dapo" in file for file in files):
            self.notes.append("accuracy has weight 2, as verl scores DAPO's data -1 or 1. For other data, set it to 1.")
            return {"name": "accuracy", "weight": 2.0}
        self.notes.append("verl scores math_dapo, math and aime -1 or 1; for those, give accuracy weight 2.")
        return {"name": "accuracy"}

    def _overlong(self) -> list[dict[str, Any]]:
        newer = (f"{name}.reward_kwargs.overlong_buffer_cfg" for name in ("reward_model", "reward"))
        enabled = [section for section in ("reward_model.overlong_buffer", *newer) if self._flag(f"{section}.enable")]
        if not enabled:
            return []
        end = self._spelling("reward_model.reward_kwargs.max_resp_len", "reward.reward_kwargs.max_resp_len")
        if self[end] is not None and self.count(end) != self._max_tokens:
            self.refuse(end, f"the penalty ends at the longest completion, {self._max_tokens}")
        tokens, weight = self.count(f"{enabled[0]}.len"), self.number(f"{enabled[0]}.penalty_factor")
        if tokens > self._max_tokens:
            self.refuse(f"{enabled[0]}.len", f"is above the longest completion, {self._max_tokens}")
        return [{"name": "soft_overlong", "weight": weight, "args": {"buffer_tokens": tokens}}] if weight else []

    def _dynamic_sampling(self) -> None:
        batch = self.count("data.train_batch_size")
        sampled = self.count("data.gen_batch_size") if self["data.gen_batch_size"] else batch
        if not self._flag("algorithm.filter_groups.enable"):
            if sampled > batch:
                self.refuse("data.gen_batch_size", "is above data.train_batch_size, which needs filter_groups")
            return
        limit = int(self.number("algorithm.filter_groups.max_num_gen_batches"))
        replaced = max(limit * sampled - batch, batch) if limit > 0 else _REPLACED_BATCHES * batch
        self.put("objective.dynamic_sampling", replaced)
        self.notes.append(f"A step replaces up to {replaced} groups with equal rewards, and trains on any more.")
        if (metric := self["algorithm.filter_groups.metric"]) not in ("reward", "seq_reward", "seq_final_reward"):
            self.notes.append(f"Groups are filtered by their total reward, with any length penalty, not by {metric}.")

    def _lora(self) -> None:
        if adapter := self["model.lora_adapter_path"]:
            if self.config["objective"]["kl_coef"]:
                self.refuse("model.lora_adapter_path", "KL is measured from the model with this adapter, not without")
            self.put("model.adapter", adapter)
        elif self.number("model.lora_rank") > 0:
            targets = self["model.target_modules"]
            if isinstance(targets, str) and not re.fullmatch(r"[\w-]+", targets):
                self.refuse("model.target_modules", "a pattern is not supported; list names such as q_proj")
            self.put_lora(self.count("model.lora_rank"), self.number("model.lora_alpha"), targets)

    def _optimizer(self) -> None:
        clip = self._spelling("actor.optim.grad_clip", "actor.optim.clip_grad", "actor.grad_clip")
        self.put("optimizer.max_grad_norm", self.number(clip))
        if clip == "actor.grad_clip" and self.number(clip) != KEYS.default(clip):
            self.notes.append(f"max_grad_norm is actor.grad_clip, which older verl reads and {VERSION} ignores.")
        megatron = "actor.optim.lr_decay_style"
        style = self._spelling("actor.optim.warmup_style", megatron, "actor.optim.lr_scheduler_type")
        schedule = self.choice(style, SCHEDULES)
        self.put("optimizer.schedule", schedule)
        if schedule != "constant" and style == megatron:
            self.put("optimizer.min_lr_ratio", self.number("actor.optim.min_lr") / (self.number("actor.optim.lr") or 1))
        elif schedule != "constant":
            self.put("optimizer.min_lr_ratio", self.number("actor.optim.min_lr_ratio"))
        # verl moves its schedule once a step, however many updates that has.
        if self.number("actor.optim.lr_warmup_steps") > 0:
            self.put("optimizer.warmup_updates", self.count("actor.optim.lr_warmup_steps") * self._updates)
        else:
            self.put("optimizer.warmup_ratio", self.number("actor.optim.lr_warmup_steps_ratio"))

    def _evaluation(self) -> None:
        if not self["data.val_files"]:
            return
        self.config["eval"] = {"every": self._if_positive("trainer.test_freq")}
        temperature = self.number("rollout.val_kwargs.temperature")
        self.put("eval.temperature", temperature)
        if limit := self._if_positive("data.val_max_samples"):
            self.put("eval.max_prompts", limit)
            self.notes.append("eval.max_prompts takes the first prompts; verl draws them at random.")
        if not temperature:
            return
        self.put("eval.completions", self.count("rollout.val_kwargs.n"))
        self.put("eval.top_p", self.number("rollout.val_kwargs.top_p"))
        if max(self.number("rollout.val_kwargs.top_k"), 0) != self.config["sampling"]["top_k"]:
            self.refuse("rollout.val_kwargs.top_k", "evaluation has no top-k of its own; give it that of rollout.top_k")
        if not self._flag("rollout.val_kwargs.do_sample"):
            self.notes.append(f"Evaluation samples, as in verl {VERSION}; older verl was greedy without do_sample.")

    def _if_positive(self, key: str) -> int | None:
        return self.count(key) if self.number(key) > 0 else None

    def _reporting(self) -> None:
        self.config["checkpoint"] = {"every": self._if_positive("trainer.save_freq")}
        self.put("checkpoint.keep", self._if_positive("trainer.max_actor_ckpt_to_keep"))
        if self.config["checkpoint"]["every"] and "keep" not in self.config["checkpoint"]:
            self.notes.append("verl keeps every checkpoint; here checkpoint.keep says how many stay.")
        project, experiment = self._label("trainer.project_name"), self._label("trainer.experiment_name")
        if self["trainer.default_local_dir"] is not None or "trainer.default_local_dir" in self._unknown:
            self.put("output_dir", self._label("trainer.default_local_dir"))
        elif project and experiment:
            self.put("output_dir", f"checkpoints/{project}/{experiment}")
        sinks = re.findall(r"\w+", self._label("trainer.logger") or "")
        self.put("logging.tensorboard", "tensorboard" in sinks or None)
        self.put("logging.wandb_project", project if "wandb" in sinks else None)
        if others := [sink for sink in sinks if sink not in ("console", "file", "tensorboard", "wandb")]:
            self.notes.append(f"Nothing is logged to {', '.join(others)}.")

    def _label(self, key: str) -> str | None:
        """A value that does not change what is learned. It often holds the date, and is then left out."""
        value = str(self[key])
        if cause := self._unknown.pop(key, None):
            self.notes.append(f"{key} is left out: {cause}.")
        return None if cause else value
