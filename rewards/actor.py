"""The Ray shells round the scorer and round a reward model."""

import asyncio
from pathlib import Path

from groupwise.config.schema import Config
from groupwise.records import Group, Rollout
from groupwise.records.summary import GroupSummary
from groupwise.rewards.inputs import RewardResult, TrainerState
from groupwise.rewards.model import RewardModel, RewardModelArgs
from groupwise.rewards.scorer import Scorer
from groupwise.runtime.actor import Actor


class RewardActor(Actor):
    """The Ray actor that holds a `Scorer`."""

    _scorer: Scorer

    def __init__(self, log: Path, config: Config) -> None:
        super().__init__(log)
        self._config = config
        self._started = False

    def _progress(self) -> int | None:
        return self._scorer.progress() if self._started else None

    def _waiting_for(self) -> str | None:
        return self._scorer.waiting_for() if self._started else None

    async def start(self) -> None:
        self._scorer = Scorer(self._config)
        await self._scorer.start()
        self._started = True

    async def score(
        self, rollout: Rollout, state: TrainerState, modelled: dict[str, RewardResult]
    ) -> tuple[GroupSummary, Group]:
        """Two return values: the driver reads the summary, and passes the group on by reference."""
        group = await self._scorer.score(rollout, state, modelled)
        return GroupSummary.of(group), group


class RewardModelActor(Actor):
    """The Ray actor that holds a `RewardModel`."""

    def __init__(self, log: Path, args: RewardModelArgs) -> None:
        super().__init__(log)
        self._args = args
        self._model: RewardModel | None = None

    def _progress(self) -> int | None:
        return self._model.batches if self._model else None

    async def start(self) -> None:
        self._model = await asyncio.to_thread(RewardModel, self._args, "cuda" if self._args.gpus else "cpu")

    async def score(self, rollout: Rollout) -> RewardResult:
        assert self._model is not None
        return await self._model.score(rollout.request.prompt, [completion.text for completion in rollout.completions])
