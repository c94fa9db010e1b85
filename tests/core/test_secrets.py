"""Which of a config's values are secrets, and what a resume makes of a change."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from groupwise import Config, InputError, load_config, masking
from groupwise.config.child_environment import child_environment
from groupwise.config.secrets import guard_secrets, scrubbed, secrets_of, shown, stored
from groupwise.runtime.log_files import mask_logs
from groupwise.services.orchestrator.resume import differences, flatten, learning_changes, ranking_changes

BASE = {"model": {"name": "org/model"}, "data": {"train": "rows.jsonl"}, "rewards": ["accuracy"]}
KEY, OTHER_KEY = "plum41kiwi", "pear52lime"


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(masking, "_known", ())


def reward(name="mine.py:score", /, **args):
    return {"rewards": [{"name": name, "args": args}]}


def command(*arguments):
    return {"episode": {"command": ["python3", "agent.py", *arguments]}}


def flat(sections):
    return flatten(Config(**BASE | sections))


PLACES = [
    reward(api_key="KEY"),
    reward(judge_key="KEY"),
    reward(clients=[{"openai": {"token": "KEY"}}]),
    reward(auth=["me", "KEY"]),
    reward(headers={"X-Team": "KEY"}),
    reward(headers=["Authorization: Bearer KEY"]),
    reward(anything="sk-KEY"),
    reward(anything="Zx8Qw3Er7TyKEY"),
    reward(database="postgres://me:KEY@localhost/db"),
    reward("http", url="http://me:KEY@localhost/score?code=KEY"),
    reward("judge", url="http://localhost/v1", model="m", rubric="r", request={"api_key": "KEY"}),
    command("--api-key", "KEY"),
    command("--token=KEY"),
    command("-c", "HF_TOKEN=KEY agent --password KEY --verbose"),
    command("--env", "HF_TOKEN=KEY"),
    command("-H", "Authorization: Basic KEY"),
    command("--settings", '{"api_key": "KEY"}'),
    command("http://localhost/?access_token=KEY"),
    command("http://localhost/#access_token=KEY"),
    command("-u", "me:KEY"),
    command("-c", "curl --user me:KEY localhost"),
    reward(database="me:KEY@tcp(localhost)/db"),
    {"episode": {"mcp": [{"url": "http://KEY@localhost/mcp?apiKey=KEY"}]}},
    {"episode": {"mcp": [{"url": "http://localhost/s/Zx8Qw3Er7TyKEY/mcp"}]}},
    {"episode": {"mcp": [{"command": ["server", "--key", "KEY"]}]}},
    {"rollout": {"vllm_args": {"hf_token": "KEY"}}},
    {"checkpoint": {"remote": "s3://me:KEY/more@bucket/run"}},
    {"teacher": {"name": "big", "url": "http://me:KEY@localhost:8000"}},
    {"objective": {"type": "mine.py:loss", "args": {"password": "KEY"}}},
    {"model": {"name": "m", "chat_template_kwargs": {"secret": "KEY"}, "processor_kwargs": {"token": "KEY"}}},
    {"data": {"train": ["s3://me:KEY@bucket/*.jsonl"], "eval": "http://localhost/test.jsonl?sig=a/KEY"}},
    {"data": {"train": ["http://me:KEY@localhost/rows.jsonl", "http://localhost/b/rows.jsonl?sig=KEY/a"]}},
]


@pytest.mark.parametrize("place", PLACES, ids=lambda place: json.dumps(place)[-50:])
def test_key_is_neither_saved_nor_shown_and_another_is_no_change(place):
    written, other = (BASE | json.loads(json.dumps(place).replace("KEY", key)) for key in (KEY, OTHER_KEY))
    config = Config(**written)
    tree = config.model_dump(mode="json")
    assert KEY in str(tree)
    names = [source.label for source in (*config.data.train, *config.data.eval)]
    assert KEY not in str([stored(written), stored(tree), shown(tree), flatten(config), names])
    assert KEY not in scrubbed(f"refused {place}".replace("KEY", KEY), secrets_of(tree))
    saved = Config(**stored(tree))
    assert differences(flatten(saved), flat(other)) == differences(flatten(config), flat(other)) == {}
    with pytest.raises(InputError, match="has a placeholder"):
        guard_secrets(saved)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("scale", 0.5, 0.6),
        ("max_tokens", 1000, 2000),
        ("style", "brief", "long"),
        ("pass", 1, 2),
        ("label_key", "answer", "reference_solution"),
        ("label_key", "gold-answer", "finalAnswer"),
        ("url", "http://localhost/?sort_key=name", "http://localhost/?sort_key=date"),
        ("token", "</think>", "</answer>"),
        ("secret_word", "apple", "pear"),
        ("header", "## Answer", "## Result"),
        ("seed", 12345678, 12345679),
        ("version", "0a1b2c3d" * 5, "1a1b2c3d" * 5),
        ("url", "http://localhost/?mode=strict", "http://localhost/?mode=lax"),
        ("prompt", "The key: be brief", "The key: stay brief"),
    ],
)
def test_ordinary_argument_is_still_a_change_even_if_it_looks_like_a_secret(name, old, new):
    for place in (lambda value: reward(**{name: value, "api_key": KEY}), lambda value: command(f"--{name}", value)):
        saved = flatten(Config(**stored(Config(**BASE | place(old)).model_dump(mode="json"))))
        assert learning_changes(saved, flat(place(old))) == []
        assert len(learning_changes(saved, flat(place(new)))) == len(ranking_changes(saved, flat(place(new)))) == 1


def test_what_an_export_or_a_reader_needs_is_saved_as_it_is():
    tree = BASE | reward(model="Qwen/Qwen3-8B", token_env="JUDGE_KEY_2025", table="/data/tables_2025/rows01.csv")
    tree |= command("--max-tokens", "4096", "--number-of-turns-per-episode=3", "./prompts/system_prompt_2025.txt")
    tree["model"] = {"name": "m", "chat_template": "{{ 'http://a/?b=c' }}", "processor_kwargs": {"max_pixels": 1003520}}
    tree["rollout"] = {"vllm_args": {"kv_cache_memory_bytes": 4 * 10**9}}
    assert (stored(tree), secrets_of(tree)) == (tree, [])
    guard_secrets(Config(**tree))


def test_ordinary_words_of_a_config_are_not_masked_in_completions():
    tree = BASE | reward(
        seed=12345678, task="grade_school_mathematics", secret="open the window", label_key="gold-answer"
    )
    tree |= command("--no-auth", "verbose")
    assert secrets_of(tree) == ["open the window"]
    assert stored(tree)["episode"] == tree["episode"]


def test_keys_in_variables_that_the_config_names_are_masked(monkeypatch):
    for name, value in {"JUDGE": KEY, "HF_TOKEN": OTHER_KEY, "MODE": "careful"}.items():
        monkeypatch.setenv(name, value)
    guard_secrets(
        Config(**BASE | reward(token_env="JUDGE") | {"episode": {"command": ["a"], "pass_env": ["HF_TOKEN", "MODE"]}})
    )
    assert masking.masked(f"{KEY} {OTHER_KEY} careful") == "*** *** careful"


def test_childs_environment_has_no_keys_and_all_else(monkeypatch):
    keys = [
        "OPENAI_API_KEY2",
        "HF_TOKEN1",
        "HF_TOKENS",
        "MYSQL_PWD",
        "GIT_CONFIG_COUNT",
        "GIT_CONFIG_KEY_0",
        "GIT_CONFIG_VALUE_0",
    ]
    settings = ["TIKTOKEN_CACHE_DIR", "PASS_AT_K", "MAX_TOKENS", "TOKENIZERS_PARALLELISM", "PWD", "OLDPWD"]
    for name in keys + settings:
        monkeypatch.setenv(name, "1")
    assert child_environment(Config(**BASE)).keys() & {*keys, *settings} == {*settings}


@given(
    st.lists(st.sampled_from([*" =:/?&@'", "--", "key", "api_key", "-u ", "http://", "Bearer ", KEY, "a"]), max_size=12)
)
def test_saving_a_saved_config_changes_nothing(parts):
    text = "".join(parts)
    once = stored(reward(text=text, headers=[text]) | command(text, text))
    assert stored(once) == once


GRADER = {"url": "http://localhost:1/v1", "model": "m", "rubric": "r"}
MOVED = {"url": "http://localhost:2/v1", "concurrency": 4, "retries": 9, "backoff": 2, "token_env": "OTHER"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (reward("http", url=GRADER["url"]), reward("http", **MOVED)),
        (reward("judge", **GRADER), reward("judge", **GRADER | MOVED)),
        (reward("reward_model", model="m"), reward("reward_model", model="m", batch_size=2, gpus=1)),
        ({"rewards": ["unit_tests"]}, reward("unit_tests", sandbox="none")),
        ({"teacher": {"name": "t", "url": GRADER["url"]}}, {"teacher": {"name": "t", "url": MOVED["url"]}}),
        ({"episode": {"mcp": [{"url": GRADER["url"]}]}}, {"episode": {"mcp": [{"url": MOVED["url"]}]}}),
        (command(), {"episode": command()["episode"] | {"pass_env": ["HF_TOKEN"], "timeout": 5}}),
    ],
)
def test_how_a_service_is_reached_is_printed_and_free_to_change(old, new):
    assert differences(flat(old), flat(new))
    assert learning_changes(flat(old), flat(new)) == ranking_changes(flat(old), flat(new)) == []


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        (reward("judge", **GRADER), reward("judge", **GRADER | {"model": "other"}), "rewards.0.args"),
        (reward(concurrency=1), reward(concurrency=2), "rewards.0.args"),
        ({"episode": {"mcp": [{"url": GRADER["url"]}]}}, {"episode": {"mcp": [{"command": ["a"]}]}}, "episode.mcp"),
    ],
)
def test_what_a_service_does_is_not_free_to_change(old, new, key):
    assert [each.partition(":")[0] for each in learning_changes(flat(old), flat(new))] == [key]
    assert ranking_changes(flat(old), flat(new)) == [key]


@pytest.mark.parametrize(
    "override",
    [
        f"rewards.7.args.api_key={KEY}",
        f"rewards.0.args={{api_key: {KEY}",
        f"rewards.0.args=api_key={KEY}",
        f"episode.mcp=[{{url: 'ws://me:{KEY}@localhost'}}]",
    ],
)
def test_mistake_in_a_config_does_not_quote_its_key(tmp_path, override):
    (tmp_path / "job.yaml").write_text(json.dumps(BASE))
    with pytest.raises(InputError, match=re.escape("***")) as refusal:
        load_config(tmp_path / "job.yaml", [override])
    assert KEY not in str(refusal.value)


def test_key_is_overwritten_in_a_log_that_is_still_open_even_if_it_came_in_two_parts(tmp_path):
    guard_secrets(Config(**BASE | reward(api_key=KEY)))
    with (tmp_path / "reward-0.log").open("ab", buffering=0) as log:
        for part in (f"one {KEY} two {KEY[:4]}", f"{KEY[4:]} three"):
            log.write(part.encode())
            mask_logs(tmp_path.glob("*.log"))
    assert (tmp_path / "reward-0.log").read_text() == "one ********** two ********** three"
