import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from groupwise import InputError, load_config
from groupwise.services.convert import convert
from groupwise.services.convert.shell import commands_of

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "model"))
BASE = f"algorithm.adv_estimator=grpo data.train_files=/sums/train.parquet {MODEL}.path=org/model {ROLLOUT}.n=4"
LAUNCH = f"python3 -m verl.trainer.main_ppo {BASE}"
ONE_UPDATE = f"{ACTOR}.ppo_mini_batch_size=1024"
CORRECTION = "algorithm.rollout_correction"
NESTED = {
    "algorithm": {"adv_estimator": "grpo"},
    "data": {"train_files": "/sums/train.parquet"},
    "actor_rollout_ref": {"model": {"path": "org/model"}, "rollout": {"n": 4}},
}


@pytest.fixture
def converted(tmp_path):
    def run(text, name="run.sh"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        (tmp_path / "converted.yaml").write_text(output := convert(tmp_path / name))
        return load_config(tmp_path / "converted.yaml"), output

    return run


@pytest.fixture
def launched(converted):
    return lambda *overrides: converted(" \\\n  ".join([LAUNCH, *overrides]))[0]


@pytest.fixture
def refusal(converted):
    def run(text, name="run.sh"):
        with pytest.raises(InputError) as caught:
            converted(text, name)
        return str(caught.value)

    return run


@pytest.mark.parametrize(
    "script",
    [
        """a='x y'; b="$a z"  # two words\nshow $a "$a" '$a' \\$a k=$b"q" "" a#b "it's" "\\"\\n" ab\\\ncd""",
        'e=; show ${u:-1} ${e:-2} "${e-3}" ${u:-"a b"} "${u:-${v:-in}ner}" ${w:=4} $w ${w:+5} ${u:+6} $e ${1:-7} "$@"',
        "a=7; b=a; show $((a*(2+1))) $(((a + 1) * 2)) $((-a/2)) $((-a%2)) $(($a+${a})) $((2**10)) $((b+1)) $((0x10))",
        'A=(\n one # first\n "t wo"\n); A+=(k="3 4"); E=(); show "${A[@]}" ${A[@]} "${A[*]}" $A ${A[1]} "${E[@]}"',
        'A=(a b); E=(); show "x${A[@]}y" ${E[@]+"${E[@]}"} ${A[@]+"${A[@]}"}',
        "m=b; if [ $m = a ]; then x=1; elif [[ $m == b* ]] && ! [ 3 -lt 2 ]; then x=2; else x=3; fi; show $x",
        'm=ab; case $m in "a*") x=1;; c|a*) x=2;; *) x=3;; esac; [ -z "$x" ] || y=4; false && y=5; show $x $y',
        "x=1; (x=2); x=3 true; x=4 | true; export y=$x z=2; z+=0; x=5 show $x $y $z 2>&1",
        'x=1; f() { local x=2; y=$1; shift; show $x "$@"; return; y=no; }; f a b c; show $x $y',
        "x=1; : <<'END'\nx=2 ' (\nEND\neval \"y=$x\"; set -- p q; unset x; show ${x:-gone} $y $2; exit; show never",
    ],
)
def test_arguments_are_those_that_bash_would_pass(script):
    program = "show() { printf '%s\\0' \"$@\"; }\n" + script
    bash = subprocess.run(["/bin/bash", "-c", program], env={}, capture_output=True, text=True, check=True, timeout=20)
    shown = [word for words in commands_of(script, "script") if words[0] == "show" for word in words[1:]]
    assert shown == bash.stdout.split("\0")[:-1]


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
    config, text = converted(script.replace("\n", "\r\n"))
    objective, evaluation = config.objective, config.eval
    assert (config.train.prompts_per_step, objective.minibatches, objective.updates_per_batch) == (48, 4, 8)
    assert (objective.clip_low, objective.clip_high, objective.dual_clip) == (0.2, 0.3, 8)
    assert (objective.dynamic_sampling, config.optimizer.warmup_updates) == (3 * 96 - 48, 5 * 8)
    assert [(each.name, each.weight, each.args) for each in config.rewards] == [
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
    assert [each.name for each in launched(buffer).rewards] == ["accuracy"]
    rewards = launched(buffer, "reward.reward_manager.name=dapo").rewards
    assert [(each.name, each.weight) for each in rewards] == [("accuracy", 1), ("soft_overlong", 1)]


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
        ("data.train_files=/d/{a,b}.parquet", "braces are not expanded"),
        ("data.train_files=/mnt$HOME/a.parquet", "$HOME is known only at the start"),
        ("data.shuffle=$SHUFFLE", "data.shuffle: cannot be worked out: $SHUFFLE has no value"),
        ("$MORE", "an argument of the trainer cannot be worked out: $MORE"),
        ("--config-name mine", "--config-name mine is not one of verl's own"),
        ("--config-path=/elsewhere --config-name=ppo_trainer", "there is no /elsewhere/ppo_trainer.yaml"),
    ],
)
def test_what_has_no_counterpart_is_refused_by_name(refusal, overrides, message):
    assert message in refusal(f"{LAUNCH} {overrides}")


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("", "$n has no value"),
        ("n=$(nproc)", "$(nproc) on line 1"),
        ("n=$((`nproc` * 2))", "`nproc` on line 1"),
        ("m=18; n=${m#1}", "${m#1} on line 1"),
        ("n=$((1 / 0))", "not plain arithmetic"),
        ("n=2\nif [ -d /big ]; then n=8; fi", "$n is set under a condition on line 2"),
        ("n=2; nvidia-smi && n=8", "`nvidia-smi` is not run"),
        ("n=2; case $KIND in big) n=8;; esac", "$KIND has no value"),
        ("n=2; f() { [ -d /big ] && return; n=8; }; f", "under a condition in f"),
        ("for n in 2 8; do :; done", "in the loop on line 1"),
        ("n=2; a=2; b=2; while more; do n=$a; a=$b; b=8; done", "in the loop"),
        ("n=2; ((n++))", "set by a command"),
        ("n=2; read n", "set by a command"),
        ("source ./sizes.sh; n=${n:-2}", "sources sizes.sh"),
    ],
)
def test_a_value_that_only_running_would_give_is_refused_where_it_matters(converted, refusal, before, cause):
    message = refusal(f"{before}\n{LAUNCH} {ROLLOUT}.n=$n")
    assert f"{ROLLOUT}.n: cannot be worked out" in message
    assert cause in message
    assert converted(f"{before}\n{LAUNCH} trainer.nnodes=$n")[0].sampling.group_size == 4


def test_an_override_added_under_a_condition_is_refused_only_if_it_matters(converted, refusal):
    script = "MORE=(data.seed=5); if [ -d /big ]; then MORE+=(%s); fi\n" + LAUNCH + ' "${MORE[@]}"'
    assert converted(script % "trainer.nnodes=2")[0].seed == 5
    assert "total_epochs: cannot be worked out" in refusal(script % "trainer.total_epochs=2")
    either = f"if [ -d /big ]; then X=trainer.nnodes=2; else X=trainer.total_epochs=2; fi; {LAUNCH} $X"
    assert "cannot be worked out" in refusal(either)


def test_nothing_is_run_and_the_environment_is_not_read(converted, tmp_path, monkeypatch):
    monkeypatch.setenv("SEED", "9")
    config, _ = converted(f"touch {tmp_path}/ran; x=$(touch {tmp_path}/ran)\n{LAUNCH} data.seed=${{SEED:-3}}")
    assert (config.seed, (tmp_path / "ran").exists()) == (3, False)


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
        (f'true\n{LAUNCH} a="b', 'line 2: expected a closing "'),
        (f"if true; then {LAUNCH}", "expected `fi`"),
        (b"\xff\xfe", "not text in UTF-8"),
        pytest.param(LAUNCH + "\n" * 200_000, "200,000 characters", id="long"),
        pytest.param("x=" + "$(" * 2000, "nested too deeply", id="deep"),
        pytest.param("x=ab\n" + "x=$x$x\n" * 40, "100,000 characters", id="doubling"),
        pytest.param("".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }}\n" for n in range(40)) + "f0", "10,000", id="calls"),
    ],
)
def test_a_script_that_cannot_be_read_gets_a_reason(refusal, script, message):
    assert message in refusal(script)


PIECES = """if then else fi for do done case in esac ;; ; && || | & ( ) { } [[ ]] (( )) $( ${ $(( ' " ` \\ # << >
    x= x+= $x ${x[@]} ${x:- $@ $1 f() f eval local shift unset set -- return ! 1 , [ ] ="""


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*PIECES.split(), *" " * 20, *"\n" * 5]), max_size=25))
def test_no_script_gives_a_traceback(pieces):
    try:
        commands = commands_of("".join(pieces), "script")
    except InputError:
        return
    assert all(commands)


def test_only_a_trl_recipe_needs_the_number_of_gpus(refusal):
    assert "--gpus N" in refusal("model_name_or_path: org/model\ndataset_name: org/sums\n", "recipe.yaml")
