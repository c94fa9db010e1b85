"""From a stretch of rows to a finding."""

from groupwise.config.schema import FindingCode
from groupwise.services.doctor.evidence import Span
from groupwise.services.doctor.history import Finding, History, Severity


def last_good_checkpoint(history: History, good_step: int) -> tuple[int | None, str]:
    """The last checkpoint that is no later than a step, and a sentence about it."""
    if good_step < 1:
        return None, ""
    if history.trainer != "groupwise":
        return None, f" Go back to a checkpoint from step {good_step} or earlier."
    if checkpoint := max((step for step in history.checkpoints if step <= good_step), default=None):
        return checkpoint, f" The last good checkpoint is step {checkpoint}: use --from-step {checkpoint}."
    return None, f" The weights were last good at step {good_step}, and no checkpoint is that early: use --fresh."


def finding_over(
    history: History,
    rows: Span,
    code: FindingCode,
    severity: Severity,
    evidence: str,
    advice: str,
    *,
    subject: str | None = None,
    harm: bool = False,
) -> Finding:
    """A finding for some rows, lowered to `info` if it has ended. With `harm`, it names a checkpoint to go back to."""
    step = history.metrics.step(rows.first)
    # A step's metrics come from the version before it, or an older one still.
    good_step = step - 2 - history.max_staleness if harm and rows.ongoing else 0
    checkpoint, sentence = last_good_checkpoint(history, good_step)
    return Finding(
        code=code,
        severity=severity if rows.ongoing else "info",
        subject=subject,
        step=step,
        until=None if rows.ongoing else history.metrics.step(rows.last),
        evidence=evidence,
        advice=advice + sentence,
        last_good_checkpoint=checkpoint,
    )
