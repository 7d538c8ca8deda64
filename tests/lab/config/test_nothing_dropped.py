"""Whatever is given on the command line is obeyed, named in a notice, or refused with the fix."""

import re

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import hints, hydra_keys, unused
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.overrides import KEYS
from tests.lab.harness import ROOT


@pytest.fixture(scope="module")
def composer():
    return Composer.open()


def notes(done):
    return [line for line in done.out.splitlines() if "has no effect" in line]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("entropy.k=64", "entropy.k=64 has no effect without entropy=topk"),
        ("lora.alpha=8", "lora.alpha=8 has no effect without LoRA"),
        ("offload.disk_dir=/scratch", "or the optimizer's state are offloaded"),
        ("offload.reference=true algo.beta=0.1 lora.rank=4", "and no LoRA"),
        ("task.split=test", "task.split=test has no effect with task=arithmetic"),
        ("sampler.memory_share=0.5", "has no effect without sampler=vllm."),
        ("algo.clip_high=0.3", "train.updates_per_batch above 1"),
        ("entropy.name=topk entropy.k=0 task.reward_weights=[1] lora.rank=4 lora.alpha=8", None),
        ("offload.moments_to_disk=true offload.disk_dir=/scratch", None),
        ("offload.reference=true algo.beta=0.1 offload.disk_dir=/scratch", None),
        ("train.processes=2 offload.reduce_bucket_mib=16", None),
    ],
)
def test_an_override_is_named_when_it_has_no_effect_and_only_then(composer, words, named):
    found = unused.without_effect(words.split(), [composer.spec(words.split())])
    assert [named in notice for notice in found] == ([True] if named else [])


def test_a_run_names_what_it_will_not_use_from_a_file_or_the_command_line(bare_lab):
    (bare_lab.path / "mine.yaml").write_text(
        "defaults: [config, _self_]\nhead: {k: 8}\nhydra: {sweeper: {n_trials: 3}}"
    )
    done = bare_lab.run("-cn", "mine.yaml", "train.steps=3", "entropy.k=64", "train.steps=1")
    assert done.code == 0
    named = [note.split()[1] for note in notes(done)]
    assert named == ["hydra.sweeper", "train.steps=3", "entropy.k=64", "head.k=8"]


def test_a_sweepers_key_is_named_on_a_single_run(composer):
    (notice,) = hydra_keys.unused(composer, ["hydra.sweeper.parallel=2"], is_sweep=False)
    assert notice == "hydra.sweeper has no effect on a single run. Add -m to sweep."
    (notice,) = hydra_keys.unused(composer, ["hydra.verbose=true"], is_sweep=False)
    assert notice == "hydra.verbose has no effect here."  # nor would it have one in a sweep


def test_a_sweep_names_only_what_changes_none_of_its_runs(bare_lab):
    done = bare_lab.run(
        *("-m", "train.steps=1", "entropy.name=exact,topk", "entropy.k=64", "head.k=4,8"),
        *("lora.alpha=8", "seed=3", "hydra.sweeper.seeds=[0,1]", "hydra.sweeper.name=s${seed}"),
    )
    named = [note.split()[1] for note in notes(done)]
    assert named == ["lora.alpha=8", "head.k=4,8", "hydra.sweeper.seeds"]
    assert (bare_lab.sweep().title, len(bare_lab.starts())) == ("s3", 2)


def test_bucket_sizes_make_two_runs_when_there_are_two_processes(bare_lab):
    done = bare_lab.run(
        "-m", "train.steps=1", "train.processes=2", "offload.reduce_bucket_mib=16,256"
    )
    sizes = [folder.read_spec().offload.reduce_bucket_mib for folder in bare_lab.folders()]
    assert (sizes, notes(done)) == ([16, 256], [])


def test_a_launchers_settings_see_the_overrides_too(composer):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.gpus_per_node=${train.processes}"]
    config = hydra_keys.sweep_config(
        composer, [*launcher, "hydra.job.name=s${seed}", "train.processes=2", "seed=3"]
    )
    config.train.processes = config.seed = 0  # the launcher is given Hydra's part alone
    assert (config.hydra.launcher.gpus_per_node, config.hydra.launcher.name) == (2, "s3")


@pytest.mark.parametrize("is_sweep", [False, True])
def test_hydras_keys_may_ask_for_what_happens_anyway(composer, is_sweep):
    usual = ["hydra.job.chdir=false", "hydra.run.dir=.", "hydra.output_subdir=null"]
    assert hydra_keys.unused(composer, usual, is_sweep) == []


def test_hydras_own_sweeper_still_obeys_hydras_keys(bare_lab):
    basic = ("-m", "hydra/sweeper=basic", "train.steps=1", "hydra.sweep.dir=there")
    entry = "task.chat_template_kwargs.enable_thinking=false"
    done = bare_lab.run(*basic, "+hydra.job.env_set.CUDA_VISIBLE_DEVICES=5", entry)
    assert bare_lab.folders()[0].read_spec().task.chat_template_kwargs == {"enable_thinking": False}
    assert (done.code, notes(done), bare_lab.starts()[0]["gpus"]) == (0, [], "5")
    assert (bare_lab.path / "there" / "multirun.yaml").exists()


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("hydra.run.dir=there", "Set output_dir="),
        ("-m seed=0,1 hydra.run.dir=there", "Set output_dir="),
        ("-m seed=0,1 hydra.sweep.dir=there", "Set output_dir="),
        ("-m seed=0,1 +hydra.job.env_set.A=1", "in your shell"),
        ("-m seed=0,1 hydra.sweeper.name=s${seed}", "varies within this sweep"),
        ("-m seed=0,1 output_dir=s${seed}", "varies within this sweep"),
        ("-cn entropy -cn offload", "-cn is given more than once (entropy, offload)"),
        ("-cd a --config-dir b", "-cd is given more than once"),
        ("--learning_rate 1e-6", "Here that is train.lr."),
    ],
)
def test_what_would_be_ignored_is_refused_with_the_fix(bare_lab, words, fix):
    done = bare_lab.run(*words.split())
    assert (done.code, list(bare_lab.path.iterdir())) == (2, [])
    assert fix in done.err


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("learning_rate=1e-6", "Here that is train.lr."),
        ("train.learning_rate=1e-6", "Here that is train.lr."),
        ("learning_rat=1e-6", "Here that is train.lr."),
        ("num_generations=4", "Here that is train.group_size."),
        ("actor_rollout_ref.rollout.n=4", "Here that is train.group_size."),
        ("actor_rollout_ref.actor.optim.lr=1e-6", "Did you mean train.lr?"),
        ("+trainer.save_freq=5", "Here that is train.checkpoint_every."),
        ("train.temperature=0.7", "Did you mean rollout.temperature or eval.temperature?"),
        ("lora.r=64", "Here that is lora.rank."),
        ("fast_inference=true", "Here that is sampler=vllm."),
        ("max_seq_length=1024", "task.max_prompt_tokens plus rollout.max_new_tokens."),
        ("full_finetuning=true", "Here that is lora=none"),
        ("lora=r64", "set lora.rank."),
        ("lora=8", "set lora.rank."),
        ("entropy=topk64", "Did you mean topk? For other values, set entropy.k."),
        ("task=rows.csv", "task=file, with task.path"),
        ("push_to_hub=true", "To see every key"),
        ("lora_dropout=0.1", "To see every key"),
    ],
)
def test_another_trainers_name_gets_the_key_to_use_here(composer, typed, hint):
    with pytest.raises(BadInput, match=re.escape(hint)):
        composer.check(typed)


def test_each_flag_in_the_manuals_table_leads_to_a_key_of_its_row(composer):
    page = (ROOT / "docs/other-trainers.md").read_text().partition("| Here | TRL")[2]
    rows = re.findall(r"^\| (`.*?) \|(.*)", page, re.M)
    assert len(rows) >= 20
    for here, elsewhere in rows:
        keys = re.findall(r"`([\w.]+)", here)
        # Not a pattern or a suffix, nor the flag that another is divided by.
        for name in re.findall(r"(?<!/ )`([a-z][\w.]*)[`=]", elsewhere):
            assert any(key in composer.key_hint(name) for key in keys), name


def test_each_hint_names_keys_that_exist():
    named = {key for hint in hints._ELSEWHERE for key in re.findall(r"\w+\.\w+", hint)}
    assert len(named) > 30
    assert named <= KEYS.keys()
