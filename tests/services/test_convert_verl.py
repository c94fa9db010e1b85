import shlex
import shutil
import socket
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from groupwise import InputError, load_config
from groupwise.services.cli.app import app
from groupwise.services.convert import hydra, sandbox
from groupwise.services.convert.command import convert
from tests.support.needs import require

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "model"))
BASE = f"algorithm.adv_estimator=grpo data.train_files=/sums/train.parquet {MODEL}.path=org/model {ROLLOUT}.n=4"
LAUNCH = f"python3 -m verl.trainer.main_ppo {BASE}"
ONE_UPDATE = f"{ACTOR}.ppo_mini_batch_size=1024"
CORRECTION = "algorithm.rollout_correction"
ROUTES = f"{ROLLOUT}.enable_rollout_routing_replay=True"
NESTED = {
    "algorithm": {"adv_estimator": "grpo"},
    "data": {"train_files": "/sums/train.parquet"},
    "actor_rollout_ref": {"model": {"path": "org/model"}, "rollout": {"n": 4}},
}


@pytest.fixture
def loaded(tmp_path):
    def run(*arguments):
        (tmp_path / "converted.yaml").write_text(output := convert(list(map(str, arguments))))
        return load_config(tmp_path / "converted.yaml"), output

    return run


@pytest.fixture
def converted(tmp_path, loaded):
    def run(text, name="run.sh", *arguments):
        if name.endswith(".sh"):
            require(Path(shutil.which("bwrap") or "bwrap"), "install bubblewrap")
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return loaded(tmp_path / name, *arguments)

    return run


@pytest.fixture
def launched(loaded):
    return lambda *overrides: loaded(*shlex.split(" ".join([BASE, *overrides])))[0]


@pytest.fixture
def refusal(converted):
    def run(text, name="run.sh"):
        with pytest.raises(InputError) as caught:
            converted(text, name)
        return str(caught.value)

    return run


def test_a_dapo_script_keeps_its_meaning(converted):
    script = f"""#!/usr/bin/env bash
        set -euo pipefail
        root=${{ROOT:-"$HOME/work"}}
        longest=$((512 * 6))
        SIZES=(data.train_batch_size=48 data.gen_batch_size=96 data.max_response_length=$longest
               {ACTOR}.ppo_mini_batch_size=12 {ACTOR}.ppo_epochs=2)
        ray job submit --no-wait -- python3 -m recipe.dapo.main_dapo {BASE} "${{SIZES[@]}}" \\
          data.train_files="$root/dapo.parquet" data.val_files="['$root/a/test.parquet', '$root/b/test.parquet']" \\
          {ACTOR}.clip_ratio_high=0.3 {ACTOR}.clip_ratio_c=8 ++{ACTOR}.optim.lr_warmup_steps=5 \\
          algorithm.filter_groups.enable=True algorithm.filter_groups.max_num_gen_batches=3 \\
          +reward_model.overlong_buffer="{{enable: true, len: 600, penalty_factor: 0.5}}" \\
          {ROLLOUT}.val_kwargs.temperature=0.6 {ROLLOUT}.val_kwargs.top_p=0.9 {ROLLOUT}.val_kwargs.n=16 \\
          trainer.logger=['console','tensorboard'] trainer.experiment_name=try-$(date +%s) trainer.nnodes=$NODES \\
          trainer.test_freq=7 trainer.save_freq=9 trainer.total_training_steps=70 "$@" 2>&1 | tee log
    """
    config, text = converted("\ufeff" + script.replace("\n", "\r\n"))
    objective, evaluation = config.objective, config.eval
    assert (config.train.prompts_per_step, objective.minibatches, objective.updates_per_batch) == (48, 4, 8)
    assert (objective.clip_low, objective.clip_high, objective.dual_clip) == (0.2, 0.3, 8)
    assert (objective.dynamic_sampling, config.optimizer.warmup_updates) == (3 * 96 - 48, 5 * 8)
    assert [(reward.name, reward.weight, reward.args) for reward in config.rewards] == [
        ("accuracy", 2, None),
        ("soft_overlong", 0.5, {"buffer_tokens": 600}),
    ]
    assert (evaluation.every, evaluation.temperature, evaluation.top_p, evaluation.completions) == (7, 0.6, 0.9, 16)
    assert (config.train.steps, config.checkpoint.every, config.sampling.max_new_tokens) == (70, 9, 3072)
    assert [source.label for source in config.data.eval] == ["a_test", "b_test"]
    assert (config.logging.tensorboard, config.logging.wandb_project) == (True, None)
    assert all(part in text for part in ("path: ~/work/dapo.parquet", "trainer.nnodes", "experiment_name is left out"))


def test_verls_defaults_are_written_out(launched):
    config = launched()
    objective = config.objective
    assert (objective.type, objective.normalizer, objective.dual_clip) == ("grpo", "token", 3)
    assert (objective.kl_coef, objective.correction, objective.minibatches) == (0, "none", 4)
    assert (config.optimizer.weight_decay, config.train.epochs, config.train.max_staleness) == (0.01, 30, 0)
    assert (config.data.answer_column, config.data.source_column) == ("reward_model.ground_truth", "data_source")
    assert (config.sampling.top_k, config.checkpoint.every, config.data.eval) == (0, None, ())


@pytest.mark.parametrize(
    ("overrides", "section", "expected"),
    [
        ("algorithm.adv_estimator=rloo", "objective", {"leave_one_out": True, "advantage_scale": "none"}),
        (
            f"algorithm.norm_adv_by_std_in_grpo=false {ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",
            "objective",
            {"advantage_scale": "none", "normalizer": "constant"},
        ),
        (f"{ACTOR}.clip_ratio=0.1 {ACTOR}.clip_ratio_low=null", "objective", {"clip_low": 0.1, "clip_high": 0.2}),
        (
            f"{ACTOR}.policy_loss.loss_mode=gspo {ACTOR}.loss_agg_mode=seq-mean-token-mean",
            "objective",
            {"type": "gspo_token", "normalizer": "completion", "clip_high": 0.2, "dual_clip": None},
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10",
            "objective",
            {"type": "cispo", "clip_low": 1, "clip_high": 0.2},
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=sapo {ACTOR}.tau_neg=2",
            "objective",
            {"normalizer": "completion", "sapo_tau_neg": 2},
        ),
        (f"{ACTOR}.kl_loss_coef=0.5 {ACTOR}.kl_loss_type=abs", "objective", {"kl_coef": 0}),
        (f"{ACTOR}.use_kl_loss=True", "objective", {"kl_coef": 0.001, "kl_ratio": False}),
        (f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_type=k3+ {ONE_UPDATE}", "objective", {"kl_ratio": True}),
        (
            f"{CORRECTION}.rollout_is=sequence {CORRECTION}.rollout_is_threshold=5",
            "objective",
            {"correction": "truncate", "correction_level": "sequence", "correction_cap": 5},
        ),
        (
            f"{ACTOR}.optim.warmup_style=cosine {ACTOR}.optim.min_lr_ratio=0.1 {ACTOR}.grad_clip=0.5",
            "optimizer",
            {"schedule": "cosine", "min_lr_ratio": 0.1, "max_grad_norm": 0.5},
        ),
        (
            f"-cn ppo_megatron_trainer {ACTOR}.optim.lr_decay_style=linear {ACTOR}.optim.min_lr=5e-7",
            "optimizer",
            {"schedule": "linear", "min_lr_ratio": 0.5},
        ),
        (
            f"{MODEL}.lora_rank=8 {MODEL}.target_modules=[q_proj,v_proj]",
            "lora",
            {"rank": 8, "alpha": 16, "targets": ("q_proj", "v_proj")},
        ),
        (f"data.val_files=v.parquet {ROLLOUT}.val_kwargs.n=8", "eval", {"completions": 1, "every": None}),
        (f"{ACTOR}.megatron.router_replay.mode=R3 {ROUTES}", "learner", {"router_replay": True}),
        (f"{ACTOR}.router_replay.mode=R3 {ROUTES}", "learner", {"router_replay": True}),
        (f"{ACTOR}.router_replay.mode=disabled {ROUTES}", "learner", {"router_replay": "auto"}),
        ("trainer.resume_from_path=saved/", "train", {"epochs": 30}),
        ("data.image_key=images", "data", {"image_column": "images"}),
        ("data.image_key=images data.video_key=videos", "data", {"image_column": None}),
        ("+data.apply_chat_template_kwargs.think=False", "model", {"chat_template_kwargs": {"think": False}}),
    ],
)
def test_settings_are_translated(launched, overrides, section, expected):
    settings = getattr(launched(overrides), section)
    assert {key: getattr(settings, key) for key in expected} == expected


@pytest.mark.parametrize("section", ["custom_reward_function", "reward.custom_reward_function"])
def test_a_custom_reward_keeps_its_arguments(launched, section):
    [reward] = launched(f"{section}.path=/code/grade.py", f"+{section}.reward_kwargs.limits.low=1e-3").rewards
    assert (reward.name, reward.args) == ("/code/grade.py:compute_score", {"limits": {"low": 0.001}})


def test_only_dapos_reward_manager_applies_the_overlong_buffer(launched):
    buffer = "+reward.reward_kwargs.overlong_buffer_cfg='{enable:true,len:100,penalty_factor:1}'"
    assert [reward.name for reward in launched(buffer).rewards] == ["accuracy"]
    rewards = launched(buffer, "reward.reward_manager.name=dapo").rewards
    assert [(reward.name, reward.weight) for reward in rewards] == [("accuracy", 1), ("soft_overlong", 1)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.adv_estimator=gae", "adv_estimator: gae, verl's default"),
        ("algorithm.adv_estimator=remax", "'remax' has no counterpart"),
        ("algorithm.use_kl_in_reward=True", "use_kl_in_reward: with groups"),
        (f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_type=mse", "kl_loss_type: 'mse' has no counterpart"),
        (f"{ACTOR}.use_kl_loss=True {ACTOR}.policy_loss.loss_mode=sapo", "KL shares sapo's normalizer"),
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-sum", "loss_agg_mode: 'seq-mean-token-sum' has no"),
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-mean {ACTOR}.entropy_coeff=0.1", f"{ACTOR}.entropy_coeff: the bonus"),
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm {ACTOR}.loss_scale_factor=9", "loss_scale_factor: the"),
        (f"{ACTOR}.ppo_mini_batch_size=100", "100 does not divide"),
        (f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=0.5_5.0", "an upper cap only"),
        (f"{ROLLOUT}.multi_turn.enable=True", "multi_turn.enable: verl's tools"),
        (f"+{MODEL}.override_config.rope_theta=5", "change its config.json"),
        (f"+{MODEL}.override_config.rope_scaling.factor=4", "rope_scaling.factor: for YaRN, set model.yarn_factor"),
        (f"+{ROLLOUT}.engine_kwargs.vllm.hf_overrides.rope_theta=5", "rope_theta: it changes the sampler's model"),
        ("reward_model.enable=True", "reward models are not converted"),
        ("reward_model.reward_manager=batch", "'batch' has no counterpart"),
        (f"{ACTOR}.optim.lrr=1", f"did you mean '{ACTOR}.optim.lr'"),
        ("rollout.n=3", f"did you mean '{ROLLOUT}.n'"),
        (f"{ACTOR}.optim.lr=fast", f"{ACTOR}.optim.lr: 'fast' is not a number"),
        (f"{ACTOR}.use_kl_loss=no", "neither true nor false"),
        (f"{ACTOR}.optim.lr=1e-6,1e-5", "is not a single value"),
        (f"{ACTOR}.router_replay.mode=R2", "'R2' has no counterpart; choose from disabled, R3"),
        ("trainer.resume_mode=resume_path trainer.resume_from_path=saved/", "checkpoints cannot be resumed"),
        ("reward_model.overlong_buffer.enabel=True", "did you mean 'reward_model.overlong_buffer.enable'"),
        ("data.shuffle", "does not set a key"),
        ("--config-name mine", "--config-name mine is not one of verl's own"),
        ("--config-path=/elsewhere --config-name=ppo_trainer", "there is no /elsewhere/ppo_trainer.yaml"),
    ],
)
def test_what_has_no_counterpart_is_refused_by_name(launched, overrides, message):
    with pytest.raises(InputError) as caught:
        launched(overrides)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("", ""),
        ("a b:c", "a b:c"),
        ("[1, 1e-3, 007, True, null, 'x, y', s3://b/k ]", [1, 0.001, "007", True, None, "x, y", "s3://b/k"]),
        ("{a:1, b : {c: [d]}, e: 'it\\'s'}", {"a": 1, "b": {"c": ["d"]}, "e": "it's"}),
        ("[${a.b}, x\\,y]", ["${a.b}", "x,y"]),
        ('"1"', "1"),
    ],
)
def test_an_override_has_the_value_that_hydra_gives_it(text, value):
    assert hydra.parse_value(text) == value


@pytest.mark.parametrize(
    "script",
    [
        f'{LAUNCH} data.seed=7 "${{@:1}}"',
        f"m=x17; {LAUNCH} data.seed=${{m#x1}}",
        f"for n in 3 4; do ((s += n)); done; {LAUNCH} data.seed=$s",
        f"{LAUNCH} data.seed=$(basename /runs/seed_7 | cut -d_ -f2)",
        f'start() {{ {LAUNCH} "$@"; }}; start data.seed=7',
        f'COMMAND=({LAUNCH} data.seed=7); echo "${{COMMAND[@]}}"; eval "${{COMMAND[@]}}"',
        f"exec /opt/env/bin/{LAUNCH} data.seed=7",
        f"set +x; PS4=; nohup {LAUNCH} data.seed=7 > logs/run.log 2>&1 &",
        f"exec > >(tee log) 2>&1; echo starting; srun -N 2 torchrun --no-python {LAUNCH} data.seed=7",
        f"bash -c '{LAUNCH} data.seed=7'",
        f"srun -N 1 bash -lc 'cd /code && {LAUNCH} data.seed=7'",
        f"set -eu; cd /code; mkdir out; source ~/.bashrc; pkill -f verl.trainer.main_ppo; {LAUNCH} data.seed=7",
        f"[[ -f /sums/train.parquet ]] || exit 1; until ray status; do sleep 1; done; {LAUNCH} data.seed=7",
        f"s=$(python -c 'import torch_npu' && echo 1 || echo 7); {LAUNCH} data.seed=$s",
        f": ${{TOKEN:?}}; {LAUNCH} data.seed=7; exit; {LAUNCH}",
    ],
)
def test_a_script_is_read_as_bash_runs_it(converted, script):
    assert converted(script)[0].seed == 7


def test_text_reaches_the_config_unchanged(converted):
    template = "é ✓ it's\n\t\\n \x1b $HOME {{ x }}"
    override = shlex.quote(f'{MODEL}.custom_chat_template="{template}"')
    assert converted(f"{LAUNCH} {override}")[0].model.chat_template == template


def test_a_long_command_is_whole_though_its_pipeline_runs_beside_it(converted):
    padding = " ".join(f"trainer.ray_{number}='a b'" for number in range(2000))
    _, text = converted(f"{LAUNCH} {padding} | for n in {{1..30}}; do tee log; done")
    assert all(f"trainer.ray_{number}" in text.replace(",", " ").split() for number in range(0, 2000, 7))


def test_a_script_gets_the_arguments_that_follow_it(converted, refusal):
    script = f'root=$1; shift; {LAUNCH} data.train_files=$root/a.parquet "$@"'
    config, _ = converted(script, "run.sh", "/data", "data.seed=7")
    assert (config.data.train[0].path, config.seed) == ("/data/a.parquet", 7)
    assert "$1: unbound variable" in refusal(script)


def test_paths_from_the_home_the_working_directory_and_the_script_hold_on_any_machine(converted, tmp_path):
    files = '"[$HOME/a.parquet, $(pwd)/b.parquet, $(cd "$(dirname "$0")" && pwd)/c.parquet]"'
    _, text = converted(f"{LAUNCH} data.train_files={files}")
    paths = [source["path"] for source in yaml.safe_load(text)["data"]["train"]]
    assert paths == ["~/a.parquet", "./b.parquet", f"{tmp_path}/c.parquet"]


@pytest.mark.parametrize(
    "before",
    [
        "",
        "n=$(nproc)",
        "n=$(date +%d)",
        "n=$USER",
        "n=${HOSTNAME#*-}",
        "n=/mnt$HOME",
        "cd /elsewhere; n=$PWD",
        "n=$((GPUS * 2))",
        "n=$((`nvidia-smi -L | wc -l` * 2))",
        "n=$(free | awk '/Mem/ {print $2}')",
        "n=$(cat size.txt)",
        "n=$(<size.txt)",
        "n=2; if [ -d /big ]; then n=8; fi",
        "n=2; [[ ! -f /big ]] || n=8",
        "n=2; nvidia-smi && n=8",
        "n=2; command -v nvidia-smi && n=8",
        'n=2; [ -n "$BIG" ] && n=8',
        "n=2; f() { test -d /big && return; n=8; }; f",
        "source ./sizes.sh; n=${n:-2}",
    ],
)
def test_a_value_that_depends_on_the_machine_is_refused_only_where_it_matters(converted, refusal, before):
    assert f"{ROLLOUT}.n: cannot be worked out: it depends on" in refusal(f"{before}\n{LAUNCH} {ROLLOUT}.n=$n")
    assert converted(f"{before}\n{LAUNCH} trainer.nnodes=$n")[0].sampling.group_size == 4


def test_an_override_added_under_a_condition_is_refused_only_if_it_matters(converted, refusal):
    script = "MORE=(data.seed=5); if [ -d /big ]; then MORE+=(%s); fi\n" + LAUNCH + ' "${MORE[@]}"'
    assert converted(script % 'ray_kwargs.ray_init.runtime_env.py_executable="env A=1 python"')[0].seed == 5
    assert "total_epochs: cannot be worked out" in refusal(script % "trainer.total_epochs=2")
    assert "val_only: cannot be worked out" in refusal(script % "trainer.val_only=True")
    assert "an argument of the trainer cannot be worked out" in refusal(f"{LAUNCH} $MORE")


def test_a_script_has_none_of_the_users_files_variables_or_network(converted, tmp_path, monkeypatch):
    monkeypatch.setenv("SEED", "9")
    (tmp_path / "secret").write_text("8")
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = f"""
            read SEED < {tmp_path}/secret
            echo > {tmp_path}/written && SEED=1
            echo > /written && SEED=2
            echo >> $0 && SEED=4
            echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]} && SEED=5
            {LAUNCH} data.seed=${{SEED:-3}}
        """
        assert converted(script)[0].seed == 3
    assert not (tmp_path / "written").exists()


def test_without_bubblewrap_no_script_runs_but_overrides_convert(tmp_path, monkeypatch):
    (script := tmp_path / "run.sh").write_text(f"echo > {tmp_path}/ran; {LAUNCH}")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"install it.*groupwise convert KEY=VALUE"):
        convert([str(script)])
    result = CliRunner().invoke(app, ["convert", "--config-name", "ppo_trainer", *BASE.split()])
    assert yaml.safe_load(result.stdout)["sampling"]["group_size"] == 4
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho No permissions >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(InputError, match=r"does not work here \(No permissions\)"):
        convert([str(script)])
    assert not (tmp_path / "ran").exists()


def test_a_script_that_does_not_end_is_stopped(refusal, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.5)
    assert "ran for over 0.5 s" in refusal(f"/bin/sleep 60; {LAUNCH}")


def test_a_script_that_starts_too_many_processes_is_stopped(refusal):
    assert "started over 256 processes" in refusal(f"for i in {{1..300}}; do /bin/sleep 60 & done; wait; {LAUNCH}")


def test_a_config_is_composed_and_interpolated_as_hydra_would(converted, tmp_path):
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(NESTED | {"trainer": {"total_epochs": 2, "save_freq": 3}}))
    (tmp_path / "optim").mkdir()
    (tmp_path / "optim/quick.yaml").write_text("lr: 3e-5\n_target_: some.Class\n")
    text = """
        defaults: [ppo_trainer, base, {optim@actor_rollout_ref.actor.optim: quick}, _self_]
        hydra: {searchpath: ["pkg://verl.trainer.config"]}
        data: {train_batch_size: 32, seed: "${oc.env:SEED,11}"}
        actor_rollout_ref:
          actor: {ppo_mini_batch_size: "${data.train_batch_size}"}
          rollout: {name: "???", response_length: "${oc.select:data.max_response_length,9}"}
        trainer: {total_epochs: 5, default_local_dir: "out/${.project_name}-${trainer.total_epochs}"}
    """
    config, _ = converted(text, "mine.yaml")
    assert (config.train.epochs, config.checkpoint.every, config.optimizer.lr, config.seed) == (5, 3, 3e-5, 11)
    assert (config.objective.minibatches, config.sampling.max_new_tokens) == (1, 512)
    assert str(config.output_dir) == "out/verl_examples-5"
    config, _ = converted(f"{LAUNCH} --config-path={tmp_path} --config-name=mine data.train_batch_size=64")
    assert (config.train.prompts_per_step, config.objective.minibatches, config.optimizer.lr) == (64, 1, 3e-5)


def test_an_escaped_interpolation_stays_text(converted):
    trainer = {"project_name": r"\${trainer.project_name}", "default_local_dir": "out/${trainer.project_name}"}
    config, _ = converted(yaml.safe_dump(NESTED | {"trainer": trainer}), "mine.yaml")
    assert str(config.output_dir) == "out/${trainer.project_name}"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"defaults": ["team_base"]}, "team_base is not one of verl's own"),
        ({"defaults": "ppo_trainer"}, "must be a list"),
        ({"trainer": {"total_epochs": "${trainer.total_epochs}"}}, "refers to itself"),
        ({"trainer": {"total_epochs": "${multiply:2,3}"}}, "multiply:2,3 has no value"),
        ({"trainer": {"total_epochs": "???"}}, "still to be given"),
        ({"data": {}}, "data.train_files: is missing"),
    ],
)
def test_a_config_that_cannot_be_resolved_is_refused(refusal, extra, message):
    assert message in refusal(yaml.safe_dump(NESTED | extra), "mine.yaml")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"echo {LAUNCH}", "reaches no command"),
        (f"{LAUNCH}\n{LAUNCH}", "has 2 commands"),
        ("python -m verl.trainer.sft_trainer a=1", "starts verl.trainer.sft_trainer"),
        (f'true\n{LAUNCH} a="b', "line 2: unexpected EOF"),
        (f"if true; then {LAUNCH}", "syntax error"),
        (f'[ "${{DATA:-}}" ] || {{ echo DATA must be set; exit 1; }}; {LAUNCH}', "DATA must be set"),
        (f"{LAUNCH}; /usr/bin/yes", "prints too much"),
        (b"\xff\xfe", "not text in UTF-8"),
        pytest.param(LAUNCH + "\n" * 200_000, "200,000 characters", id="long"),
        pytest.param("x=" + "$(" * 2000, "reaches no command", id="deep"),
        pytest.param("x=ab\n" + "x=$x$x\n" * 40, "too much", id="doubling"),
    ],
)
def test_a_script_that_cannot_be_read_gets_a_reason(refusal, script, message):
    assert message in refusal(script)


def test_only_a_trl_recipe_needs_the_number_of_gpus(refusal):
    assert "--gpus N" in refusal("model_name_or_path: org/model\ndataset_name: org/sums\n", "recipe.yaml")
