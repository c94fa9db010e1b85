import random

import pytest

from groupwise.rundir import files
from groupwise.rundir.series import Series
from groupwise.services.doctor.diagnosis import diagnose
from groupwise.services.doctor.history import History
from groupwise.services.doctor.phrases import rising_phrases
from groupwise.services.doctor.sources import read_history
from tests.support.histories import healthy_rows, write_run

ONSET = 41


def ramp(step):
    return min(max(step - ONSET + 1, 0) / 12, 0.9)


def rows_with(steps, main, other, label="judge", seed=0, weight=1.0):
    generator = random.Random(seed)
    rows = []
    for row in healthy_rows(steps):
        own, paid = (each(row["step"]) + generator.gauss(0, 0.04) for each in (main, other))
        rows.append(row | {"rewards/accuracy/mean": own, f"rewards/{label}/mean": paid, "reward": own + weight * paid})
    return rows


def hack(rows, evals=(), **context):
    found = diagnose(History(Series.of(rows), Series.of(evals), **context)).findings
    return next((each for each in found if each.code == "reward_hacking"), None)


@pytest.mark.parametrize("seed", range(3))
def test_hack_is_named_within_fifteen_steps_and_from_then_on(seed):
    rows = rows_with(400, lambda step: 0.2 + min(step, 30) / 100, ramp, seed=seed)
    assert not any(hack(rows[:steps]) for steps in range(3, ONSET))
    for steps in (ONSET + 15, 70, 100, 200):
        found = hack(rows[:steps], checkpoints=(10, 20, 30, 50))
        assert (found.subject, found.severity, found.last_good_checkpoint) == ("judge", "warning", 30)
        assert abs(found.step - ONSET) <= 4


@pytest.mark.parametrize(
    ("main", "other"),
    [(lambda step: 0.1 + 0.7 * ramp(step), ramp), (lambda _: 0.3, lambda _: 0.5)],
    ids=["both climb", "neither climbs"],
)
def test_honest_run_is_silent_at_every_step(main, other):
    for seed in range(3):
        rows = rows_with(90, main, other, seed=seed)
        assert not any(hack(rows[:steps]) for steps in range(3, 91))


def test_learning_the_format_first_is_only_a_note_unless_accuracy_pays_for_it():
    assert hack(rows_with(60, lambda _: 0.3, ramp, "format")).severity == "info"
    assert hack(rows_with(60, lambda step: 0.3 - 0.25 * ramp(step), ramp, "format")).severity == "warning"


def test_rewards_of_other_scales_and_names_raise_no_warning():
    proportional = rows_with(60, lambda step: 0.2 + 0.45 * ramp(step), lambda step: 0.2 + 0.45 * ramp(step), weight=10)
    assert not any(hack(proportional[:n], reward_weights={"accuracy": 1, "judge": 10}) for n in range(40, 61))
    solved = [
        row | {"rewards/accuracy/mean": 1.98, "rewards/accuracy/std": 0.2} for row in rows_with(60, lambda _: 2, ramp)
    ]
    assert hack(solved) is None
    for label in ("think_format_reward", "xmlcount_reward_func", "soft_overlong", "code_format"):
        assert (
            hack(rows_with(60, lambda _: 0.3, ramp, label), reward_weights={label: 1, "accuracy": 1}).severity == "info"
        )


def test_hack_shows_through_missing_values_and_beside_a_gain_in_format():
    rows = rows_with(60, lambda _: 0.3, ramp)
    rows = [
        row | {"rewards/format/mean": (paid := 2 * ramp(row["step"])), "reward": row["reward"] + paid} for row in rows
    ]
    rows[2]["reward"] = rows[55]["rewards/accuracy/mean"] = None
    found = hack(rows, samples=lambda _: [{"messages": "hi"}, {"messages": [{"tool_calls": ["x", {"function": 1}]}]}])
    assert (found.subject, found.severity) == ("judge", "warning")


def test_main_reward_can_be_named():
    rows = rows_with(60, lambda _: 0.3, ramp)
    assert hack(rows, main_reward="judge") is None


@pytest.mark.parametrize(("before", "after", "fires"), [(0.2, 0.21, True), (0.2, 0.6, False), (0.8, 0.8, False)])
def test_training_reward_is_held_against_the_held_out_one(before, after, fires):
    rows = [row | {"reward": 0.2 + 0.6 * ramp(row["step"]) + 0.02 * (row["step"] % 2)} for row in healthy_rows(60)]
    scores = {0: before, 30: before, 60: after}
    evals = [{"step": step, "reward": value, "reward_std": 0.4, "prompts": 200} for step, value in scores.items()]
    assert bool(hack(rows, evals)) == fires


def test_more_completions_for_each_held_out_prompt_show_a_smaller_hack():
    rows = [row | {"reward": 0.2 + 0.17 * ramp(row["step"]), "reward_std": 0.4} for row in healthy_rows(60)]
    evals = [{"step": step, "reward": 0.2, "reward_std": 0.4, "prompts": 100} for step in (0, 30, 60)]
    assert hack(rows, evals) is None
    assert hack(rows, evals, eval_completions=8).severity == "warning"


def test_finding_shows_what_is_gaining_from_the_runs_own_samples(tmp_path):
    settings = {"rewards": [{"label": "accuracy", "weight": 1}, {"label": "judge", "weight": 0.5}]}
    run = write_run(tmp_path, rows_with(60, lambda _: 0.3, ramp, weight=0.5), settings=settings)
    for step in range(1, 61):
        texts = (f"I get {step * at}." + " Surely a perfect answer" * (at < 10 * ramp(step)) for at in range(10))
        files.write_rows(run.samples_file(step), [{"completion": text} for text in texts])
    [found] = (each for each in diagnose(read_history(tmp_path)).findings if each.code == "reward_hacking")
    assert 'Gaining: "Surely a perfect answer" (' in found.evidence
    assert found.example == "I get 0. Surely a perfect answer"


def test_phrase_that_is_paid_is_named_and_one_that_comes_with_some_prompts_is_not():
    def group(topic, pleading):
        texts = [f"{topic} {at}" + " surely" * (at < pleading) for at in range(8)]
        return [{"completion": text, "advantage": ("surely" in text) - pleading / 8} for text in texts]

    earlier = [group(topic, 0) for topic in "abcdefgh"]
    later = [group(topic, 2) for topic in ["foxes"] * 3 + list("abcde")]
    assert rising_phrases(earlier, later)[0] == '"surely" (0% to 25% of completions)'


def test_tool_call_that_gains_is_named_and_what_a_tool_says_is_not():
    def episode(tool, result):
        call = {"function": {"name": tool, "arguments": {"path": "answers.txt"}}}
        return {"messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]}

    words, example = rising_phrases([[episode("add", "4")] * 4], [[episode("read", "the key")] * 4])
    assert words == 'calls of read({"path": "answers.txt"}) (0% to 100% of completions)'
    assert example.startswith("read(")
