"""Everything that can be checked and prepared before a cluster is touched, the quickest checks first."""

import os
from pathlib import Path

from groupwise.config.schema import Config
from groupwise.data.prompting import Prompter
from groupwise.data.task import Task, read_examples
from groupwise.errors import InputError
from groupwise.records import Scores
from groupwise.rewards.builtin import NEEDS_ANSWER
from groupwise.rewards.functions import check_reward
from groupwise.services.measures import evaluation_metrics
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


def _check_model_folder(config: Config) -> None:
    folder = Path(config.model.name)
    if folder.is_absolute() and not folder.is_dir():
        raise InputError(f"model.name: there is no folder {folder}")
    if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        raise InputError(f"model.name: {folder} has no weights; it should hold what save_pretrained writes")


def _check_best_metric(config: Config) -> None:
    """A name of the user's own can come only from a function's `log_metric`, and is checked at the first evaluation."""
    name = (config.eval.best_metric or "reward").removeprefix("greedy/" if config.eval.greedy else "")
    ones = (1.0,) * config.eval.completions
    labels = [reward.label for reward in config.rewards]
    sample = Scores(dict.fromkeys(labels, ones), ones, ones, ones, (1,), (False,), 1)
    known = list(evaluation_metrics([sample]))
    may_be_logged = any(":" in reward.name for reward in config.rewards) and not name.startswith(
        ("rewards/", "greedy/")
    )
    if name not in known and not may_be_logged:
        raise InputError(f"eval.best_metric: an evaluation has no '{name}'; choose from {', '.join(known)}")


def prepare(config: Config, *, training: bool = True) -> Task:
    if training and not config.data.train:
        raise InputError("data.train is required: a file, a saved dataset or a hub id")
    for reward in config.rewards:
        check_reward(reward)
    check_installed(config)
    _check_model_folder(config)
    _check_best_metric(config)
    train, evaluation = read_examples(config, needs_answer=needs_answer(config))

    from groupwise.models import context_length, load_tokenizer  # slow to import

    context = context_length(config.model)
    return Task(config, train, evaluation, Prompter(config, load_tokenizer(config.model), context))
