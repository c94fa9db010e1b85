"""Scoring the held-out prompts, with any way of turning requests into scores."""

from collections.abc import Awaitable, Callable

from groupwise.config.schema import Eval
from groupwise.data.task import Task
from groupwise.records import Metrics, Request, Scores
from groupwise.rewards.inputs import TrainerState
from groupwise.rollout.engine import SamplingError
from groupwise.services.fleet import Fleet
from groupwise.services.guards import Guards
from groupwise.services.measures import evaluation_metrics
from groupwise.services.replay import MAX_STRIKES
from groupwise.services.waiting import Changes, cancel
from groupwise.services.worker import InputLostError, WorkerLostError

Producer = Callable[[list[Request]], Awaitable[list[Scores]]]


async def evaluate(task: Task, settings: Eval, produce: Producer, report: Callable[[str], None]) -> Metrics:
    metrics = evaluation_metrics(
        await produce(task.evaluation_requests(settings.temperature, settings.completions, report))
    )
    if settings.also_greedy and settings.temperature:
        greedy = evaluation_metrics(await produce(task.evaluation_requests(0.0, 1, report)))
        metrics |= {f"greedy/{name}": value for name, value in greedy.items()}
    return metrics


def on_fleet(fleet: Fleet, changes: Changes, guards: Guards, state: TrainerState) -> Producer:
    """The learner waits during an evaluation, so a request made again still meets the same version."""

    async def produce(requests: list[Request]) -> list[Scores]:
        scores: dict[int, Scores] = {}
        strikes = dict.fromkeys(range(len(requests)), 0)
        while strikes:
            await changes.until(fleet.serving)
            tasks = dict(zip(strikes, fleet.produce([requests[index] for index in strikes], state), strict=True))
            try:
                for index, task in tasks.items():
                    where = f"evaluation row {requests[index].prompt.row} of {requests[index].prompt.source}"
                    try:
                        scores[index] = (await task).scores
                    except (WorkerLostError, InputLostError):
                        continue
                    except SamplingError as error:
                        strikes[index] += 1
                        if strikes[index] < MAX_STRIKES:
                            continue
                        guards.set_aside(where, error)
                    else:
                        guards.scored(scores[index], where)
                    del strikes[index]
            finally:
                await cancel(tasks.values())
        return [scores[index] for index in sorted(scores)]

    return produce
