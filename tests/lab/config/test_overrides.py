"""What people type after `key=`, and the commands that are printed for them."""

import subprocess

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.overrides import written
from grpo_frontier.lab.config.space import as_overrides, split
from grpo_frontier.lab.console import terminal
from grpo_frontier.spec import flatten


@pytest.fixture(scope="module")
def composer():
    return Composer.open()


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        (r'rollout.stop=["\n"]', ["\n"]),
        (r"rollout.stop=[\n]", ["\n"]),  # the same, once a shell has taken the quotes
        (r"rollout.stop=['\n\nQuestion:', \r\n, \t]", ["\n\nQuestion:", "\r\n", "\t"]),
        (r"rollout.stop=['\\neq', '\boxed', 'a\\b']", [r"\neq", r"\boxed", r"a\\b"]),
        ("rollout.stop=[</answer>]", ["</answer>"]),
        (
            "rollout.stop=[<|im_end|>, ###,'a, b',END,。]",
            ["<|im_end|>", "###", "a, b", "END", "。"],
        ),
        (r"rollout.stop=[</answer>\n,}]", ["</answer>\n", "}"]),
        ("rollout.stop=['<a>',it's]", ["<a>", "it's"]),
        ("task.rewards=[récompense.py:f,number]", ["récompense.py:f", "number"]),
        ("task.path=données.csv", "données.csv"),
        ("task.path=数据/训练 (1).jsonl", "数据/训练 (1).jsonl"),
        ("task.path=~/l'été.csv", "~/l'été.csv"),
        ("task.path=date=2024/part#1.parquet", "date=2024/part#1.parquet"),
        ("task.path=${output_dir}/é.csv", "outputs/é.csv"),
        (r"task.path=C:\new\table.csv", r"C:\new\table.csv"),
        (r"task.path=C:\données\new.csv", r"C:\données\new.csv"),
        ("task.split=train[:100]", "train[:100]"),
        ("task.subset=2024.10", "2024.10"),
        ("rollout.stop=[1.10, 1e3,12,'x, 1.10']", ["1.10", "1e3", "12", "x, 1.10"]),
        (r"task.system_prompt=a\,1.10", "a,1.10"),
        ("model.revision=12e4567", "12e4567"),
        ("task.delimiter=;", ";"),
        ("task.delimiter=,", ","),
        (r"task.system_prompt=If a \neq b, use \boxed{}!", r"If a \neq b, use \boxed{}!"),
        (r"task.system_prompt='\neq \times \right)'", r"\neq \times \right)"),
        ("task.system_prompt=[INST] Be brief (very)", "[INST] Be brief (very)"),
        ("task.chat_template={{ a|f(1,2) }}", "{{ a|f(1,2) }}"),
    ],
)
def test_a_value_means_what_was_typed(composer, typed, value):
    assert composer.values([typed])[typed.partition("=")[0]] == value


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("task.path=été.csv,hiver.csv", ["été.csv", "hiver.csv"]),
        ("task.path=choice(é 1.csv, è.csv)", ["é 1.csv", "è.csv"]),
        (r"rollout.stop=[</a>],[\n,<b>],[]", [["</a>"], ["\n", "<b>"], []]),
        ("rollout.stop=choice([</a>],[<b>,c])", [["</a>"], ["<b>", "c"]]),
        ("task.subset=choice('null','007')", ["null", "007"]),
        ("task.subset=2024.10,2024.1,INF", ["2024.10", "2024.1", "INF"]),
        ("model.revision=choice(12e4567, 1_000, é)", ["12e4567", "1_000", "é"]),
        ("rollout.stop=[1.10],[1.1,2.50]", [["1.10"], ["1.1", "2.50"]]),
        (r"rollout.stop=['\\n'],[\n]", [[r"\n"], ["\n"]]),
    ],
)
def test_a_sweep_takes_such_values_too(composer, typed, values):
    _, (swept,) = split([typed], composer.loader)
    points = [as_overrides({swept.key: value}) for value in swept.values]
    assert [composer.values(point)[swept.key] for point in points] == values


@pytest.mark.parametrize(
    "typed", ["rollout.stop=[a", "task.system_prompt='a", "seed=range(0,", "task.path=choice(é"]
)
def test_what_is_left_open_is_refused_and_not_taken_for_text(composer, typed):
    with pytest.raises(BadInput, match="Close each quote and bracket"):
        composer.values([typed])


def test_a_yaml_file_keeps_yamls_own_escapes(tmp_path, composer):
    stop = ["\n", r"\n", "\r\t"]
    file = tmp_path / "mine.yaml"
    file.write_text(yaml.safe_dump({"defaults": ["config", "_self_"], "rollout": {"stop": stop}}))
    assert composer.spec(Composer.open(str(file)).on_base([])).rollout.stop == stop


PIECES = [*"\\'\"$`!,=[]{}() \t\n\r\x1b#~*é数ntr0.", "${", "${seed}", "null", "1e5", "true", "???"]
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join) | st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1, max_size=8
)
SETTINGS = st.fixed_dictionaries(
    {"rollout.stop": st.lists(TEXT, max_size=3), "task.system_prompt": st.none() | TEXT},
    optional={
        "output_dir": TEXT,
        "lora.targets": st.lists(TEXT, max_size=2),
        "task.chat_template_kwargs": st.dictionaries(TEXT, TEXT | st.booleans(), max_size=2),
        "train.lr": st.floats(0, 1e20),
        "seed": st.integers(0, 2**32 - 1),
        "budget.minutes": st.none() | st.floats(1e-9, 1e9),
        "rollout.keep_cache": st.none() | st.booleans(),
    },
)


def test_a_command_spells_out_half_a_surrogate_pair_and_a_byte_that_is_no_text():
    assert terminal.command("run", "a\ud83d\udcff").endswith(r" $'a\355\240\275\377'")


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(SETTINGS)
@example({"rollout.stop": ["\\", "a"], "task.system_prompt": "\\${seed}"})
@example({"rollout.stop": ["\\\n", "\\n"], "task.system_prompt": "a\tb \nc\r\n"})
def test_a_printed_command_composes_to_the_spec_that_it_came_from(composer, changes):
    spec = composer.spec([]).with_values(changes)
    overrides = composer.on_base([written(key, value) for key, value in changes.items()])
    with terminal.console.capture() as screen:
        terminal.say(terminal.command("run", *overrides))
    shell = subprocess.run(["bash", "-c", f"printf '%s\\0' {screen.get()}"], capture_output=True)
    _, _, *words, _ = shell.stdout.decode().split("\0")
    assert flatten(composer.spec(words).to_dict()) == flatten(spec.to_dict())
