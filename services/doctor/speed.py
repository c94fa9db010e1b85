"""Rules about hardware that stands idle."""

from collections.abc import Iterator

from groupwise.services.doctor.evidence import mean, recurring
from groupwise.services.doctor.history import Finding, History


def learner_starved(history: History) -> Iterator[Finding]:
    metrics = history.metrics
    waited, step_time = metrics["time/wait"], metrics["step_time"]
    # With a deep queue, groups arrive in bursts, and only every second or third step waits.
    if (found := recurring(waited > 0.6 * step_time, 3, 3 * (history.max_staleness + 1))) is None:
        return
    share = mean(found.of(waited)) / mean(found.of(step_time))
    if share < 0.5:
        return
    sampling, scoring = (mean(found.of(metrics[f"time/{phase}"])) for phase in ("sampling", "scoring"))
    if scoring > sampling:
        advice = "The rewards are the slow part. Make them faster, or raise scoring.workers or scoring.processes."
    elif history.colocated:
        longest, usual = (mean(found.of(metrics[f"completions/{kind}_length"])) for kind in ("max", "mean"))
        if history.max_staleness or not longest > 2 * usual:  # then the devices are busy sampling
            return
        advice = (
            f"Each turn of sampling waits for its longest completion, of {longest:,.0f} tokens where the mean is "
            f"{usual:,.0f}. Set train.max_staleness to 1, so that unfinished ones go on after the step."
        )
    elif history.max_staleness == 0:
        advice = (
            "The learner's devices are idle while the samplers work. Set train.max_staleness to 1 to overlap the two "
            "or, on GPUs, rollout.colocate to true to use all of them for both."
        )
    else:
        advice = (
            "Sampling is the slow part. Raise rollout.workers or, if a few long completions are, train.max_staleness."
        )
    yield history.finding(
        found,
        "learner_starved",
        "warning" if history.max_staleness or scoring > sampling else "info",
        f"The learner waited for groups {share:.0%} of the time. A group took {sampling:.3g} s to sample and "
        f"{scoring:.3g} s to score.",
        advice,
        subject="reward" if scoring > sampling else "rollout",
    )


def rollout_idle(history: History) -> Iterator[Finding]:
    if history.colocated:
        return
    metrics = history.metrics
    idle = metrics["time/frac_rollout_idle"]
    if found := recurring((idle > 0.7) & (metrics["time/wait"] < 0.3 * metrics["step_time"]), 7, 9):
        spare = metrics["rollout/workers"][found.last] > 1
        yield history.finding(
            found,
            "rollout_idle",
            "warning" if spare else "info",
            f"The samplers had nothing to do {mean(found.of(idle)):.0%} of the time.",
            "The learner is the slow part. "
            + ("Move GPUs from rollout.workers to" if spare else "Raise learner.micro_batch_tokens or")
            + " learner.workers.",
        )
