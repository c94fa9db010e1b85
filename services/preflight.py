"""Everything that can be checked and prepared before a cluster is touched, the quickest checks first."""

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
    name = (config.eval.best_metric or "reward").removeprefix("greedy/" if config.eval.also_greedy else "")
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

    from groupwise.models import context_length, load_skeleton, load_tokenizer  # slow to import

    if config.lora.targets:
        from groupwise.learner import adapter

        adapter.targets(load_skeleton(config.model), config)
    context = context_length(config.model)
    return Task(config, train, evaluation, Prompter(config, load_tokenizer(config.model), context))
