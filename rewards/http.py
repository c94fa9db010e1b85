"""The `http` reward: a remote grader."""

from groupwise.rewards.inputs import RewardResult, Sample
from groupwise.rewards.remote import RemoteArgs, RemoteError, RemoteService


class HttpGrader(RemoteService):
    """Posts a group to a remote grader, which returns its rewards."""

    def __init__(self, args: RemoteArgs, patience: float = 0.0) -> None:
        super().__init__(args, "http", patience)

    async def score(self, sample: Sample, timeout: float) -> RewardResult:
        prompt, count = sample.prompt, len(sample.completions)
        body = {
            "prompt": prompt.content,
            "completions": sample.texts,
            "answer": prompt.answer,
            "columns": prompt.columns,
        }
        self.has_worked |= sample.state.global_step > 0
        try:
            answer = await self.post(str(self._args.url), body, timeout)
        except RemoteError as error:
            return RewardResult.failed(count, str(error))
        if not isinstance(answer, dict) or "rewards" not in answer:
            return RewardResult.failed(count, f'the grader answered {answer!r:.200}, not {{"rewards": [...]}}')
        return RewardResult.of(answer["rewards"], count)
