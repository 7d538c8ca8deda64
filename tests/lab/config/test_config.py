import pytest
import yaml
from hydra import compose, initialize_config_dir

from grpo_frontier import __version__
from grpo_frontier.lab.config.composer import Composer, plain_data, resolved
from grpo_frontier.lab.config.loader import config_root
from grpo_frontier.lab.config.overrides import KEYS, literal
from grpo_frontier.spec import RunSpec, flatten
from grpo_frontier.spec.fields import nested
from tests.lab.harness import finished

CONF = config_root() / "conf"
OPTIONS = sorted(f"{file.parent.name}={file.stem}" for file in CONF.glob("*/*.yaml"))


@pytest.fixture(scope="module")
def composer():
    return Composer.open()


def by_hydra_alone(overrides):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        data = plain_data(compose("config", overrides), resolve=False)
    return RunSpec.from_dict(nested(resolved(flatten(data))))


@pytest.mark.parametrize("option", OPTIONS)
def test_every_shipped_option_composes_to_a_valid_spec(composer, option):
    needs = {"task=file": ["task.path=rows.jsonl"], "offload=layers": ["lora=r16"]}
    spec = composer.spec([option, *needs.get(option, [])])
    group, name = option.split("=")
    if group in ("model", "lora", "preset"):
        assert (spec == composer.spec([])) == (name in ("smollm2_135m", "none"))
    else:
        assert getattr(spec, group).name == ("none" if name == "by_device" else name)


def test_plain_keys_laid_over_a_composition_give_what_hydra_gives(composer):
    overrides = [
        "entropy.k=64",
        "entropy=topk",
        "preset=lean",
        "train.micro_batch_tokens=99",
        "train.lr=1",
        "task.system_prompt=2024",
        "rollout.stop=[END,7]",
        "budget.host_gib=2",
    ]
    assert composer.spec(overrides) == by_hydra_alone(overrides)


def test_each_caller_gets_a_config_of_its_own(composer):
    composer.config([]).hydra.sweeper.n_trials = 7
    assert composer.config([]).hydra.sweeper.n_trials is None


def test_an_interpolation_sees_the_overridden_value(composer):
    assert composer.spec(["head.k=${entropy.k}", "entropy.k=7"]).head.k == 7


@pytest.mark.parametrize(
    "text", ["a/b.c", "null", "true", "1e5", "007", "", 'it\'s, "so" \\', "${HOME}", "ä\nb", "[x]"]
)
def test_any_text_survives_being_written_as_an_override(composer, text):
    assert composer.spec([f"task.system_prompt={literal(text)}"]).task.system_prompt == text


def test_a_users_config_becomes_overrides_that_stand_alone(tmp_path, composer):
    file = tmp_path / "mine.yaml"
    file.write_text(
        "defaults: [config, {override head: sparse}, _self_]\nrollout: {stop: ['a, b']}"
    )
    mine = Composer.open(str(file))
    spec = mine.spec(["entropy=topk"])
    assert (spec.head.name, spec.rollout.stop) == ("sparse", ["a, b"])
    assert composer.spec(mine.on_base(["entropy=topk"])) == spec


def test_an_option_that_a_users_config_chooses_is_named_in_place_of_its_keys(tmp_path):
    file = tmp_path / "mine.yaml"
    chosen = "{override task: file}, {override preset: lean}"
    file.write_text(f"defaults: [config, {chosen}, _self_]\ntask: {{path: a.csv}}")
    overrides = Composer.open(str(file)).on_base(["seed=1"])
    assert overrides == ["task=file", "preset=lean", "seed=1", "task.path=a.csv"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train.stepz=3", "Unknown key train.stepz. Did you mean train.steps?"),
        ("+train.stepz=3", "Did you mean train.steps?"),
        ("steps=3", "Did you mean train.steps?"),
        ("entropy=top_k", "Did you mean topk?"),
        ("lora=null", "lora=null is not a valid choice"),
        ("model=Qwen/Qwen3-4B", "set model.name"),
        ("train.steps=0", "train.steps=0 must be at least 1"),
        ("train.steps=many", "must be a whole number"),
        ("train.lr=nan", "must be a number"),
        ("train.group_size=1", "at least 2"),
        ("train.steps", "Write key=value"),
        ("train=3", "train holds several keys"),
        ("train={stepz:3}", "stepz"),
        ("seed=${nothing}", "nothing"),
        ("entropy=exact,topk", "Add -m"),
        ("task=gsm8k task.path=absent.jsonl", "task.path names absent.jsonl, which does not exist"),
        ("task.rewards=[absent.py:score]", "task.rewards names absent.py"),
        ("model.name=./absent", "model.name names ./absent"),
        ("resume=absent", "not a run folder"),
        ("offload.name=disk", "Use offload=disk"),
        ("algo.name=gspo", "Use algo=gspo"),
        ("~train.lr", "No key can be deleted"),
        ("-m task=arithmetic,file", "task=file needs rows"),
        ("-m task.rewards=[length_penalty] task.free_tokens=8,16", "nothing to penalise"),
        ("-cn fitt", "Did you mean fit?"),
        ("-cd absent", "not a folder"),
        ("-m entropy=topk entropy.k=64,256,-1", "entropy.k=-1 must be at least 0"),
        ("-m head=fused,ful", "Did you mean full?"),
        ("-m offload=none,disk train.processes=1,2", "With offload=disk train.processes=2"),
        ("-m train.lr=interval(0,1)", "A grid cannot cover"),
        ("-m seed=range(0,100000)", "100,000 combinations"),
        ("-m seed=range(3,3)", "holds no value"),
        ("-m seed=0,1 train.steps=many", "must be a whole number"),
        ("-m seed=0,1 train.processes=many hydra.sweeper.sampler=random", "must be a whole number"),
        ("-m output_dir=a,b", "cannot be swept"),
        ("-m report_to=[wandb],[]", "cannot be swept"),
        ("-m hydra.sweeper.parallel=1,2", "cannot be swept"),
        ("-m seed=0,1 hydra.sweeper.samplr=tpe", "Did you mean sampler?"),
        ("-m seed=0,1 hydra/launcher=slurm", "submitit_slurm"),
        ("-m head=fused,full hydra.sweeper.sampler=tpe", "hydra.sweeper.minimize"),
        ("-cn frontier hydra.sweeper.constraints=[oops]", "Cannot read the constraint"),
        ("-cn frontier head.k=64,0", "head.k=0 must be at least 1"),
        ("-cn frontier train.lr=tag(log,interval(0,1))", "not a usable sweep"),
        ("-cn fit head=fused,full", "Give head one value"),
    ],
)
def test_bad_input_gets_one_message_before_anything_is_made(make_lab, words, cause):
    lab = make_lab(store=False)
    done = lab.run(*words.split())
    assert (done.code, done.out) == (2, "")
    assert cause in done.err
    assert done.err.count("\n") == 1
    assert list(lab.path.iterdir()) == []


def test_a_users_file_is_read_again_by_each_command_in_a_process(tmp_path):
    (tmp_path / "preset").mkdir()
    for seed in (1, 2):
        (tmp_path / "preset" / "mine.yaml").write_text(f"# @package _global_\nseed: {seed}")
        assert Composer.open(config_dir=tmp_path).spec(["preset=mine"]).seed == seed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: [1", "mine.yaml"),
        ("lora: r16", "under `defaults`"),
        ("train: {learning_rate: 1}", "Here that is train.lr"),
        ("train: {steps: 1.5}", "train.steps=1.5 must be a whole number"),
        ("task: {system_prompt: no}", "must be text"),
    ],
)
def test_a_mistake_in_a_users_file_is_named(bare_lab, text, cause):
    (bare_lab.path / "mine.yaml").write_text(f"defaults: [config, _self_]\n{text}\n")
    done = bare_lab.run("-cn", "mine.yaml")
    assert (done.code, cause in done.err) == (2, True), done.err


@pytest.mark.parametrize(
    ("file", "words", "fix"),
    [
        ("mine.yaml", "-cn mine.yaml", "defaults: [config, _self_]"),
        ("config.yaml", "-cn config.yaml", "Rename it"),
        ("head/full.yaml", "-cd .", "Rename it"),
    ],
)
def test_a_users_file_that_would_not_take_effect_is_refused(lab, file, words, fix):
    (lab.path / file).parent.mkdir(exist_ok=True)
    (lab.path / file).write_text("seed: 7")
    done = lab.run(*words.split())
    assert done.code == 2
    assert fix in done.err


def test_an_output_folder_that_cannot_be_made_is_named(lab):
    (lab.path / "taken").write_text("a file")
    done = lab.run("output_dir=taken")
    assert done.code == 1
    assert "taken" in done.err


def test_cfg_prints_every_key_with_the_overrides_applied(lab):
    done = lab.run("train.steps=7", "--cfg", "job")
    printed = flatten(yaml.safe_load(done.out))
    assert (printed.keys(), printed["train.steps"]) == (KEYS.keys(), 7)


def test_help_lists_the_groups_and_sweeps_and_version_prints(lab):
    helping, versioning = lab.spawn("--help"), lab.spawn("--version")
    text = finished(helping).out
    assert "chunked, full, fused, sparse" in text
    sweeps = text.partition("sweeps, for -cn:\n")[2].partition("\n\n")[0]
    assert {line.split()[0] for line in sweeps.splitlines()} == {
        file.stem for file in (config_root() / "sweeps").iterdir()
    }
    assert finished(versioning).out == f"grpo-frontier {__version__}\n"


def test_a_mistyped_command_gets_a_suggestion(lab):
    assert "Did you mean gate?" in lab.call("gat").err
