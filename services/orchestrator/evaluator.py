"""An evaluation's requests, on the workers of a run."""

from groupwise.records import Request, Scores
from groupwise.rewards.inputs import TrainerState
from groupwise.rollout.engines.protocol import SamplingError
from groupwise.services.orchestrator.circuit_breakers import CircuitBreakers
from groupwise.services.orchestrator.evaluation import Producer
from groupwise.services.orchestrator.replay_queue import MAX_STRIKES
from groupwise.services.waiting import Changes, cancel
from groupwise.services.workers.handle import InputLostError, WorkerLostError
from groupwise.services.workers.producers import Producers


def on_workers(producers: Producers, changes: Changes, breakers: CircuitBreakers, state: TrainerState) -> Producer:
    """The learner waits during an evaluation, so a request made again still meets the same version."""

    async def produce(requests: list[Request]) -> list[Scores]:
        scores: dict[int, Scores] = {}
        strikes = dict.fromkeys(range(len(requests)), 0)
        while strikes:
            await changes.until(producers.serving)
            tasks = dict(zip(strikes, producers.produce([requests[index] for index in strikes], state), strict=True))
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
                        breakers.set_aside(where, error)
                    else:
                        breakers.scored(scores[index], where)
                    del strikes[index]
            finally:
                await cancel(tasks.values())
        return [scores[index] for index in sorted(scores)]

    return produce
