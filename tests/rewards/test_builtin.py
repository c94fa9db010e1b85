import pytest

from groupwise import InputError
from groupwise.config.task import Reward
from groupwise.rewards.functions import check_reward, load
from groupwise.rewards.inputs import Sample
from tests.support.tiny import make_completion, make_prompt


def verdict(name, texts, answer=None, lengths=None, prompt="question", cap=100, **args):
    completions = tuple(
        make_completion(range(n), text) for text, n in zip(texts, lengths or [3] * len(texts), strict=True)
    )
    return load(Reward(name=name, args=args or None))(Sample(make_prompt(text=prompt, answer=answer), completions, cap))


def score(*args, **kwargs):
    return verdict(*args, **kwargs).values


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (6, r"\boxed{6}", r"6 halved is \boxed{3}"),
        ("1/3", r"So it is $\boxed{\frac{1}{3}}$.", "0.3"),
        ("She sold 48/2 = <<48/2=24>>24.\n#### 72", "48 + 24 = 72", "72 + 1 = 73"),
        ("#### 1,000", "The answer is $1000.", "It is 100"),
        ("1000", "#### 1,000\nThat took 3 steps.", "Answer: 1"),
        ("007", "7", "700"),
        (0.5, "1/2", "5"),
        (1e-7, "0.0000001", "0.0000002"),
        (-3, "x = -3", "3"),
        ("85", "25 + 60 = 85.", "85 - 25 = 60"),
        (104, "104", "32 + 72 ="),
        (104, "32 + 72 = 104\n", "Let me convert 32 + 72 to a"),
        (104, r"\boxed{32 + 72 = 104}", r"\boxed{32 + 72}"),
        (40, r"\(x = 40\)", r"\(x = 72 - 32\)"),
        (r"\boxed{12}", "<answer>12</answer>", r"<answer>3 \times 4</answer>"),
        (18, "The answer is **18**, since 9 eggs cost 2 each.", "The answer is 18 + 2 = 20"),
        (20, "The answer is 18 + 2 = 20", "It is 20, or 21"),
        (18, "9*2=18\n\n**Final Answer:**\n18", "18\n**Answer:**\n\nShe makes $9."),
        (18, "#### 1. Count\n#### 2. Sell\nThe answer is 18.", "#### 18. Sell\nThe answer is 2."),
        (18, r"The answer is \$18, since 3^2 = 9", r"The answer is 18 \times 2"),
        (2, r"1 \times 2 = 2", r"The answer is 18 \times 2"),
        (72, "Items: 3\n* 72", "32 + 72"),
        (72, "Answer: 72 clips in 2 months", "Answer: 72 clips + 2 = 74"),
        (25, "It rose by 25%.", "It rose by 2.5%."),
        (3, "pages 1-2 leave 3", "It is -3"),
        (1024, "2^{10}", "2^{11}"),
        (-0.5, r"\boxed{-\frac{1}{2}}", r"\boxed{\frac{1}{2}}"),
        (r"\frac{\sqrt{2}}{2}", r"<answer>\frac{1}{\sqrt{2}}</answer>", r"<answer>\sqrt{2}</answer>"),
        (r"x^2 + 2x + 1", r"\boxed{(x+1)^2}", r"\boxed{x^2+1}"),
        (
            r"First 5, then 9. Hence $\boxed{12}$.",
            "<think>maybe 5</think><answer>12</answer> (not 9)",
            "<think>12</think><answer>9</answer>",
        ),
        (4, r"<think>\boxed{5}</think> It is 4.", r"<think>it must be \boxed{4}"),
    ],
)
def test_accuracy_reads_the_final_answer(answer, right, wrong):
    assert score("accuracy", [right, wrong, ""], answer) == [1, 0, 0]


def test_accuracy_gives_nothing_for_reasoning_that_the_template_opened_and_the_model_never_closed():
    assert score("accuracy", ["so 4", "so 5</think>4"], 4, prompt="q<think>\n") == [0, 1]


@pytest.mark.parametrize("answer", ["", " ", None, float("nan"), "#### ", "no idea at all"])
def test_unusable_gold_is_reported_and_never_correct(answer):
    result = verdict("accuracy", ["", "no idea at all", "0"], answer)
    assert result.values == [None] * 3
    assert result.unusable_gold


def test_exact_match_and_regex():
    assert score(
        "exact_match", [" New  York\n", "new york", "<think>x</think><answer>New York</answer>"], "New York"
    ) == [1, 0, 1]
    assert score("exact_match", ["7", "007"], "007") == [0, 1]
    assert score("exact_match", ["new york"], "New York", ignore_case=True) == [1]
    assert score("regex", ["a12", "12", "a"], pattern=r"\d+") == [1, 1, 0]
    assert score("regex", ["a12", "12"], pattern=r"\d+", mode="fullmatch") == [0, 1]


@pytest.mark.parametrize(
    ("text", "form", "tags"),
    [
        ("<think>a</think><answer>b</answer>", 1, 1),
        ("\n<think>\na\n</think>\r\n \t<answer>\nb\n</answer>\n", 1, 1),
        ("<think>a</think><answer>b</answer> junk", 0, 1),
        ("<think>a</think> so <answer>b</answer>", 0, 1),
        ("<answer>b</answer><think>a</think>", 0, 1),
        ("<think>a</think><answer>b</answer><answer>c</answer>", 0, 0.5),
        ("a</think><answer>b</answer>", 0, 0.75),
        ("", 0, 0),
    ],
)
def test_format_and_tag_count(text, form, tags):
    assert score("format", [text]) + score("tag_count", [text]) == [form, tags]


def test_tag_opened_by_the_template_counts():
    texts = ["a\n</think>\n<answer>b</answer>", "<think>a</think><answer>b</answer>"]
    assert score("format", texts, prompt="[a]<think>\n") + score("tag_count", texts, prompt="[a]<think>\n") == [
        1,
        0,
        1,
        0.75,
    ]


def test_tags_that_are_special_tokens_reach_the_rewards(models):
    from groupwise.rollout.engines.protocol import Decoder
    from tests.support.tiny import make_config, make_tokenizer

    tokenizer = make_tokenizer()
    ids = tokenizer.encode("<think>a</think><answer>b</answer></s>", add_special_tokens=False)
    assert tokenizer.decode(ids, skip_special_tokens=True) == "ab"
    assert score("format", [Decoder(make_config(models())).completion(ids, [0] * len(ids)).text]) == [1]


def test_reasoning_steps():
    texts = ["3.5 - 2 is 1.5", "- Step 1: add", "<think>1. a\n2) b", "First, a. Next, b. Finally, c.\n* d"]
    assert score("reasoning_steps", texts) == pytest.approx([0, 1 / 3, 2 / 3, 1])


def test_cosine_counts_tokens_and_stays_at_its_cap():
    lengths = [0, 500, 1000, 2000]
    assert score("cosine", ["4"] * 4, 4, lengths, max_tokens=1000) == pytest.approx([1, 0.75, 0.5, 0.5])
    assert score("cosine", ["5"] * 4, 4, lengths, cap=1000) == pytest.approx([-1, -0.75, -0.5, -0.5])


def test_length_compares_within_the_group():
    assert score("length", ["4", "5", "4", "5"], 4, [10, 10, 30, 25]) == [0.5, 0, -0.5, -0.25]
    assert score("length", ["4", "5"], 4, [10, 10]) == [0, 0]


def test_repetition_penalty_is_the_share_of_repeated_ngrams():
    completions = tuple(make_completion(ids) for ids in ([1, 2, 1, 2, 1], [1, 2, 3], [1]))
    assert load(Reward(name="repetition_penalty", args={"ngram": 2}))(Sample(make_prompt(), completions, 9)).values == [
        -0.5,
        0,
        0,
    ]


def test_soft_overlong_is_tied_to_the_sampling_cap():
    assert score("soft_overlong", [""] * 4, lengths=[10, 80, 90, 100]) == [0, 0, -0.5, -1]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"name": "acuracy"}, "did you mean 'accuracy'"),
        ({"name": "regex"}, r"args\.pattern: is required"),
        ({"name": "regex", "args": {"pattern": "("}}, "valid regular expression"),
        ({"name": "cosine", "args": {"max_token": 5}}, "did you mean 'max_tokens'"),
        ({"name": "format", "args": {"a": 5}}, "takes no args"),
        ({"name": "http", "args": {"url": "grader"}}, "valid URL"),
        ({"name": "nowhere.py:f"}, r"no file nowhere\.py"),
    ],
)
def test_bad_reward_is_named(reward, message):
    with pytest.raises(InputError, match=message):
        check_reward(Reward(**reward))
