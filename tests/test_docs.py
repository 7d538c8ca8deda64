"""The manual says what the product does."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from docs import configuration, metrics
from grpo_frontier.cli import main
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.loader import config_root
from grpo_frontier.records.metrics import METRICS, describe
from tests.models import gradient_of, plain_model, save_tiny
from tests.tensors import relative

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def test_the_table_of_keys_is_current():
    assert configuration.PAGE.read_text() == configuration.page(), "run: make docs"


def test_the_tables_of_metrics_are_current():
    assert metrics.PAGE.read_text() == metrics.page(), "run: make docs"


def test_every_metric_that_the_manual_names_has_a_row():
    prefixes = "|".join({name.partition("/")[0] for name in METRICS if "/" in name})
    text = "".join(page.read_text() for page in PAGES)
    named = set(re.findall(rf"(?<![\w/])(?:{prefixes})/\w+(?:/[\w<>]+)?(?![\w.*/])", text))
    assert len(named) > 50
    assert [name for name in named if not describe(name.removesuffix("_by_step")).name] == []


def test_the_gates_table_lists_the_gated_metrics_under_their_options():
    rows = re.findall(
        r"^\| `--(\w+)` \| [\d.]+ \| (.*?) \|", (ROOT / "docs/tracking.md").read_text(), re.M
    )
    listed = {name: option for option, names in rows for name in re.findall("`(.*?)`", names)}
    assert listed == {name: row.quantity.name for name, row in METRICS.items() if row.gated}


def test_the_architecture_has_a_line_for_each_folder():
    page, source = (ROOT / "docs/architecture.md").read_text(), ROOT / "src/grpo_frontier"
    folders = [file.parent.name for file in source.glob("*/*/__init__.py")]
    assert [name for name in folders if f"`{name}/`" not in page] == []


def test_the_table_of_groups_lists_every_option_with_the_default_first():
    rows = re.findall(r"^\| `(\w+)` \| (`\w+`, .*?) \|", configuration.PAGE.read_text(), re.M)
    listed = {group: re.findall(r"\w+", options) for group, options in rows}
    chosen = Composer.open().config([]).hydra.runtime.choices
    for folder in {file.parent for file in (config_root() / "conf").glob("*/*.yaml")}:
        assert sorted(listed[folder.name]) == sorted(file.stem for file in folder.glob("*.yaml"))
        assert listed[folder.name][0] == chosen[folder.name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


def test_every_command_uses_keys_and_options_that_exist():
    scripts = "".join(block for page in PAGES for block in blocks(page, "bash"))
    commands = re.findall(
        r"(?:python run\.py|grpo-frontier (?:run|preview|eval))(.*)", scripts.replace("\\\n", "")
    )
    assert len(commands) > 20
    composer = Composer.open()
    for command in commands:
        for word in shlex.split(command, comments=True):
            if "=" in word:
                composer.check(word)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_command_that_needs_a_gpu_or_the_hub_says_so(page):
    special = re.compile(r"preset=\S*gpu|task=gsm8k|qwen3|task\.dataset=", re.IGNORECASE)
    for block in blocks(page, "bash"):
        lines = block.replace("\\\n", "").splitlines()
        real = [line for line in lines if not re.search(r" predict |model\.init=random", line)]
        if any(map(special.search, real)):
            assert re.search(r"#.*\bneeds?\b", block), block


def test_the_example_for_another_trainer_gives_the_plain_gradient(tmp_path):
    example = {}
    exec(
        next(b for b in blocks(ROOT / "docs/python.md", "python") if "def grpo_loss" in b), example
    )
    model, generator = plain_model(save_tiny(tmp_path)), torch.Generator().manual_seed(0)
    ids = torch.randint(300, (3, 9), generator=generator)
    places = torch.arange(9)
    completion = (places >= 4) & (places < torch.tensor([[9], [6], [7]]))
    advantages = torch.tensor([1.0, 0.0, -0.5])

    everything = torch.distributions.Categorical(logits=model(ids).logits[:, :-1].double())
    logp, mask = everything.log_prob(ids[:, 1:]), completion[:, 1:]
    old_logp = logp.detach().float() + 0.3 * torch.randn(logp.shape, generator=generator)
    ratio, advantage = (logp - old_logp).exp(), advantages[:, None]
    expected = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)[mask].mean()
    expected.backward()
    wanted = gradient_of(model)

    model.zero_grad()
    loss, entropy = example["grpo_loss"](model, ids, completion, advantages, old_logp)
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-6)
    assert entropy.item() == pytest.approx(everything.entropy()[mask].mean().item(), abs=1e-5)
    assert relative(gradient_of(model), wanted) < 1e-5


def test_the_studys_table_is_what_its_stored_sweep_gives(tmp_path, capsys):
    assert main(["report", str(ROOT / "docs/study"), "--to", str(tmp_path)]) == 0
    answer = capsys.readouterr().out
    rows = re.findall(r"^\|.*?([−+][\d.]+ ± [\d.]+)", (ROOT / "docs/results.md").read_text(), re.M)
    quoted = re.findall(r"[\d.]+ ± [\d.]*\d", (ROOT / "README.md").read_text())
    assert len(rows) == 7
    assert [text for text in rows + quoted if text not in answer] == []
