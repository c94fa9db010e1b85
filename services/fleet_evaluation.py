"""An evaluation's requests, on the workers of a run."""

from groupwise.records import Request, Scores
from groupwise.rewards.inputs import TrainerState
from groupwise.rollout.engine import SamplingError
from groupwise.services.evaluation import Producer
from groupwise.services.fleet import Fleet
from groupwise.services.guards import Guards
from groupwise.services.replay import MAX_STRIKES
from groupwise.services.waiting import Changes, cancel
from groupwise.services.worker import InputLostError, WorkerLostError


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
