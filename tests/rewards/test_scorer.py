"""Users' functions and remote graders, in the real pool of processes."""

import asyncio
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from groupwise import InputError
from groupwise.records import Request, Rollout
from groupwise.rewards.inputs import RewardResult, TrainerState
from groupwise.rewards.scorer import Scorer, combine
from tests.support.tiny import make_completion, make_config, make_prompt, make_tokenizer

USER_FILE = """
import asyncio, os, re, time
from helper import SCALE

def obey(completions, **kwargs):
    return [eval(text) for text in completions]

def spin():
    re.match("(a+)+$", "a" * 80 + "!")  # never lets Python handle a signal

def share(completions, **kwargs):
    return [value / len(completions) for value in obey(completions)]

def one_value(**kwargs):
    return [1.0]

def factory(offset):
    async def scored(completions, level, trainer_state, log_metric, log_extra):
        log_metric("step", trainer_state.global_step)
        log_extra("role", [each[0]["role"] for each in completions])
        return [offset + SCALE * value for value in level]
    return scored

arrived = []

async def gathering(completions):
    arrived.append(1)
    for text in completions:
        exec(text)
    while len(arrived) < int(os.environ["CROWD"]) or "sleep = 1" in completions:
        await asyncio.sleep(0.01)
    return [len(text) for text in completions]

async def blocking_or_polling(completions):
    for _ in range(50):
        await asyncio.sleep(0.02) if completions == ["poll"] else time.sleep(0.03)
    return [1]

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    right = solution_str == ground_truth
    return {"score": right + bonus + extra_info["index"], "acc": right, "pred": f"{data_source} {solution_str}"}

def compute_scores(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(a == b) for a, b in zip(solution_strs, ground_truths)]
"""


def rollout(texts, **prompt):
    return Rollout(
        Request(make_prompt(**prompt), (), 1.0), tuple(make_completion([5, 5, 5, 5, 2], text) for text in texts), 0
    )


@pytest.fixture
def score(tmp_path):
    (tmp_path / "rewards.py").write_text(USER_FILE)
    (tmp_path / "helper.py").write_text("SCALE = 10")

    def scoring(rewards, *rollouts, processes=1, timeout=1, **sections):
        entries = [each | {"name": each["name"].replace("mine", str(tmp_path / "rewards.py"))} for each in rewards]
        config = make_config(
            rewards=entries,
            scoring={"processes": processes, "timeout": timeout},
            objective={"advantage_scale": "none"},
            **sections,
        )

        async def run():
            scorer = Scorer(config)
            try:
                await scorer.start()
                return await asyncio.gather(*(scorer.score(each, TrainerState(7), {}) for each in rollouts))
            finally:
                await scorer.close()

        before = set(psutil.Process().children())
        groups = asyncio.run(run())
        assert set(psutil.Process().children()) <= before
        return groups

    return scoring


def test_bad_value_or_error_costs_only_its_own_completion(score):
    faults = ["float('nan')", "float('inf')", "1 / 0", "'1'", "exit()", "os._exit(3)"]
    groups = score(
        [{"name": "mine:obey"}], rollout(["-1", "-0.5", "None"]), *(rollout(["-1", "-0.5", fault]) for fault in faults)
    )
    assert [(group.scores.totals, group.scores.advantages) for group in groups] == [
        ((-1, -0.5, None), (-0.25, 0.25, 0))
    ] * 7
    assert [sum(each.completions for each in group.scores.failures) for group in groups] == [0, 1, 1, 1, 1, 1, 1]
    assert 'rewards.py", line 6' in groups[3].scores.failures[0].message
    assert "groupwise" not in groups[3].scores.failures[0].message
    assert "exit code 3" in groups[6].scores.failures[0].message


def test_none_drops_a_term_while_an_error_drops_the_completion_unless_on_error_scores_it(score):
    rewards = [{"name": "mine:obey"}, {"name": "regex", "weight": 2, "args": {"pattern": "."}}]
    assert score(rewards, rollout(["1", "None", "1 / 0"]))[0].scores.totals == (3, 2, None)
    [group] = score([rewards[0] | {"on_error": -5}, rewards[1]], rollout(["1", "None", "1 / 0"]))
    assert (group.scores.totals, group.scores.failures[0].completions) == ((3, 2, -3), 1)


def test_completion_that_hangs_the_checker_gets_the_worst_score_of_each_reward_that_uses_it():
    config = make_config("m", rewards=["accuracy", "length", {"name": "cosine", "args": {"wrong": [-1, -3]}}])
    group = combine(
        config.rewards, config.objective, rollout(["9^9^9^9", "1"]), [RewardResult([None, 1.0], {0: "timed out"})] * 3
    )
    assert group.scores.totals == (-3.5, 3)


@pytest.mark.parametrize(("others", "crashed"), [([-2.0, -1.0], -2), ([3.0, 1.0], 0)])
def test_episode_that_crashes_never_scores_above_one_that_does_not(others, crashed):
    config = make_config("m", rewards=[], episode={"function": "game:play"})
    group = combine(
        config.rewards, config.objective, rollout(["a", "b", "c"]), [RewardResult([None, *others], {0: "raised"})]
    )
    assert group.scores.totals == (crashed, *others)


def test_sound_completions_are_still_scored_together_and_a_wrong_length_scores_none(score):
    [group] = score([{"name": "mine:share"}, {"name": "mine:one_value"}], rollout(["4", "1 / 0", "8"]))
    assert group.scores.rewards == {"share": (2, None, 4), "one_value": (None, None, None)}
    assert "returned 1 values for 3 completions" in group.scores.failures[1].message


@pytest.mark.slow
def test_endless_jobs_are_killed_and_the_next_is_scored(score):
    jobs = [rollout([text]) for text in ("spin()", "time.sleep(999)", "spin()", "1")]
    groups = score([{"name": "mine:obey"}], *jobs, processes=2)
    assert [group.scores.totals for group in groups] == [(None,), (None,), (None,), (1,)]
    assert all("timeout of 1 s" in group.scores.failures[0].message for group in groups[:3])


@pytest.mark.slow
def test_what_a_reward_started_is_killed_with_it(score, tmp_path):
    start = f"open({str(tmp_path / 'pid')!r}, 'w').write(str(os.spawnlp(os.P_NOWAIT, 'sleep', 'sleep', '60')))"
    score([{"name": "mine:obey"}], rollout([f"{start} and time.sleep(60)"]))
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_group_that_is_too_slow_as_a_whole_is_not_scored_piecemeal(score):
    [group] = score([{"name": "mine:share"}], rollout(["time.sleep(0.6) or 1"] * 2))
    assert (group.scores.totals, group.scores.failures[0].completions) == ((None, None), 2)


@pytest.mark.slow
def test_time_in_the_queue_does_not_count_against_the_timeout(score):
    groups = score([{"name": "mine:obey"}], *[rollout(["time.sleep(0.1) or 1"])] * 20)
    assert [group.scores.totals for group in groups] == [(1,)] * 20


def test_async_function_from_a_factory_gets_columns_messages_and_state(score):
    chat = rollout(["a", "b"], content=[{"role": "user", "content": "q"}], columns={"level": 3, "unused": 0})
    [group] = score([{"name": "mine:factory", "args": {"offset": 1}, "label": "made"}], chat)
    assert (group.scores.rewards, group.scores.logged, group.extras) == (
        {"made": (31, 31)},
        (("step", 7),),
        {"role": ["assistant"] * 2},
    )


def test_hundreds_of_async_calls_wait_at_once(score, monkeypatch):
    monkeypatch.setenv("CROWD", "300")
    groups = score([{"name": "mine:gathering"}], *[rollout(["1", "22"])] * 300, timeout=20)
    assert [group.scores.totals for group in groups] == [(1, 2)] * 300


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["spin()", "os._exit(3)", "exit()", "sleep = 1"])
def test_async_call_that_hangs_or_ends_its_loop_costs_only_its_own_completion(score, monkeypatch, fault):
    monkeypatch.setenv("CROWD", "0")
    groups = score([{"name": "mine:gathering"}], rollout(["1", "22"]), rollout(["1", fault]), timeout=0.5)
    assert [group.scores.totals for group in groups] == [(1, 2), (1, None)]


@pytest.mark.slow
def test_async_call_is_not_blamed_for_the_time_in_which_another_blocked_their_loop(score):
    groups = score([{"name": "mine:blocking_or_polling"}], rollout(["poll"]), rollout(["block"]), timeout=2)
    assert [group.scores.totals for group in groups] == [(1,), (1,)]


def test_verls_functions_run_unchanged(score):
    columns = {"data_source": "sums", "reward_model": {"ground_truth": "41"}, "extra_info": {"index": 10}}
    rewards = [{"name": "mine:compute_score", "args": {"bonus": 100}}, {"name": "mine:compute_scores"}]
    [group] = score(rewards, rollout(["41", "40"], columns=columns))
    assert group.scores.rewards == {"compute_score": (111, 110), "compute_scores": (1, 0)}
    assert group.scores.logged == (("rewards/compute_score/acc", 1), ("rewards/compute_score/acc", 0))
    assert group.extras == {"acc": [True, False], "pred": ["sums 41", "sums 40"]}


def test_file_that_cannot_be_imported_is_bad_input(score, tmp_path):
    (tmp_path / "helper.py").write_text("def broken(:")
    with pytest.raises(InputError, match=r'(?s)helper\.py", line 1.*SyntaxError'):
        score([{"name": "mine:obey"}])


@pytest.mark.slow
def test_accuracy_works_from_a_thread_and_a_tower_of_powers_loses(score):
    groups = []
    job = rollout([r"\boxed{\frac{1}{3}}", r"\boxed{9^{9^{9^{9}}}}"], answer="1/3")
    thread = threading.Thread(target=lambda: groups.extend(score([{"name": "accuracy"}], job, timeout=2)))
    thread.start()
    thread.join()
    assert groups[0].scores.totals == (1, 0)


@pytest.mark.slow
def test_trls_own_rewards_run_unchanged(score):
    from trl import rewards as trl

    texts = [r"<think>hm</think> \boxed{\frac{1}{3}}", r"\boxed{2}"]
    made = {
        "get_soft_overlong_punishment": {"max_completion_len": 6, "soft_punish_cache": 2},
        "get_cosine_scaled_reward": {"max_len": 10},
        "get_repetition_penalty_reward": {"ngram_size": 2},
    }
    names = [name for name in trl.__all__ if callable(getattr(trl, name))]
    entries = [{"name": f"trl.rewards:{name}", "args": made.get(name)} for name in names]
    job = rollout(texts, content=[{"role": "user", "content": "q"}], columns={"solution": r"$\frac{1}{3}$"})
    [group] = score(entries, job, timeout=20)

    direct = {
        "completions": [[{"content": text}] for text in texts],
        "solution": [r"$\frac{1}{3}$"] * 2,
        "completion_ids": [[5, 5, 5, 5, 2]] * 2,
    }
    functions = {name: getattr(trl, name)(**made[name]) if name in made else getattr(trl, name) for name in names}
    assert group.scores.rewards == {name: tuple(function(**direct)) for name, function in functions.items()}
    assert (len(names), group.scores.rewards["accuracy_reward"]) == (6, (1, 0))


@pytest.fixture
def grader():
    """Answers each request with the next of `server.script`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.seen.append(
                (self.headers["Authorization"], json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            status, body = server.script.pop(0)
            if status is None:
                threading.Event().wait(1.5)
                return
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen = []
    server.reward = {
        "name": "http",
        "args": {"url": f"http://127.0.0.1:{server.server_port}/grade", "backoff": 0.01, "retries": 2},
    }
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_grader_is_retried_after_a_hang_and_an_overload(score, grader, monkeypatch):
    monkeypatch.setenv("GRADER_TOKEN", "secret")
    grader.reward["args"]["token_env"] = "GRADER_TOKEN"
    grader.script = [(None, ""), (503, "busy"), (200, '{"rewards": [0.5, null]}')]
    [group] = score([grader.reward], rollout(["a", "b"], answer=4, columns={"level": 1}))
    assert (group.scores.totals, group.scores.failures) == ((0.5, None), ())
    assert (
        grader.seen
        == [("Bearer secret", {"prompt": "question", "completions": ["a", "b"], "answer": 4, "columns": {"level": 1}})]
        * 3
    )


@pytest.mark.parametrize(
    ("script", "message"),
    [([(500, "down")] * 3, "answered 500"), ([(401, "who?")], "answered 401"), ([(200, "<html>")], 'not {"rewards"')],
)
def test_failing_grader_never_counts_as_zero(score, grader, script, message):
    grader.script = list(script)
    [group] = score([grader.reward], rollout(["a", "b"]), recovery={"outage_minutes": 0})
    assert (group.scores.totals, len(grader.seen)) == ((None, None), len(script))
    assert message in group.scores.failures[0].message


def test_reward_model_batches_groups_and_gives_each_text_its_own_score(tmp_path, models):
    import torch
    from transformers import AutoModelForSequenceClassification

    from groupwise.rewards.model import RewardModel, RewardModelArgs

    with pytest.raises(InputError, match="no trained classifier"):
        RewardModel(RewardModelArgs(model=models()), "cpu")
    classifier = AutoModelForSequenceClassification.from_pretrained(models(), num_labels=1)
    classifier.save_pretrained(tmp_path)
    (tokenizer := make_tokenizer()).save_pretrained(tmp_path)
    model, groups = (
        RewardModel(RewardModelArgs(model=str(tmp_path)), "cpu"),
        [["a", "a much longer one"], ["", "b"], ["c", "dd"]],
    )

    async def run():
        return await asyncio.gather(*(model.score(make_prompt(), texts) for texts in groups))

    values = [value for verdict in asyncio.run(run()) for value in verdict.values]
    with torch.no_grad():
        alone = [
            classifier(**tokenizer(f"[u]question[a]{text}", return_tensors="pt")).logits.item()
            for texts in groups
            for text in texts
        ]
    assert values == pytest.approx(alone, abs=1e-5)
    assert model.batches == 2

    batches = []

    def with_little_memory(_, args, kwargs):
        batches.append(tuple(kwargs["input_ids"].shape))
        if kwargs["input_ids"].numel() > 40:
            raise torch.OutOfMemoryError

    model = RewardModel(RewardModelArgs(model=str(tmp_path), batch_tokens=100), "cpu")
    model._model.register_forward_pre_hook(with_little_memory, with_kwargs=True)
    caches = []
    model._model.register_forward_hook(lambda _, args, output: caches.append(output.past_key_values))
    result = asyncio.run(model.score(make_prompt(), [*(text for texts in groups for text in texts), "x" * 50]))
    assert (result.values[:6], list(result.errors)) == (pytest.approx(alone, abs=1e-5), [6])
    assert batches[:3] == [(1, 65), (3, 32), (1, 32)]
    assert set(caches) == {None}
