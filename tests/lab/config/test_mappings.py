"""`task.chat_template_kwargs`, the setting that is a mapping."""

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.lab.report import hparams
from grpo_frontier.lab.runs.resume import Resumption
from grpo_frontier.lab.sweep.planning import make_plan
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec

KEY = "task.chat_template_kwargs"
OFF, ON = {"enable_thinking": False}, {"enable_thinking": True}


@pytest.fixture(scope="module")
def composer():
    return Composer.open()


@pytest.mark.parametrize("plus", ["", "+", "++"])
@pytest.mark.parametrize(
    "text", [".enable_thinking=false", "={enable_thinking:false}", '={"enable_thinking": false}']
)
def test_each_way_of_typing_it_gives_one_run(composer, plus, text):
    spec = composer.spec([f"{plus}{KEY}{text}"])
    assert spec == composer.spec([]).with_values({KEY: OFF})
    assert spec.hash() != RunSpec().hash()


def test_overrides_add_to_a_yaml_file_and_a_printed_command_carries_both(composer, tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text(
        "defaults: [config, _self_]\ntask: {chat_template_kwargs: {enable_thinking: false, n: 1}}"
    )
    mine, overrides = Composer.open(str(file)), [f"{KEY}.n=${{seed}}", f"{KEY}={{a:{{b:c}}}}"]
    spec = mine.spec(overrides)
    assert spec.task.chat_template_kwargs == OFF | {"n": 0, "a": {"b": "c"}}
    assert composer.spec(mine.on_base(overrides)) == spec
    assert mine.spec([f"{KEY}={{}}"]) == composer.spec([])


@pytest.mark.parametrize(
    "value", [{}, OFF, {"a": "false", "b": None, "c": [1.5, "x, y"]}, {"a b": [{"it's": "${x}\\"}]}]
)
def test_any_mapping_survives_being_written_as_an_override(composer, value):
    assert composer.spec([f"{KEY}={literal(value)}"]).task.chat_template_kwargs == value


@pytest.mark.parametrize(
    ("params", "arguments"),
    [
        ({}, [f"{KEY}.enable_thinking=false,true"]),
        ({}, [f"+{KEY}.enable_thinking=false,true"]),
        ({}, [f"{KEY}={{enable_thinking:false}},{{enable_thinking:true}}"]),
        ({"task": {"chat_template_kwargs": {"enable_thinking": "false,true"}}}, []),
    ],
)
def test_a_sweep_runs_each_value_and_the_report_tells_them_apart(composer, params, arguments):
    settings = SweepSettings.from_dict({"params": params})
    plan = make_plan(composer, settings, [f"{KEY}={{a:1}}", f"{KEY}={{b:2}}", *arguments])
    specs = [composer.spec(plan.command(point)) for point in plan.grid.values()]
    assert [s.task.chat_template_kwargs for s in specs] == [{"a": 1, "b": 2} | x for x in (OFF, ON)]
    assert hparams.varying([hparams.values_of(spec) for spec in specs], set()) == [KEY]


def test_a_resume_keeps_it_and_refuses_another(composer, tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_spec(RunSpec().with_values({KEY: OFF}))
    folder.emit("checkpoint", 1)
    folder.checkpoints_dir.mkdir()
    for overrides in ([], [f"{KEY}.enable_thinking=false"]):
        resumption = Resumption.check(tmp_path, composer, overrides)
        resumption.claim.close()
        assert resumption.spec.task.chat_template_kwargs == OFF
    with pytest.raises(BadInput, match=r"it was \{enable_thinking:false\}"):
        Resumption.check(tmp_path, composer, [f"{KEY}.enable_thinking=true"])


@pytest.mark.parametrize("text", ["=false", "=[a]", "='{a'", ".a=nan"])
def test_what_is_no_mapping_of_plain_values_is_refused(composer, text):
    with pytest.raises(BadInput, match=KEY):
        composer.spec([KEY + text])
