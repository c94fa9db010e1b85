"""The doctor during a run."""

from groupwise.config.schema import DoctorConfig
from groupwise.services.doctor.diagnosis import diagnose
from groupwise.services.doctor.history import Finding
from groupwise.services.doctor.sources import RunHistory
from groupwise.services.reporting.run_logger import RunLogger

_QUIET_STEPS = 25  # a finding that comes back sooner is not announced again
_GRACE_STEPS = 10  # for a changed config to cure an error that the run was resumed with
_SPOILING = ("kl_spike", "entropy_collapse", "eval_falling", "reward_hacking")  # warnings that are about the weights


class HealthMonitor:
    def __init__(self, settings: DoctorConfig, run_logger: RunLogger, step: int) -> None:
        self._stop_on_error, self._run_logger = settings.stop_on_error, run_logger
        self.checks_sampler = "sampler_mismatch" not in settings.ignore  # before the first update
        self._settings = run_logger.directory.settings()
        self._history = RunHistory(run_logger.directory)
        self._last_seen: dict[tuple[str, str | None, str], int] = {}
        self._findings = diagnose(self._history.current(self._settings)).findings
        self._excused = {finding.code for finding in self._findings if finding.severity == "error"}
        self._first_step = step

    def examine(self, step: int) -> None:
        """Call after each step and evaluation."""
        run_logger = self._run_logger
        diagnosis = diagnose(self._history.current(self._settings))
        self._findings = diagnosis.findings
        run_logger.display.health(diagnosis)
        for finding in self._findings:
            if finding.severity == "info":
                continue
            key = (finding.code, finding.subject, finding.severity)
            if step - self._last_seen.get(key, -_QUIET_STEPS) >= _QUIET_STEPS:
                run_logger.event("finding", str(finding), finding=finding.model_dump())
            self._last_seen[key] = step

    @property
    def gone_bad(self) -> bool:
        """Whether a checkpoint taken now should not count as healthy."""
        return any(
            finding.severity == "error" or (finding.severity == "warning" and finding.code in _SPOILING)
            for finding in self._findings
        )

    @property
    def good_checkpoints(self) -> set[int | None]:
        return {finding.last_good_checkpoint for finding in self._findings}

    def reason_to_stop(self, step: int) -> Finding | None:
        excused = self._excused if step < self._first_step + _GRACE_STEPS else ()
        errors = (finding for finding in self._findings if finding.severity == "error" and finding.code not in excused)
        return next(errors, None) if self._stop_on_error else None
