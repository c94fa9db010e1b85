"""Tries a teacher's hints and a curriculum's rule on the data. Each check returns notices, or raises `InputError`."""

from groupwise.config.section import suggest
from groupwise.data.curriculum import NO_MEASURE, Curriculum, Record
from groupwise.data.task import OverlongPromptError, Task
from groupwise.errors import InputError, RunError

_TRIED_HINTS = 256


def check_teacher(task: Task) -> list[str]:
    config, notices = task.config, []
    if config.teacher.hint_column:
        notices += _check_hints(task, config.teacher.hint_column)
    if config.sampling.group_size == 1 and not config.objective.algorithm.learns_from_ties and config.rewards:
        notices.append("In groups of one, rewards are only measured: the model learns from the teacher alone.")
    if task.evaluation and not config.rewards:
        notices.append("Without a reward, evaluations only measure lengths. One with the weight 0 would score them.")
    return notices


def _check_hints(task: Task, column: str) -> list[str]:
    if column not in (columns := sorted({name for part in task.train for name in part.examples.column_names})):
        raise InputError(f"teacher.hint_column: the data has no column '{column}'; {suggest(column, columns)}")
    draws, overlong = range(0, task.order.epoch_size, -(-task.order.epoch_size // _TRIED_HINTS)), []
    for draw in draws:
        try:
            task.request(draw)
        except OverlongPromptError as error:
            overlong.append(error)
    if len(overlong) == len(draws):
        raise InputError(f"teacher.hint_column: every prompt that was tried is too long; {overlong[0]}")
    return [f"{len(overlong)} of {len(draws)} prompts tried would be set aside: {error}." for error in overlong[:1]]


def check_curriculum(task: Task) -> list[str]:
    config = task.config
    if not config.has_curriculum:
        return []
    notices = [NO_MEASURE + ("" if task.evaluation else " There is none yet: set data.eval.")]
    epochs = config.train.epochs or (config.train.steps or 0) * config.train.prompts_per_step / task.order.epoch_size
    if epochs <= 1 and (config.curriculum.skip_equal or config.curriculum.retire_above is not None):
        notices.append("This run ends within its first epoch, before retire_above and skip_equal can skip a prompt.")
    try:
        for record in (Record(), Record(1, 0.5, 0, 1)):
            Curriculum(task, notices.append).chance((0, 0), record, record.visits)
    except RunError as error:
        raise InputError(str(error)) from None
    return notices
