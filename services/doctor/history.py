"""What the doctor is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from groupwise.config.schema import FindingCode
from groupwise.rundir.series import Series

Severity = Literal["info", "warning", "error"]
Trainer = Literal["groupwise", "trl_grpo", "trl_ppo", "verl", "openrlhf"]


@dataclass(frozen=True)
class History:
    """A run's metrics under groupwise's names, whichever trainer logged them, and the settings that rules need."""

    metrics: Series
    evals: Series = field(default_factory=Series)
    trainer: Trainer = "groupwise"
    checkpoints: tuple[int, ...] = ()
    float32: bool = False
    reshaped_sampling: bool = False  # top-p and the like, which set the sampler's log-probs apart from the learner's
    max_staleness: int = 0
    colocated: bool = False
    ignored: tuple[str, ...] = ()
    reward_weights: Mapping[str, float] = field(default_factory=dict)  # by label, if the config is known
    damage: str | None = None  # to a run's files, in words
    main_reward: str | None = None
    eval_completions: int = 1  # for each prompt
    samples: Callable[[int], list[dict[str, Any]]] = lambda _: []  # a few of a step's completions

    @property
    def has_curriculum(self) -> bool:
        """Whether some steps have harder prompts by design, so that their rewards cannot be compared."""
        return "curriculum/skipped" in self.metrics


class Finding(BaseModel):
    """One problem or note about a run, with its evidence and advice."""

    model_config = ConfigDict(frozen=True)

    code: FindingCode
    severity: Severity
    subject: str | None = None
    step: int
    until: int | None = None  # the last step at which it held, if it is over
    evidence: str
    advice: str
    last_good_checkpoint: int | None = None
    example: str | None = None  # from a completion that shows it

    def __str__(self) -> str:
        subject = f" ({self.subject})" if self.subject else ""
        steps = f"from step {self.step}" if self.until is None else f"steps {self.step} to {self.until}, now over"
        example = f"\n  For example: {self.example!r}" if self.example else ""
        return f"{self.severity}: {self.code}{subject}, {steps}\n  {self.evidence}{example}\n  {self.advice}"


class Verdict(BaseModel):
    """A run's overall health, and one sentence that explains it."""

    health: Literal["unknown", "healthy", "warning", "error"]
    summary: str


class Diagnosis(BaseModel):
    """The doctor's result: a verdict and the findings."""

    verdict: Verdict
    findings: list[Finding]  # the gravest first

    def __str__(self) -> str:
        return "\n\n".join([f"{self.verdict.health}: {self.verdict.summary}", *map(str, self.findings)])
