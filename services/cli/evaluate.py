"""`groupwise eval`."""

from groupwise.config.schema import Config, LoraConfig
from groupwise.errors import InputError
from groupwise.records import Metrics, Request, Scores
from groupwise.services.cli.local import LocalSampler, LocalScorer, this_machine
from groupwise.services.cli.problems import reward_problems
from groupwise.services.orchestrator.evaluation import evaluate
from groupwise.services.planning import preflight
from groupwise.services.planning.defaults import resolve_sampler


async def evaluate_model(config: Config) -> tuple[Metrics, list[str]]:
    """The metrics, and notices about them."""
    if not (config.data.eval or config.data.eval_fraction):
        raise InputError("there is nothing to evaluate on; set data.eval or data.eval_fraction")
    if config.data.eval:
        config = config.with_values({"data.train": ()})
    config = config.with_values({"lora": LoraConfig()})  # it is for training; an adapter brings its own
    task = preflight.prepare(config, training=not config.data.eval)
    config = resolve_sampler(task.config, this_machine())
    seen: list[Scores] = []
    async with LocalScorer.open(config) as scorer, LocalSampler.open(config, scorer) as sampler:

        async def produce(requests: list[Request]) -> list[Scores]:
            scores = [group.scores for group in await sampler.groups(requests, task.notices.append)]
            seen.extend(scores)
            return scores

        metrics = await evaluate(task, config.eval, produce, task.notices.append)
    return metrics, task.notices + reward_problems(seen)
