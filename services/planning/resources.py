"""The GPUs and CPUs that a layout reserves, and whether the cluster can ever have them."""

import math
from typing import Literal

from groupwise.config.planned import PlannedConfig
from groupwise.config.schema import Config
from groupwise.errors import InputError
from groupwise.rewards.functions import reward_models
from groupwise.services.planning.hardware import CPU_SHARE, IF_AUTOSCALING, ROLE_RESOURCES, Hardware


def reward_gpus(config: Config) -> float:
    return sum(args.gpus for args in reward_models(config).values())


def gpus_each(config: PlannedConfig, role: Literal["learner", "rollout"]) -> float:
    """What one worker reserves. Colocated, they halve what reward models leave of a GPU."""
    if config.device == "cpu":
        return 0
    if config.rollout.colocate:
        return math.floor(50 * (1 - reward_gpus(config) % 1)) / 100
    return config.rollout.tensor_parallel if role == "rollout" else 1


def check_fits(config: PlannedConfig, hardware: Hardware) -> None:
    """Ray would wait for ever for what the cluster can never have."""
    learners, samplers, parallel = config.learner.workers, config.rollout.workers, config.rollout.tensor_parallel
    on_gpus, colocated = config.device == "cuda", config.rollout.colocate
    learning, sampling = learners * gpus_each(config, "learner"), samplers * gpus_each(config, "rollout")
    gpus = learning + sampling + reward_gpus(config)
    if colocated and learners * samplers * parallel > 1:
        raise InputError(
            f"{learners} × learner and {samplers} × rollout need {learners + samplers * parallel} GPUs, and this run "
            "takes turns on one device (rollout.colocate); set learner.workers, rollout.workers and "
            "rollout.tensor_parallel to 1, or use more GPUs without rollout.colocate"
        )
    if colocated and not any(hardware.allows(node, "rollout") for node in hardware.open_to("learner").nodes):
        raise InputError(
            "rollout.colocate puts the learner and the sampler on one node, and no node is open to both; give one "
            f"node both {ROLE_RESOURCES['learner']} and {ROLE_RESOURCES['rollout']}, or switch it off"
        )
    if gpus > hardware.gpus:
        parts = [f"{learning:g} for learner.workers", f"{sampling:g} for rollout.workers"] if on_gpus else []
        parts += [f"{reward_gpus(config):g} for reward models"] if reward_gpus(config) else []
        raise InputError(
            f"this run needs {gpus:g} GPUs ({', '.join(parts)}), and the cluster has at most {hardware.gpus}; "
            f"lower these, or add GPUs. {IF_AUTOSCALING}"
        )
    if on_gpus and samplers > (places := hardware.open_to("rollout").places(parallel)):
        raise InputError(
            f"each rollout worker needs {parallel} GPUs on one node; the cluster has room for {places}, not {samplers}"
        )
    scorers = config.scoring.workers + len(reward_models(config))
    for role, count, needed in (
        ("learner", learners, learning),
        ("rollout", samplers, sampling),
        ("reward", scorers, reward_gpus(config)),
    ):
        reserved = hardware.open_to(role)
        if hardware.reserves_for(role) and (needed > reserved.gpus or count * CPU_SHARE > reserved.cpus):
            raise InputError(
                f"the {role} workers need {needed:g} GPUs and {count * CPU_SHARE:g} CPUs, and the nodes with the "
                f"resource {ROLE_RESOURCES[role]} have {reserved.gpus} and {reserved.cpus:g}; ask for fewer"
            )
    workers = learners + samplers + scorers
    if workers * CPU_SHARE > hardware.cpus:
        raise InputError(
            f"this run needs {workers * CPU_SHARE:g} CPUs ({CPU_SHARE} for each of {workers} workers), and the cluster "
            f"has {hardware.cpus:g} CPUs and {hardware.gpus} GPUs; lower learner.workers, rollout.workers or "
            "scoring.workers"
        )


def describe(config: PlannedConfig) -> str:
    learner, rollout = config.learner, config.rollout
    parallel = f", {rollout.tensor_parallel} GPUs each" if rollout.tensor_parallel != 1 else ""
    lora = f", LoRA of rank {config.lora.rank}" if config.lora.rank else ""
    lora += f", each row split over {learner.sequence_parallel}" if learner.sequence_parallel > 1 else ""
    turns = ", taking turns" if rollout.colocate else ""
    return (
        f"{config.device}, {config.model.dtype}: {rollout.workers} × rollout ({rollout.engine}{parallel}), "
        f"{config.scoring.workers} × reward, {learner.workers} × learner (ZeRO-{learner.zero_stage}{lora}){turns}"
    )
