"""What is known about the keys of verl 0.9.1, and about those of 0.4.1 and 0.6.1 that it has dropped."""

from typing import Any

from groupwise.services.convert.conversion import KeyTable, Refusal

VERSION = "0.9.1"
PREFIX = "actor_rollout_ref."  # which the tables below leave out


def full_name(key: str) -> str:
    return PREFIX + key if key.startswith(("actor.", "rollout.", "ref.", "model.")) else key


# The keys that only change their name, with verl's defaults. Its model, which is only an example, is left out.
COPIED: dict[str, tuple[str, Any]] = {
    "data.seed": ("seed", None),
    "model.path": ("model.name", None),
    "model.custom_chat_template": ("model.chat_template", None),
    "data.prompt_key": ("data.prompt_column", "prompt"),
    "data.reward_fn_key": ("data.source_column", "data_source"),
    "rollout.n": ("sampling.group_size", 1),
    "rollout.temperature": ("sampling.temperature", 1.0),
    "rollout.top_p": ("sampling.top_p", 1.0),
    "actor.entropy_coeff": ("objective.entropy_coef", 0.0),
    "actor.optim.lr": ("optimizer.lr", 1e-6),
    "actor.optim.betas": ("optimizer.betas", [0.9, 0.999]),
    "actor.optim.weight_decay": ("optimizer.weight_decay", 0.01),
}
DEFAULTS: dict[str, Any] = {
    "data.shuffle": True,
    "model.lora_rank": 0,
    "model.lora_alpha": 16,
    "model.target_modules": "all-linear",
    "data.val_max_samples": -1,
    "data.image_key": "images",
    "data.max_prompt_length": 512,
    "data.max_response_length": 512,
    "data.train_batch_size": 1024,
    "rollout.dtype": "bfloat16",
    "rollout.top_k": -1,
    "rollout.calculate_log_probs": True,
    "rollout.val_kwargs.temperature": 0,
    "rollout.val_kwargs.top_p": 1.0,
    "rollout.val_kwargs.top_k": -1,
    "rollout.val_kwargs.n": 1,
    "rollout.val_kwargs.do_sample": False,
    "actor.ppo_mini_batch_size": 256,
    "actor.ppo_epochs": 1,
    "actor.policy_loss.loss_mode": "vanilla",
    "actor.loss_agg_mode": "token-mean",
    "actor.clip_ratio": 0.2,
    "actor.clip_ratio_low": 0.2,
    "actor.clip_ratio_high": 0.2,
    "actor.clip_ratio_c": 3.0,
    "actor.tau_pos": 1.0,
    "actor.tau_neg": 1.05,
    "actor.kl_loss_coef": 0.001,
    "actor.kl_loss_type": "low_var_kl",
    "actor.grad_clip": 1.0,
    "actor.optim.clip_grad": 1.0,
    "actor.optim.lr_warmup_steps": -1,
    "actor.optim.lr_warmup_steps_ratio": 0.0,
    "actor.optim.lr_scheduler_type": "constant",
    "actor.optim.lr_decay_style": "constant",
    "actor.optim.min_lr_ratio": 0.0,
    "actor.optim.min_lr": 0.0,
    "algorithm.adv_estimator": "gae",
    "algorithm.norm_adv_by_std_in_grpo": True,
    "algorithm.kl_ctrl.kl_coef": 0.001,
    "algorithm.filter_groups.metric": "reward",
    "algorithm.filter_groups.max_num_gen_batches": 0,
    "algorithm.rollout_correction.rollout_is_threshold": 2.0,
    "reward.custom_reward_function.name": "compute_score",
    "reward.reward_manager.name": "naive",
    "trainer.total_epochs": 30,
    "trainer.test_freq": -1,
    "trainer.save_freq": -1,
    "trainer.project_name": "verl_examples",
    "trainer.experiment_name": "gsm8k",
    "trainer.logger": ["console", "wandb"],
}

_OFF: tuple[Any, ...] = (False, [], "")
_KERNELS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3")
_FROM_THE_MODEL = (_OFF, "the config and the tokenizer are read from the model's folder; put them there")
_TOOLS = (_OFF, "verl's tools and agent loops are not converted; see tools and episode.function")
_OWN_DATA = (_OFF, "verl's dataset and sampler classes cannot be used; write the rows to a file")
_BACKEND = (("dp", "fsdp", "fsdp2", "megatron"), "only the settings of FSDP and Megatron are known")
_OWN_MANAGER = "a reward manager of your own cannot be used; write a reward function"
_SCHEDULE = "the learning rate warms up from 0, and decays once over the whole run"
_CORRECTION = "the correction is a weight with an upper cap; see objective.correction"
# Keys that would change what is learned, and have no counterpart. The first pattern that fits counts.
REFUSED: dict[str, Refusal] = {
    "model_engine": _BACKEND,
    "actor.strategy": _BACKEND,
    "model.hf_config_path": _FROM_THE_MODEL,
    "model.tokenizer_path": _FROM_THE_MODEL,
    "data.tokenizer": _FROM_THE_MODEL,
    "model.external_lib": (_OFF, "models are loaded by transformers alone; see model.trust_remote_code"),
    "model.override_config.*drop*": (_OFF, "dropout would make the learner disagree with the sampler"),
    "model.override_config.*attn_implementation": (_KERNELS, "the learner chooses its own attention kernel"),
    "model.override_config.rope_scaling*": (_OFF, "for YaRN, set model.yarn_factor in the converted config"),
    "model.override_config*": (_OFF, "the model's config cannot be overridden; change its config.json"),
    "model.exclude_modules": (_OFF, "list the layers to adapt in target_modules instead"),
    "model.lora.rank": (_OFF, "Megatron's adapters are on fused layers; use lora_rank and lora_alpha"),
    "model.lora.adapter_path": (_OFF, "Megatron's adapters cannot be loaded"),
    "model.mtp.enable": (_OFF, "multi-token prediction is not supported"),
    "ref.model*": (_OFF, "the reference is the model that training starts from"),
    "*.load_weight": ((True,), "training starts from the model's weights"),
    "data.train_max_samples": ((-1, 0), "every row is trained on; write the subset to a file"),
    "data.custom_cls.path": _OWN_DATA,
    "data.sampler.class_path": _OWN_DATA,
    "data.datagen.path": _OWN_DATA,
    "trainer.v1.sampler.custom_sampler.path": _OWN_DATA,
    "*tool*_path": _TOOLS,
    "rollout.multi_turn.enable": _TOOLS,
    "rollout.agent.agent_loop_config_path": _TOOLS,
    "rollout.agent.default_agent_loop": (("single_turn_agent",), _TOOLS[1]),
    "rollout.do_sample": ((True,), "greedy completions of a prompt are all the same"),
    "rollout.ignore_eos": (_OFF, "a completion ends at the end-of-sequence token"),
    "rollout.use_fire_sampling": (_OFF, "FIRE sampling is not supported"),
    "rollout.over_sample_rate": (_OFF, "slow completions are never abandoned"),
    "rollout.repetition_penalty": ((1,), "verl's agent loop ignores it; set sampling.repetition_penalty instead"),
    "rollout.quantization": (_OFF, "the sampler runs in the model's dtype"),
    "rollout.engine_kwargs.*hf_overrides*": (_OFF, "it changes the sampler's model alone; see model.yarn_factor"),
    "actor.*qat.enable": (_OFF, "quantised training is not supported"),
    "actor.*.dtype": (("bfloat16", "bf16", "float32", "fp32"), "float16 is not supported; use bfloat16"),
    "actor.megatron.*loss_coeff": (_OFF, "set the load-balancing loss with objective.aux_coef"),
    "actor.tis_imp_ratio_cap": ((-1, 0), "write it as algorithm.rollout_correction.rollout_is and its threshold"),
    "actor.optim.optimizer*": (("AdamW", "adam", "torch.optim"), "the optimizer is AdamW"),
    "actor.optim.override_optimizer_config.*eps": ((1e-8,), "set optimizer.eps in the converted config"),
    "actor.optim.num_cycles": ((0.5,), _SCHEDULE),
    "actor.optim.lr_warmup_init": (_OFF, _SCHEDULE),
    "actor.optim.lr_decay_steps": (_OFF, _SCHEDULE),
    "actor.optim.weight_decay_incr_style": (("constant",), "the weight decay is constant"),
    "algorithm.use_pf_ppo": (_OFF, "completions are not resampled by their reward"),
    "algorithm.rollout_correction.rollout_rs": (_OFF, _CORRECTION),
    "algorithm.rollout_correction.rollout_token_veto_threshold": (_OFF, _CORRECTION),
    "algorithm.rollout_correction.rollout_is_batch_normalize": (_OFF, _CORRECTION),
    "algorithm.rollout_correction.use_policy_gradient": (_OFF, _CORRECTION),
    "algorithm.rollout_correction.bypass_mode": (_OFF, "the clipped ratio is against the learner, not the sampler"),
    "*reward_model.enable": (_OFF, "verl's reward models are not converted; see the reward_model and judge rewards"),
    "*sandbox_fusion.url": (_OFF, "code is run here by the unit_tests reward"),
    "reward*.reward_*source": (("register", *_OFF), _OWN_MANAGER),
    "critic.enable": (_OFF, "verl's critic is a second model; see objective.type ppo"),
    "distillation.enabled": (_OFF, "it is not carried over; set teacher in the converted config"),
    "trainer.critic_warmup": (_OFF, "the policy trains from the first step"),
    "trainer.val_only": (_OFF, "use groupwise eval on the converted config"),
    "trainer.resume_mode": (("auto", "disable"), "verl's checkpoints cannot be resumed; merge one into a model"),
    "trainer.v1.trainer_mode": (("sync",), "set train.max_staleness in the converted config instead"),
}

NOT_NEEDED = {
    "groupwise places its own workers and engines": """
        trainer.nnodes trainer.n_gpus_per_node trainer.device trainer.ray_* trainer.use_v1 trainer.v1.*
        trainer.use_legacy_worker_impl ray_init.* ray_kwargs.* transfer_queue.* hydra.* reward.num_workers
        actor_rollout_ref.hybrid_engine *.nccl_timeout *.fsdp_config.* *.megatron.* *_parallel_size
        ref.strategy *.use_shm rollout.name rollout.mode rollout.nnodes rollout.n_gpus_per_node rollout.seed
        rollout.gpu_memory_utilization rollout.enforce_eager rollout.cudagraph_* rollout.free_cache_engine
        rollout.max_num_* rollout.max_model_len rollout.prompt_length rollout.enable_chunked_prefill
        rollout.enable_prefix_caching rollout.logprobs_mode rollout.scheduling_policy rollout.load_format
        rollout.layered_summon rollout.multi_stage_wake_up rollout.engine_kwargs.* rollout.checkpoint_engine.*
        rollout.update_weights_* rollout.skip_tokenizer_init rollout.disaggregation.* rollout.router_config_path
        rollout.full_determinism rollout.agent.* rollout.limit_images rollout.layer_name_map.*
        rollout.enable_rollout_routing_replay rollout.enable_sleep_mode""",
    "the learner packs to a token budget with its own kernels": """
        *_micro_batch_size *_micro_batch_size_per_gpu *use_dynamic_bsz *_max_token_len_per_gpu *.use_remove_padding
        *.use_torch_compile *.use_fused_kernels *.entropy_from_logits_* *.entropy_checkpointing *.pad_to_length
        *.rollout_n model.enable_gradient_checkpointing model.enable_activation_offload model.use_liger
        model.fused_kernel_options.* model.tiled_mlp.* model.gradient_checkpointing_kwargs.*
        actor.use_prefix_grouper trainer.balance_batch
        actor.optim.*_dtype actor.optim.use_* actor.optim.override_optimizer_config
        actor.optim.override_optimizer_config.*offload* actor.optim.override_optimizer_config.overlap_*
        actor.optim.override_optimizer_config.use_precision_aware_optimizer""",
    "prompts are read directly, in an order set by the seed": """
        data.return_* data.dataloader_num_workers data.filter_overlong_prompts_workers data.truncation
        data.image_patch_size data.video_key data.audio_key actor.shuffle actor.data_loader_seed""",
    "evaluation is set under eval": "data.val_batch_size data.validation_shuffle trainer.val_before_train",
    "every step is logged, with samples": """
        *profiler.* *.profile.* *_nsight_options.* trainer.profile_* trainer.npu_profile.* trainer.log_val_generations
        trainer.rollout_data_dir trainer.validation_data_dir rollout.disable_log_stats rollout.trace.*
        rollout.prometheus.* rollout.moe_load_balance_metrics_interval actor.calculate_* *overlong_buffer*.log""",
    "running the same command again resumes exactly": """
        trainer.resume_from_path trainer.default_hdfs_dir trainer.del_local_ckpt_after_load trainer.esi_redundant_time
        trainer.checkpoint_callback_class *.checkpoint.* skip.* rollout.skip_rollout rollout.skip_dump_dir""",
    "the schedule follows the length of the run": "actor.optim.total_training_steps actor.optim.zero_indexed_step",
    "it belongs to a feature that is switched off": """
        critic.* trainer.max_critic_ckpt_to_keep algorithm.gamma algorithm.lam algorithm.kl_penalty
        algorithm.kl_ctrl.* algorithm.pf_ppo.* algorithm.rollout_correction.rollout_rs_*
        algorithm.rollout_correction.loss_type algorithm.filter_groups.max_inflight_gen_batches
        actor.policy_loss.*_cov_* actor.policy_loss.ppo_kl_coef actor.policy_loss.dro_beta actor.optim.muon_*
        actor.optim.lr_wsd_* *.qat *.qat.* *.mtp *.mtp.* *.router_replay.* model.lora.* rollout.multi_turn.*
        rollout.quantization_config_file data.custom_cls.name data.sampler.class_name data.datagen.name
        distillation.* *sandbox_fusion.* reward.reward_model.* reward.reward_manager.module.* reward_model.model.*
        reward_model.rollout.* reward_model.reward_loop_* reward_model.num_workers reward_model.enable_resource_pool
        reward_model.n_gpus_per_node reward_model.nnodes reward_model.strategy reward_model.micro_batch_size*
        reward_model.max_length reward_model.launch_reward_fn_async actor.loss_scale_factor
        *.reward_kwargs.max_resp_len reward_model.overlong_buffer.enable reward_model.overlong_buffer.len
        reward_model.overlong_buffer.penalty_factor *.reward_kwargs.overlong_buffer_cfg.enable
        *.reward_kwargs.overlong_buffer_cfg.len *.reward_kwargs.overlong_buffer_cfg.penalty_factor""",
}

KEYS = KeyTable(f"verl {VERSION}", COPIED, DEFAULTS, REFUSED, NOT_NEEDED, full_name)
