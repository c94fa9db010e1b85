"""Everything that can be checked and prepared before a cluster is touched, the quickest checks first."""

import math
import shutil
from dataclasses import replace

from groupwise.chat.prompting import Prompter
from groupwise.chat.tools import load_tools
from groupwise.config.schema import Config, ModelConfig
from groupwise.config.section import suggest
from groupwise.config.task import Data
from groupwise.config.vllm_args import check_max_model_len, checked_vllm_args
from groupwise.data.examples import Examples
from groupwise.data.tables import column_key
from groupwise.data.task import Task, read_examples
from groupwise.errors import InputError
from groupwise.records import EpisodeCounts, Scores
from groupwise.rewards.builtin import NEEDS_ANSWER, NEEDS_MATH
from groupwise.rewards.functions import arguments, check_reward
from groupwise.rewards.sandbox.unit_tests import WITHOUT_BUBBLEWRAP, UnitTestArgs, bubblewrap, check_columns
from groupwise.rollout.episodes.hosted_episode import load_episode_function
from groupwise.rollout.sampler import load_dialogue
from groupwise.runtime.imports import collector_paused
from groupwise.services.planning.examination import examine, resolve_model
from groupwise.services.planning.frozen_models import resolve_frozen_models
from groupwise.services.planning.objective_trial import try_objective
from groupwise.services.planning.rotary import check_policy_rotary
from groupwise.services.planning.signal_checks import check_curriculum, check_teacher
from groupwise.services.planning.token_checks import check_embedding, turn_end_notices
from groupwise.services.reporting.metrics import evaluation_metrics
from groupwise.services.reporting.trackers import check_installed


def needs_answer(config: Config) -> bool:
    return any(reward.name in NEEDS_ANSWER for reward in config.rewards)


def needs_numbers(config: Config) -> bool:
    return any(reward.name in NEEDS_MATH for reward in config.rewards)


def _check_best_metric(config: Config, sources: list[str]) -> None:
    """A name of the user's own can come only from a function's `log_metric`, and is checked at the first evaluation."""
    name = (config.eval.best_metric or "reward").removeprefix("greedy/" if config.eval.has_greedy_pass else "")
    ones = (1.0,) * config.eval.completions
    labels = [reward.label for reward in config.rewards]
    sample = Scores(dict.fromkeys(labels, ones), ones, ones, ones, (1,), (False,), 1)
    sample = replace(sample, episodes=(EpisodeCounts(1, 0, 0, "done"),) * config.has_episodes)
    known = list(evaluation_metrics([sample]))
    if name.startswith("sources/") or name in sources:
        source = next((source for source in sources if name.startswith(f"sources/{source}/")), None)
        if source is None or len(sources) < 2:
            choices = ", ".join(f"sources/{source}/reward" for source in sources) if len(sources) > 1 else "reward"
            raise InputError(f"eval.best_metric: an evaluation has no '{name}'; write it like {choices}")
        name = name.removeprefix(f"sources/{source}/")
    may_be_logged = any(":" in reward.name for reward in config.rewards) and not name.startswith(
        ("rewards/", "greedy/")
    )
    if name not in known and not may_be_logged:
        raise InputError(f"eval.best_metric: an evaluation has no '{name}'; choose from {', '.join(known)}")


def check_unit_tests(config: Config, sources: list[Examples]) -> list[str]:
    """Returns notices."""
    notices = []
    for args in (UnitTestArgs(**arguments(reward)) for reward in config.rewards if reward.name == "unit_tests"):
        if sources:
            check_columns(args, sorted({name for examples in sources for name in examples.column_names}))
        notices += [] if bubblewrap(args) else [WITHOUT_BUBBLEWRAP]
    return notices


def _check_columns(data: Data, sources: list[Examples]) -> None:
    columns = sorted({name for examples in sources for name in examples.column_names})
    for key in ("source_column", "tools_column", "image_column"):
        if (column := getattr(data, key)) and column not in columns:
            raise InputError(f"data.{key}: the data has no column '{column}'; {suggest(column, columns)}")


def _check_vision(model: ModelConfig, column: str | None, sources: list[Examples]) -> None:
    from groupwise.models.loading import sees_images
    from groupwise.models.vision import FAMILIES

    if not sees_images(model):
        if column or model.freeze_vision or model.processor_kwargs:
            raise InputError(
                f"data.image_column, model.freeze_vision and model.processor_kwargs need a model of the type "
                f"{', '.join(FAMILIES)}; {model.name} is none"
            )
        return
    for examples in sources:
        named_so = (name for name in examples.column_names if column_key(name) in ("image", "images"))
        if column not in examples.column_names and (unused := next(named_so, None)):
            raise InputError(
                f"the model would never see the column '{unused}' of {examples.table.name}; set data.image_column "
                "to it, or rename it"
            )


def _check_first_images(config: Config, task: Task) -> None:
    """Settings under which no image fits show here, and not as prompts that are set aside one by one."""
    if not config.data.image_column:
        return
    from groupwise.rollout.imaging import Imager

    imager = Imager(config)
    for part in (*task.train, *task.evaluation):
        errors, rows = [], part.rows[:4].tolist()
        for row in rows:
            try:
                prompt = task.prompt(part.examples, row)
                with part.examples.naming(row):
                    imager.prepare(prompt)
                break
            except InputError as error:
                errors.append(error)
        if len(errors) == len(rows):
            raise errors[0]


def _check_profile_steps(task: Task) -> list[str]:
    """Returns notices."""
    train = task.config.train
    last = train.steps or math.ceil((train.epochs or 0) * task.order.epoch_size / train.prompts_per_step)
    late = ", ".join(str(step) for step in task.config.logging.profile_steps if step > last)
    return [f"logging.profile_steps: the run ends by step {last}, so it will not profile {late}."] if late else []


def prepare(config: Config, *, training: bool = True, weights: bool = True) -> Task:
    """The task's `config` has been through `resolve_model`."""
    if training and not config.data.train:
        raise InputError("data.train is required: a file, a saved dataset or a hub id")
    checked_vllm_args(config)
    for reward in config.rewards:
        check_reward(reward)
    load_episode_function(config.episode)
    load_tools(config.tools)
    if (command := config.episode.command) and not shutil.which(command[0]):
        raise InputError(f"episode.command: there is no program {command[0]}, or it may not be run")
    try_objective(config.objective)
    check_installed(config)
    train, evaluation = read_examples(config, needs_answer=needs_answer(config), numeric=needs_numbers(config))
    _check_columns(config.data, [*train, *evaluation])
    evaluated = train if config.data.eval_fraction else evaluation
    _check_best_metric(config, sorted({name for examples in evaluated for name in examples.source_names}))
    notices = check_unit_tests(config, [*train, *evaluation])

    with collector_paused():
        from groupwise.models.loading import (  # slow to import
            context_length,
            load_architecture,
            load_skeleton,
            load_tokenizer,
        )

    config = resolve_model(config)
    notices += examine(config.model, weights=weights)
    check_policy_rotary(config)
    check_max_model_len(config, context_length(config.model))
    if config.lora.targets:
        from groupwise.models import lora

        (lora.add if config.model.adapter else lora.targets)(load_skeleton(config.model), config)
    _check_vision(config.model, config.data.image_column, [*train, *evaluation])
    dialogue = load_dialogue(config) if config.has_episodes else None
    tokenizer = load_tokenizer(config.model)
    embedding = load_architecture(config.model).get_text_config().vocab_size
    prompter = Prompter(config, tokenizer, context_length(config.model), embedding)
    config = resolve_frozen_models(config, tokenizer, prompter.limit + config.sampling.max_new_tokens, weights=weights)
    task = Task(config, train, evaluation, prompter)
    check_embedding(task, tokenizer, embedding)
    task.notices += notices + turn_end_notices(task, tokenizer)
    task.notices += check_teacher(task) + check_curriculum(task) + _check_profile_steps(task) if training else []
    _check_first_images(config, task)
    if dialogue:
        for part in (*task.train, *task.evaluation):
            dialogue.with_tools(list(task.tools(part.examples, int(part.rows[0]))))  # refuses calls that cannot be read
    return task
