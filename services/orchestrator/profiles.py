"""Has the learners profile the steps in `logging.profile_steps`, and says where the traces are."""

import shutil
from collections.abc import Collection
from pathlib import Path

from groupwise.rundir.ownership import InTheWayError
from groupwise.rundir.writer import RunWriter
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.workers.learner_group import LearnerGroup


class StepProfiles:
    """Profiles the chosen steps. It outlives the learners, so that a profile which crashed them is not tried again."""

    def __init__(self, steps: Collection[int], directory: RunWriter, run_logger: RunLogger) -> None:
        self._steps, self._run_logger, self._directory = set(steps), run_logger, directory
        self._recording: tuple[int, Path] | None = None  # the step, and the draft that its traces go to

    def note_start(self, last_step: int) -> None:
        """New learners go on from that step."""
        if self._recording:
            (step, draft), self._recording = self._recording, None
            shutil.rmtree(draft, ignore_errors=True)
            self._give_up(step, ["The learners were lost while it was profiled."])
        for step in sorted(self._steps):
            if step <= last_step and not self._directory.profile_dir(step).exists():
                self._run_logger.notice(f"logging.profile_steps: the run is past step {step}, which has no profile.")

    async def begin(self, learners: LearnerGroup, step: int) -> None:
        if step not in self._steps:
            return
        try:
            self._directory.profiles_dir.mkdir(exist_ok=True)
            self._recording = step, self._directory.new_draft(self._directory.profile_dir(step))
        except OSError as error:
            self._give_up(step, [str(error)])
        else:
            await learners.begin_profile()

    async def finish(self, learners: LearnerGroup) -> None:
        """Writes the profile that is being recorded, if any. A step that is repeated replaces its profile."""
        if self._recording is None:
            return
        step, draft = self._recording
        self._run_logger.activity(f"writing the profile of step {step}")
        async with learners.lock:
            problems = await learners.save_profile(draft)
        self._recording, target = None, self._directory.profile_dir(step)
        try:
            if has_traces := any(draft.iterdir()):
                self._directory.commit(draft, target)
        except (OSError, InTheWayError) as error:
            has_traces, problems = False, [*problems, str(error)]
        shutil.rmtree(draft, ignore_errors=True)
        if has_traces:
            message = "\n".join([f"The profile of step {step} is in {target}; Perfetto opens its files.", *problems])
            path = target.relative_to(self._directory.path).as_posix()
            self._run_logger.event("profile", message, profiled_step=step, path=path, problems=problems)
        else:
            self._give_up(step, problems)

    def _give_up(self, step: int, problems: list[str]) -> None:
        self._steps.discard(step)
        message = "\n".join([f"Step {step} could not be profiled, and training goes on.", *problems])
        self._run_logger.event("profile", message, profiled_step=step, path=None, problems=problems)
