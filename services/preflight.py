"""Everything that can be checked and prepared before a cluster is touched, the quickest checks first."""

import os
from pathlib import Path

from groupwise.config.schema import Config
from groupwise.data.prompting import Prompter
from groupwise.data.task import Task, read_examples
from groupwise.errors import InputError
from groupwise.rewards.builtin import NEEDS_ANSWER
from groupwise.rewards.functions import check_reward
from groupwise.services.trackers import check_installed


def with_absolute_paths(config: Config) -> Config:
    """Actors do not share the driver's working directory. Paths from a config file are absolute already."""

    def local(path: str) -> str:
        return os.path.abspath(path) if os.path.exists(path) else path

    rewards = []
    for reward in config.rewards:
        file, _, name = reward.name.rpartition(":")
        if file.endswith(".py"):
            reward = reward.model_copy(update={"name": f"{os.path.abspath(file)}:{name}"})
        elif reward.name == "reward_model" and reward.args and "model" in reward.args:
            reward = reward.model_copy(update={"args": reward.args | {"model": local(str(reward.args["model"]))}})
        rewards.append(reward)
    template = config.model.chat_template
    output_dir = Path(os.path.abspath(Path(os.environ.get("GROUPWISE_RUNS_DIR", "")) / config.output_dir.expanduser()))
    return config.with_values(
        {
            "output_dir": output_dir,
            "rewards": tuple(rewards),
            "model.name": local(config.model.name),
            "model.chat_template": local(template) if template and "{" not in template else template,
        }
    )


def needs_answer(config: Config) -> bool:
    return any(reward.name in NEEDS_ANSWER for reward in config.rewards)


def prepare(config: Config, *, training: bool = True) -> Task:
    if training and not config.data.train:
        raise InputError("data.train is required: a file, a saved dataset or a hub id")
    for reward in config.rewards:
        check_reward(reward)
    check_installed(config)
    train, evaluation = read_examples(config, needs_answer=needs_answer(config))

    from groupwise.models import context_length, load_tokenizer  # slow to import

    context = context_length(config.model)
    return Task(config, train, evaluation, Prompter(config, load_tokenizer(config.model), context))
