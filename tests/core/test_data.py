import json
import re
from collections import Counter

import pytest

from groupwise import InputError, load_config
from groupwise.chat.prompting import Prompter
from groupwise.config.task import Data, Source
from groupwise.data import task as task_module
from groupwise.data.examples import Examples
from groupwise.data.order import Order
from groupwise.data.sources import open_table
from groupwise.data.task import OverlongPromptError, Task, read_examples
from groupwise.rundir.migrations import keep_recorded_rows
from tests.support.tiny import BOS, make_config, make_tokenizer

ROWS = [("Bond, James?", "007"), ("Ten hundreds; é", "1,000"), ('Say "half"\nplease', "1/2"), ("Six twelves", "72")]
JSONL = "".join(json.dumps({"prompt": prompt, "answer": answer}, ensure_ascii=False) + "\n" for prompt, answer in ROWS)
CSV = 'prompt,answer\n"Bond, James?",007\nTen hundreds; é,"1,000"\n"Say ""half""\nplease",1/2\nSix twelves,72\n'
SEMICOLONS = 'prompt;answer\nBond, James?;007\n"Ten hundreds; é";1,000\n"Say ""half""\nplease";1/2\nSix twelves;72\n'


def make_task(train, tokenizer=None, context=None, needs_answer=True, sections=None, **data):
    config = make_config(data={"train": train} | data, **sections or {})
    return Task(
        config,
        *read_examples(config.data, config.episode, needs_answer=needs_answer),
        Prompter(config, tokenizer or make_tokenizer(), context),
    )


def prompts(task):
    return [task.prompt(part.examples, int(row)) for part in task.train for row in part.rows]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


def assert_reads_as_clean(source):
    assert [
        (each.content[0]["content"], each.answer, each.columns["answer"]) for each in prompts(make_task(source))
    ] == [(prompt, answer, answer) for prompt, answer in ROWS]


FILES = {
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n  \n").rstrip(),
    "mixed.jsonl": JSONL.replace('"72"', "72"),
    "headers.jsonl": JSONL.replace('"prompt"', '"Prompt "', 2),
    "lines.json": JSONL,
    "array.JSON": json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=2),
    "clean.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": SEMICOLONS,
    "excel.csv": "sep=;\n" + SEMICOLONS + ";\n\n",
    "headers.csv": CSV.replace("prompt,answer", "\n PROMPT , Answer,"),
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace("\t é", "; é"),
}


@pytest.mark.parametrize("name", FILES)
def test_file_as_people_save_it_reads_as_a_clean_one(tmp_path, name):
    source = saved(tmp_path, name, FILES[name])
    assert_reads_as_clean(source)
    assert make_task(source).identity() == make_task(saved(tmp_path, "other.jsonl", JSONL)).identity()


def test_datasets_in_every_form_read_the_same(tmp_path):
    from datasets import Dataset, DatasetDict

    rows = [json.loads(line) for line in JSONL.splitlines()]
    dataset = Dataset.from_list(rows)
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    DatasetDict(extra=dataset).save_to_disk(tmp_path / "splits")
    # A folder laid out as a hub repository goes through the same call as a hub id.
    dataset.to_parquet(tmp_path / "repo/second/dev.parquet")
    configs = [{"config_name": "second", "data_files": [{"split": "dev", "path": "second/dev.parquet"}]}]
    (tmp_path / "repo/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for source in (rows, dataset, tmp_path / "rows.parquet", tmp_path / "saved"):
        assert_reads_as_clean(source)
    assert_reads_as_clean({"path": str(tmp_path / "splits"), "split": "extra"})
    assert_reads_as_clean({"path": str(tmp_path / "repo"), "config": "second", "split": "dev"})
    with pytest.raises(InputError, match="no split 'train'; set split to one of extra"):
        make_task(tmp_path / "splits")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + "\n{'prompt': 1}\n", "a.jsonl line 6 is not valid JSON"),
        ("a.jsonl", JSONL + "[1]\n", "line 5 should be an object"),
        ("a.jsonl", JSONL + '{"answer": 1}\n', "line 5 has no column 'prompt'"),
        ("a.jsonl", JSONL + '{"prompt": " ", "answer": 1}\n', "line 5: the prompt is empty"),
        ("a.jsonl", JSONL + '{"prompt": [{"role": "user"}]}\n', "line 5: a prompt is text, or a list of messages"),
        (
            "a.jsonl",
            JSONL.replace("prompt", "prompts"),
            "no column 'prompt' (data.prompt_column); did you mean 'prompts'?",
        ),
        (
            "a.jsonl",
            JSONL.replace("answer", "gold"),
            "no column 'answer' (data.answer_column); choose from prompt, gold",
        ),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "differ only in case or spacing"),
        ("a.jsonl", json.dumps({"prompt": "x" * (2**20 + 1)}), "line 1 is over the limit of 1,048,576 characters"),
        ("a.jsonl", "x" * (2**26 + 1), "line 1 is over the limit of 67,108,864 characters"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", CSV + "One thousand,1,000\n", "line 7 has 3 fields"),
        ("a.csv", "prompt,a;b\nq,1\n", "name the right one in a first line such as sep=;"),
        ("a.csv", CSV + '"never closed,5\nnext,6\n', "line 7: unexpected end of data"),
        ("a.csv", CSV.encode("cp1252"), "is not UTF-8"),
        ("a.xlsx", "", "of no known kind"),
        ("a.parquet", "junk", "cannot load the dataset"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_bad_file_is_named_with_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make_task(saved(tmp_path, name, content))


def test_empty_answer_is_reported_at_load(tmp_path):
    task = make_task(saved(tmp_path, "a.jsonl", JSONL + '{"prompt": "p", "answer": ""}\n'))
    assert re.search(r"no answer.*a\.jsonl line 5", task.notices[0])


def test_question_reaches_rewards_as_one_type_whatever_its_form(tmp_path):
    from datasets import Dataset

    messages = [{"role": "user", "content": "Why?"}]
    Dataset.from_list([{"prompt": messages}]).to_parquet(tmp_path / "a.parquet")
    forms = ([{"prompt": "Why?"}], [{"prompt": messages}], tmp_path / "a.parquet")
    found = [prompts(make_task(form, needs_answer=False, system_prompt="Be"))[0] for form in forms]
    assert [each.content for each in found] == [[{"role": "system", "content": "Be"}, *messages]] * 3
    assert {each.text for each in found} == {"<s>[s]Be[u]Why?[a]"}


@pytest.mark.parametrize("chat", [True, False])
def test_prompt_has_exactly_one_bos_and_none_if_the_tokenizer_has_none(chat):
    def count(tokenizer):
        [prompt] = prompts(make_task([{"prompt": "hi", "answer": 1}], tokenizer, chat=chat))
        return prompt.token_ids.tolist().count(BOS), prompt.token_ids[0] == BOS

    assert count(make_tokenizer()) == (1, True)
    assert count(make_tokenizer(add_bos=False, chat_template="{{ messages[0].content }}")) == (0, False)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", " {{ bos_token }}"])
def test_templated_prompt_has_the_tokens_of_apply_chat_template_though_the_tokenizer_adds_a_bos(start):
    tokenizer = make_tokenizer(chat_template=start + "[u]{{ messages[0].content }}[a]")
    wanted = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}]).input_ids
    for question in ("hi", "[u]hi[a]")[: 1 if start.startswith(" ") else 2]:
        [prompt] = prompts(make_task([{"prompt": question, "answer": 1}], tokenizer))
        assert prompt.token_ids.tolist() == wanted


@pytest.mark.parametrize("delimiter", ",;\t")
def test_quoted_cell_keeps_the_white_space_at_its_ends_and_a_bare_one_does_not(tmp_path, delimiter):
    text = '\n" prompt "|other| answer\r\n"    if a:\n\t""|""\n"|  5" nail  |  " 1 "\r\n\n bare |""|" "\n'
    table = open_table(Source(path=saved(tmp_path, "a.csv", text.replace("|", delimiter))))
    assert list(table.scan([])) == [
        {"prompt": f'    if a:\n\t"{delimiter}"\n', "other": '5" nail', "answer": " 1 "},
        {"prompt": "bare", "other": "", "answer": " "},
    ]


def test_run_that_began_with_stripped_cells_and_an_added_bos_keeps_its_rows(tmp_path):
    content = 'prompt,answer\n"  indented"," 1"\nxxxxxxxxxx,2\n"yyyyyyyyy   ",3\nz,4\n'
    # As the first release wrote it.
    recorded = {"source 1": "4 rows with prompts and answers f217cc6b2598c68f, 3 of them in use (77d4edaa)"}

    def resumed(content):
        tokenizer = make_tokenizer(chat_template="[u]{{ messages[0].content }}[a]")
        task = make_task(saved(tmp_path, "a.csv", content), tokenizer, max_prompt_tokens=16)
        assert task.train[0].rows.tolist() == [0, 1, 3]
        keep_recorded_rows(task, recorded)
        return task

    task = resumed(content)
    assert (task.identity(), task.train[0].rows.tolist()) == (recorded, [0, 2, 3])
    assert task.prompt(task.train[0].examples, 0).text == "[u]  indented[a]"
    assert resumed(content.replace("z,4", "z,5")).identity() != recorded


def test_template_fills_columns_and_leaves_other_braces_alone():
    rows = [{"Left": 2, "right side": "{left}", "answer": 1}]
    [prompt] = prompts(
        make_task(rows, chat=False, prompt_template=r"{left} + {right side} in \boxed{x}, \frac{a}{b} or {{}}")
    )
    assert prompt.text == r"2 + {left} in \boxed{x}, \frac{a}{b} or {}"


def test_overlong_prompt_is_reported_with_its_line_and_never_cut(tmp_path):
    lines = "".join(json.dumps({"prompt": "x" * size, "answer": 1}) + "\n\n" for size in (9, 10))  # the template adds 7
    task = make_task(saved(tmp_path, "a.jsonl", lines), max_prompt_tokens=16)
    assert [len(prompt.token_ids) for prompt in prompts(task)] == [16]
    assert re.search(r"1 of 2 prompts .* limit of 16 tokens .* up to 17: .*a\.jsonl line 3", task.notices[0])
    with pytest.raises(InputError, match=r"every prompt .* context of 30 less sampling\.max_new_tokens"):
        make_task(str(tmp_path / "a.jsonl"), context=30)


def test_overlong_prompt_beyond_the_screened_ones_is_refused_when_drawn(monkeypatch):
    monkeypatch.setattr(task_module, "_SCREENED_ROWS", 1)
    task = make_task([{"prompt": "x" * size, "answer": 1} for size in (40, 50)], max_prompt_tokens=16)
    assert "when it is drawn" in task.notices[1]
    with pytest.raises(OverlongPromptError, match="row 0 has 47 tokens"):
        task.request(0)


def numbered(count):
    return [{"prompt": f"p{index}", "answer": index} for index in range(count)]


def test_each_epoch_is_a_new_shuffle_with_new_seeds():
    def requests(seed):
        task = make_task(numbered(12), sections={"seed": seed})
        return [(request.epoch, request.prompt.row, request.seeds) for request in map(task.request, range(24))]

    drawn = requests(0)
    assert sorted((epoch, row) for epoch, row, _ in drawn) == [(epoch, row) for epoch in (0, 1) for row in range(12)]
    assert [row for _, row, _ in drawn[:12]] != [row for _, row, _ in drawn[12:]]
    assert drawn == requests(0)
    assert len({seed for _, _, seeds in drawn + requests(1) for seed in seeds}) == 2 * 24 * 4


def test_weights_set_each_sources_share_and_its_rows_take_turns():
    order = Order(0, [90, 10], [1, 1])
    draws = [order[number] for number in range(900)]
    assert Counter(draw.source for draw in draws[:100]) == {0: 50, 1: 50}
    assert Counter(Counter((draw.source, draw.index) for draw in draws).values()) == {5: 90, 45: 10}
    assert len({(draw.source, draw.index, draw.lap) for draw in draws}) == 900


def test_mixed_sources_give_rewards_the_same_columns(tmp_path):
    sources = [
        {"path": saved(tmp_path, "a.csv", "q,gold\nfirst,1\n"), "prompt_column": "q", "answer_column": "gold"},
        {"path": saved(tmp_path, "b.csv", "prompt,answer,level\nsecond,2,hard\n")},
    ]
    assert [(each.source, each.columns["answer"], each.columns["level"]) for each in prompts(make_task(sources))] == [
        ("a", "1", None),
        ("b", "2", "hard"),
    ]


def test_held_out_fraction_is_never_trained_on():
    task = make_task(numbered(50), eval_fraction=0.2)
    held_out = {request.prompt.row for request in task.evaluation_requests(0, 1, pytest.fail)}
    trained = {task.request(number).prompt.row for number in range(120)}
    assert (len(held_out), len(trained), held_out & trained) == (10, 40, set())


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


VERL_ROWS = [
    {
        "data_source": source,
        "prompt": [{"role": "user", "content": f"q{index}"}],
        "reward_model": {"style": "rule", "ground_truth": str(index)},
    }
    for index, source in enumerate(["org/aime", "math", "math"])
]


@pytest.mark.parametrize("where", ["local", "memory"])
def test_verls_files_are_read_through_a_glob_with_a_dotted_answer_and_a_source_for_each_row(tmp_path, where):
    import fsspec
    import pyarrow as pa
    import pyarrow.parquet

    folder = f"{tmp_path}/verl" if where == "local" else f"memory://{tmp_path.name}/verl"
    with fsspec.open(f"{folder}/train-0.parquet", "wb") as file:
        pyarrow.parquet.write_table(pa.Table.from_pylist(VERL_ROWS[:2]), file)
    with fsspec.open(f"{folder}/train-1.jsonl", "w") as file:
        file.write(lines(VERL_ROWS[2]))
    task = make_task(f"{folder}/train-*", answer_column="reward_model.ground_truth", source_column="data_source")
    found = [task.prompt(task.train[0].examples, row) for row in range(3)]
    assert [(each.answer, each.source) for each in found] == [("0", "org/aime"), ("1", "math"), ("2", "math")]
    assert task.train[0].examples.table.where(2).endswith("train-1.jsonl line 1")
    with pytest.raises(InputError, match=r"did you mean 'reward_model\.ground_truth'"):
        make_task(f"{folder}/*", answer_column="reward_model.truth")
    with pytest.raises(InputError, match="no file matches"):
        make_task(f"{folder}/*.csv")


def test_urls_and_globs_in_a_config_file_stay_what_they_are(tmp_path):
    (folder := tmp_path / "run[1]").mkdir()
    (folder / "a.jsonl").write_text(lines({"prompt": "q", "answer": 1}))
    urls = ["s3://bucket/a.parquet", "hf://datasets/org/name/b.jsonl"]
    (folder / "c.yaml").write_text(
        json.dumps({"model": {"name": "m"}, "rewards": ["accuracy"], "data": {"train": "*.jsonl", "eval": urls}})
    )
    data = load_config(folder / "c.yaml").data
    assert ([each.path for each in data.eval], len(open_table(data.train[0]))) == (urls, 1)


def test_openai_history_with_tool_calls_reaches_the_template_as_it_expects():
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
    history = [
        {"role": "user", "content": [{"type": "text", "text": "q"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "4"},
    ]
    template = (
        "{% for m in messages %}[{{ m.role[0] }}]{{ m.content + '' }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}({{ c.function.arguments.a }}){% endfor %}{% endfor %}[a]"
    )
    rows = [{"prompt": history, "answer": 1}]
    assert make_task(rows, make_tokenizer(chat_template=template)).request(0).prompt.text == "[u]q[a]add(2)[t]4[a]"
    with pytest.raises(InputError, match="leaves out the prompt's tool calls"):
        make_task(rows)
    with pytest.raises(InputError, match="ends with a tool call"):
        make_task([{"prompt": history[:2], "answer": 1}])


def test_text_that_is_templated_already_is_used_as_it_is():
    rows = [{"prompt": "<s>[u]q[a]<think>", "answer": 1}, {"prompt": "What does [u] mean in [a]?", "answer": 1}]
    task = make_task(rows)
    assert sorted(each.text for each in prompts(task)) == ["<s>[u]What does [u] mean in [a]?[a]", "<s>[u]q[a]<think>"]
    assert "used as they are" in task.notices[0]
    assert make_task(rows[:1], chat=True).request(0).prompt.text.count("[u]") == 2
    for unsound in ({"train": rows[:1], "system_prompt": "Be brief."}, {"train": [{"prompt": "[u]q", "answer": 1}]}):
        with pytest.raises(InputError, match=r"template already.*data\.chat"):
            make_task(**unsound)


def answers_of(folder, cells, *, delimiter=";", numeric=True):
    content = f"prompt{delimiter}answer\n" + "".join(f'q{delimiter}"{cell}"\n' for cell in cells)
    source = Source(path=saved(folder, "a.csv", content))
    examples = Examples(open_table(source), source, Data(), needs_answer=True, numeric=numeric)
    return [examples[row].answer for row in range(len(cells))]


@pytest.mark.parametrize(
    ("cells", "answers"),
    [
        (["3,5", "2,125", "1.000", "7", "1,5E+03", "4,50 €"], ["3.5", "2.125", "1000", "7", "1.5E+03", "4.50 €"]),
        (["3.5", "2,125"], ["3.5", "2,125"]),
        (["1,450,000", "2,125"], ["1,450,000", "2,125"]),
    ],
)
def test_column_of_a_semicolon_file_says_what_its_commas_are(tmp_path, cells, answers):
    assert answers_of(tmp_path, cells) == answers


@pytest.mark.parametrize("cells", [["7", "2,125"], ["7", "2.125"], ["3,5", "2,125", "3.5"]])
def test_number_that_a_semicolon_file_leaves_ambiguous_is_refused_with_its_line(tmp_path, cells):
    with pytest.raises(InputError, match=re.escape(f"a.csv line 3: the answer {cells[1]} is ambiguous")):
        answers_of(tmp_path, cells)
    assert answers_of(tmp_path, cells, delimiter=",") == answers_of(tmp_path, cells, numeric=False) == cells


@pytest.mark.parametrize(
    ("name", "content", "row"),
    [
        ("a.csv", "prompt;answer;mass, kg\na, b, c;1;2\n", {"prompt": "a, b, c", "answer": "1", "mass, kg": "2"}),
        ("a.csv", '"a, b, c";prompt\n1;2\n', {"a, b, c": "1", "prompt": "2"}),
        ("a.csv", '"a ""b"", c";prompt\n1;2\n', {'a "b", c': "1", "prompt": "2"}),
        ("a.csv", "prompt\na; b\n", {"prompt": "a; b"}),
        ("a.tsv", "prompt\na, b\n", {"prompt": "a, b"}),
        ("a.tsv", "prompt\tmass, kg\na\t1\n", {"prompt": "a", "mass, kg": "1"}),
    ],
)
def test_delimiter_is_that_of_the_header_whatever_punctuation_the_cells_have(tmp_path, name, content, row):
    assert list(open_table(Source(path=saved(tmp_path, name, content))).scan([])) == [row]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(
    ("value", "message"),
    [("[" * 64 + "]" * 64, "64 levels"), ("[" * 10**5 + "]" * 10**5, "64 levels"), ("9" * 5000, "4,300 digits")],
    ids=range(3),
)
def test_value_past_a_limit_is_refused(tmp_path, name, value, message):
    row = f'{{"prompt": "q", "answer": 1, "other": {value}}}'
    with pytest.raises(InputError, match=f"over the limit of {message}"):
        make_task(saved(tmp_path, name, row if name == "a.jsonl" else f"[{row}]"))
