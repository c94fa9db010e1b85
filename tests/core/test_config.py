import re
from pathlib import Path

import pytest

from groupwise import Config, InputError, load_config
from groupwise.config.objective import Objective
from groupwise.config.section import Section
from groupwise.config.task import Reward, Source
from groupwise.services.cluster.shared_paths import with_absolute_paths

ROOT = Path(__file__).parents[2]
MINIMAL = "model: {name: org/model}\ndata: {train: rows.jsonl}\nrewards: [accuracy, 'mine.py:f']\n"


@pytest.fixture
def load(tmp_path):
    def loader(extra="", *overrides, text=MINIMAL):
        (tmp_path / "job.yaml").write_bytes(
            text + extra.encode() if isinstance(text, bytes) else (text + extra).encode()
        )
        return load_config(tmp_path / "job.yaml", overrides)

    return loader


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("optimiser: {}", "optimiser: unknown key; did you mean 'optimizer'?"),
        ("sampling: {temprature: 1}", "sampling.temprature: unknown key; did you mean 'temperature'?"),
        ("sampling: {group_size: 1}", "sampling.group_size: must be at least 2"),
        ("sampling: {temperature: 3}", "sampling.temperature: input should be less than or equal to 2 (got 3)"),
        ("sampling: {temperature: 0}", "sampling.temperature: input should be greater than or equal to 0.01 (got 0)"),
        (
            "sampling: {repetition_penalty: 2}",
            "would bias the correction ratio; remove it, or set objective.correction to none",
        ),
        ("sampling: {repetition_penalty: 1.1}", "would bias the correction ratio"),
        ("optimizer: {lr: .nan}", "optimizer.lr: input should be a finite number"),
        ("learner: {workers: many}", "learner.workers: input should be a valid integer"),
        ("train: {steps: 5, epochs: 1}", "give steps or epochs, not both"),
        ("objective: {kl_target: 0.1}", "set kl_coef above 0"),
        ("objective: {dynamic_sampling: true}", "objective.dynamic_sampling: input should be a valid integer"),
        ("objective: {minibatches: 4, updates_per_batch: 2}", "untrained"),
        *(
            (f"{section}: {{{key}: 100000000}}", f"{section}.{key}: input should be less than or equal to {limit}")
            for limit, keys in {
                65536: "sampling.group_size eval.completions lora.rank rollout.workers rollout.tensor_parallel "
                "learner.workers learner.sequence_parallel scoring.workers scoring.processes episode.processes "
                "episode.commands objective.minibatches objective.updates_per_batch",
                2**20: "train.prompts_per_step",
                2**24: "sampling.max_new_tokens",
            }.items()
            for section, key in (each.split(".") for each in keys.split())
        ),
        ("train: {steps: 10000000000}", "train.steps: input should be less than or equal to 2147483647"),
        ("train: {prompts_per_step: 60000}\nsampling: {group_size: 1000}", "120,000,000 completions at once"),
        ("train: {epochs: 1, max_staleness: 1000000}", "over the limit of 16,777,216"),
        ("sampling: {group_size: 2000, max_new_tokens: 1000000}", "2,000,000,000 tokens in a group"),
        ("seed: 1\nseed: 2", "line 5: 'seed' is given twice"),
        ("train:\n\tsteps: 1", "line 5: not valid YAML"),
        ("a: &a [*a, *a]", "over the limit of 50,000 values"),
        ("#" * 2**20, "over the limit of 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_mistake_is_named(load, extra, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(extra)


@pytest.mark.parametrize("override", ["logging.profile_steps=5", "optimizer.betas=0.9", "optimizer.betas=[0, 0, 0]"])
def test_list_is_never_called_a_tuple(load, override):
    with pytest.raises(InputError, match=r"input should be a list|the list should have at most 2"):
        load("", override)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(text=(MINIMAL + "train:\noptimizer: {lr: 1e-5}\n").replace("\n", "\r\n").encode(encoding)) == load(
        "optimizer: {lr: 0.00001}"
    )


def test_paths_are_relative_to_the_file_and_overrides_to_the_working_directory(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    config = with_absolute_paths(load("", "data.eval=test.csv"))
    assert (config.data.train[0].path, config.rewards[1].name) == (
        str(tmp_path / "rows.jsonl"),
        f"{tmp_path}/mine.py:f",
    )
    assert (config.data.eval[0].path, config.model.name) == (str(tmp_path / "elsewhere/test.csv"), "org/model")
    assert config.output_dir == tmp_path / "elsewhere/runs/job"
    monkeypatch.setenv("GROUPWISE_RUNS_DIR", "/volume")
    assert with_absolute_paths(load("output_dir: a")).output_dir == Path("/volume/a")


def test_overrides_reach_lists_and_keep_text_as_typed(load):
    config = load(
        "train: {steps: 7}",
        "rewards.1.weight=0.5",
        "data.system_prompt=Answer: {yes} # now",
        "train.epochs=2",
        "sampling.stop=[a, b]",
    )
    assert (config.rewards[1].weight, config.rewards[1].label, config.data.system_prompt) == (
        0.5,
        "f",
        "Answer: {yes} # now",
    )
    assert (config.train.steps, config.train.epochs, config.sampling.stop) == (None, 2, ("a", "b"))
    for override in ("seed", "rewards.7.weight=1", "model.name.x=1"):
        with pytest.raises(InputError, match=re.escape(override)):
            load("", override)


def test_large_real_run_is_within_the_limits(load):
    sizes = "train: {prompts_per_step: 14000, max_staleness: 8}\nsampling: {group_size: 64, max_new_tokens: 1000000}"
    assert load(sizes, "eval.completions=1024", "eval.temperature=1", "rollout.workers=4096").eval.completions == 1024


def test_each_objective_brings_its_defaults_and_each_can_be_overridden():
    assert (Objective(type="dapo").clip_high, Objective(type="dapo").normalizer) == (0.28, "token")
    assert Objective(type="dr_grpo").advantage_scale == "none"
    assert Objective(type="dr_grpo", advantage_scale="group").advantage_scale == "group"
    assert Objective(minibatches=3).updates_per_batch == 3


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_example_is_valid(example):
    from groupwise.rewards.functions import check_reward

    config = load_config(example)
    for reward in config.rewards:
        check_reward(reward)
    assert config.data.eval


def test_resume_overlooks_only_the_autos_that_the_layout_decides(load):
    from groupwise.services.orchestrator.resume import differences, flatten

    before = load("", "data.chat=false", "learner.workers=2")
    assert list(differences(flatten(before), flatten(load()))) == ["data.chat"]


def manual_of(section):
    """The part of the manual that is about this section of the config, and no other."""
    pages = {"data": "data", "source": "data", "reward": "rewards", "scoring": "rewards", "objective": "objectives"}
    pages |= {"episode": "episodes", "doctor": "doctor", "teacher": "distillation", "curriculum": "curriculum"}
    if section in pages:
        return (ROOT / "docs" / f"{pages[section]}.md").read_text()
    heading = f"### `{section}`" if section else "## Settings"
    return (ROOT / "docs" / "config.md").read_text().split(f"{heading}\n")[1].split("\n#")[0]


SECTIONS = {"": Config, "source": Source, "reward": Reward} | {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}


@pytest.mark.parametrize("section", SECTIONS)
def test_every_key_is_documented_in_its_section_with_its_default(section):
    lines, wrong = manual_of(section).splitlines(), []
    for key, field in SECTIONS[section].model_fields.items():
        if field.exclude or (not section and key in SECTIONS):
            continue
        about = " ".join(line for line in lines if re.search(rf"`({section}\.)?{key}`", line))
        numbers = [float(each) for each in re.findall(r"\d+(?:\.\d+)?(?:e-\d+)?", about)]
        if not about or (type(field.default) in (int, float) and field.default not in numbers):
            wrong.append(key)
    assert wrong == []
