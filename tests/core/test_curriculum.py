"""The curriculum and the queue together, with rewards that are a function of the row."""

import json
from collections import Counter

import pytest

from groupwise import Config, InputError
from groupwise.data.curriculum import Curriculum
from groupwise.records import Scores
from groupwise.services.orchestrator.replay_queue import Limits, ReplayQueue
from groupwise.services.planning import preflight


def by_thirds(row):
    """Solved, hopeless, and worth sampling."""
    return [(1.0, 1.0), (0.0, 0.0), (0.0, 1.0)][row % 3]


def scored(rewards):
    return Scores({}, rewards, rewards, rewards, (1, 1), (False, False), 2)


class Run:
    def __init__(self, task, steps, saved=None):
        self.notices, limits = [], Limits(4, 0, steps)
        self.queue = ReplayQueue.restore(limits, saved[0]) if saved else ReplayQueue(limits)
        self.curriculum = Curriculum(task, self.notices.append, saved and saved[1])

    def steps(self, count, rewards=by_thirds):
        """Each step's requests."""
        trained = []
        while len(trained) < count:
            self.queue.publish(self.queue.step)
            tickets = self.queue.admit(self.curriculum)
            requests = [self.curriculum.request(each.draw) for each in tickets]
            for ticket in tickets:
                self.queue.finish(ticket, ticket.version, informative=True)
            if not (batch := self.queue.take()):
                break
            scores = (scored(rewards(each.prompt.row)) for each in requests)
            self.curriculum.observe(batch.step, zip((each.group_id for each in requests), scores, strict=True))
            trained.append([(each.prompt.source, each.prompt.row, each.seeds) for each in requests])
        return trained

    def save(self):
        """As the loop does: the next step's prompts are already in flight."""
        self.queue.publish(self.queue.step)
        self.queue.admit(self.curriculum)
        return json.loads(json.dumps([self.queue.snapshot(), self.curriculum.state()]))


@pytest.fixture
def task(tmp_path, models):
    def prepared(weights=(None,), shuffle=True, **curriculum):
        sources = []
        for name, weight in zip("ab", weights, strict=False):
            rows = (json.dumps({"prompt": f"Row {row}", "level": row // 4}) for row in range(12))
            (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
            sources.append({"path": str(tmp_path / f"{name}.jsonl"), "weight": weight})
        data = {"train": sources, "shuffle": shuffle}
        return preflight.prepare(Config(model={"name": models()}, data=data, rewards=["format"], curriculum=curriculum))

    return prepared


def rows(steps):
    return [row for step in steps for _, row, _ in step]


def test_solved_prompts_are_sampled_once_and_every_skip_is_in_the_ledger(task):
    run = Run(task(retire_above=0.9), 11)
    assert Counter(rows(run.steps(11))) == {row: 5 if row % 3 else 1 for row in range(12)}
    ledger = run.queue.ledger()
    assert (ledger["trained"], ledger["drawn"]) == (44, 44 + ledger["skipped"])
    assert run.curriculum.metrics(0)["curriculum/retired"] == 4


def test_equal_prompts_return_as_often_as_a_plain_count_expects(task):
    run = Run(task(skip_equal=True, return_chance=0.5), 400)
    counts = Counter(rows(run.steps(400)))
    epochs = run.queue.ledger()["drawn"] // 12
    assert all(counts[row] in (epochs, epochs + 1) for row in range(2, 12, 3))
    # After n equal groups the wait is n / 0.5 epochs on average, so n visits take n (n - 1) of them.
    assert sum(counts[row] for row in range(12) if row % 3 != 2) / 8 == pytest.approx(epochs**0.5 + 0.5, rel=0.15)


def test_prompt_whose_rewards_differ_again_is_sampled_in_every_epoch(task):
    run = Run(task(skip_equal=True), 200)
    run.steps(6)
    run.steps(100, lambda row: (0.0, 1.0))
    skipped = run.queue.ledger()["skipped"]
    run.steps(9, lambda row: (0.0, 1.0))
    assert run.queue.ledger()["skipped"] == skipped > 0


def test_run_finishes_when_everything_is_retired_and_says_so(task):
    run = Run(task(retire_above=0.0), 100)
    assert (sorted(rows(run.steps(100))), run.queue.done) == (list(range(12)), True)
    assert "no prompt left" in run.notices[0]


def test_retirement_is_for_good_even_if_a_copy_of_the_prompt_does_worse(task):
    curriculum = Curriculum(task(shuffle=False, retire_above=0.9), print)
    curriculum.observe(1, [(0, scored((1.0, 1.0))), (12, scored((0.0, 0.0)))])
    assert (curriculum.wants(24, 1), curriculum.wants(25, 1)) == (False, True)


def test_run_that_ran_out_of_prompts_goes_on_under_a_mended_rule(task):
    first = Run(task(function=lambda visits: not visits), 9)
    assert len(first.steps(9)) == 3
    assert len(Run(task(function=lambda: True), 9, first.save()).steps(9)) == 6


def test_users_rule_sees_the_row_and_its_results_and_a_tiny_chance_does_not_hang(task):
    def rule(columns, step, visits, mean_reward):
        return 1e-12 * (columns["level"] <= step and (not visits or mean_reward < 1))

    steps = Run(task(function=rule), 12).steps(12)
    assert all(row // 4 <= number for number, step in enumerate(steps) for _, row, _ in step)
    assert len(steps) == 12
    assert [sum(row in rows([step]) for step in steps) for row in (0, 3, 6, 9)] == [1] * 4


@pytest.mark.parametrize(
    ("rule", "message"),
    [(lambda mean_reward: mean_reward < 1, "TypeError"), (lambda: "yes", "returned 'yes'"), (lambda: 2, "returned 2")],
)
def test_faulty_rule_is_refused_before_the_run(task, rule, message):
    with pytest.raises(InputError, match=f"(?s)curriculum.function.*{message}"):
        task(function=rule)


def test_without_shuffling_sources_follow_one_another_or_by_weight_take_turns(task):
    def order(weights):
        return [f"{name}{row}" for step in Run(task(weights, False), 7).steps(7) for name, row, _ in step]

    assert order((None, None)) == [f"{name}{row}" for name in "aba" for row in range(12)][:28]
    weighted = order((3, 1))
    assert [each for each in weighted if "a" in each] == [f"a{count % 12}" for count in range(21)]
    assert all(sum("b" in each for each in weighted[start : start + 4]) == 1 for start in range(0, 28, 4))


def test_weights_follow_their_schedule_and_no_row_repeats_before_its_source_is_through(task):
    steps = Run(task(({2: 1, 6: 0}, {2: 0, 6: 1})), 9).steps(9)
    assert [sum(name == "b" for name, *_ in step) for step in steps] == [0, 0, 0, 1, 2, 3, 4, 4, 4]
    for source in "ab":
        assert sorted([row for step in steps for name, row, _ in step if name == source][:12]) == list(range(12))


@pytest.mark.parametrize("weights", [(None,), ({0: 3, 10: 1}, 1)])
@pytest.mark.parametrize("retire_above", [0.9, 0.0])
def test_resume_at_any_step_draws_what_the_unbroken_run_does(task, weights, retire_above):
    prepared = task(weights, retire_above=retire_above, skip_equal=True)
    unbroken = Run(prepared, 12)
    expected = unbroken.steps(12)
    for step in range(len(expected)):
        first = Run(prepared, 12)
        before = first.steps(step)
        resumed = Run(prepared, 12, first.save())
        assert before + resumed.steps(12) == expected
        assert resumed.queue.ledger() == unbroken.queue.ledger()


def test_batch_that_is_given_back_is_forgotten(task):
    run = Run(task(({0: 3, 10: 1}, 1), retire_above=0.0), 12)
    run.steps(1)
    run.curriculum.undo()
    assert run.curriculum.metrics(0)["curriculum/retired"] == 0
    assert [run.curriculum.request(draw).group_id for draw in range(4)] == [0, 1, 2, 3]
