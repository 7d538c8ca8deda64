"""`grpo-frontier samples`: a run's completions, early beside late."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Group, RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.samples import Sample, at_steps, side_by_side, steps_by_split
from grpo_frontier.lab.results.sweep import is_sweep
from grpo_frontier.records import RunFolder

_NARROWEST = 30  # columns for one step; with less room, steps go one below the other
_LONGEST = 600  # characters of a text, unless it is asked for in full
_NAMES = {"held_out": "held-out", "train": "training"}
_REORDERING = re.compile("[\u202a-\u202e\u2066-\u2069]")  # these would turn the next column around


@dataclass(frozen=True)
class Choice:
    split: str | None
    steps: Sequence[int]
    count: int  # 0 is all
    search: str
    failed: bool
    full: bool


def show_samples(path: Path, choice: Choice) -> int:
    folder = _open(path.expanduser())
    available = steps_by_split(folder)
    status = folder.outcome().status
    if not available:
        raise BadInput(f"The run in {folder.path} has no samples (its status is {status}).")
    split = choice.split or _best_split(available, choice.steps)
    steps = _chosen_steps(available, split, choice.steps)
    rows = side_by_side(at_steps(folder, split, steps), split)
    matching = [row for row in rows if _matches(row, choice)]
    shown = matching[: choice.count or None]

    state = "" if status == "ok" else f" Its status is {status}."
    at = f"step{'s' if len(steps) > 1 else ''} {', '.join(map(str, steps))}"
    terminal.show(_text(f"{_NAMES[split].capitalize()} samples of {folder.path}, at {at}.{state}"))
    for row in shown:
        terminal.show(Group(Rule(style="dim"), *_laid_out(row, steps, choice.full)))
    more = " -n 0 shows all." if len(shown) < len(matching) else ""
    terminal.show(Group(Rule(style="dim"), _text(f"Showing {len(shown)} of {len(rows)}.{more}")))
    return 0


def _open(path: Path) -> RunFolder:
    folder = RunFolder(path.parent if path.is_file() else path)
    if is_sweep(folder.path):
        raise BadInput(f"{path} is a sweep. Name one of the run folders in it.")
    if not folder.spec_file.is_file():
        raise BadInput(f"{path} is not a run folder. Name one, as in outputs/runs/<run>.")
    return folder


def _best_split(available: dict[str, list[int]], steps: Sequence[int]) -> str:
    """Held-out samples pair up, but before a second evaluation only training shows any change."""
    held_out = available.get("held_out", [])
    suits = set(steps) <= set(held_out) if steps else len(held_out) > 1
    return "held_out" if suits or "train" not in available else "train"


def _chosen_steps(available: dict[str, list[int]], split: str, asked: Sequence[int]) -> list[int]:
    if split not in available:
        raise BadInput(f"This run has no {_NAMES[split]} samples. Leave --split out.")
    steps = available[split]
    if missing := [step for step in asked if step not in steps]:
        listed = steps if len(steps) <= 12 else [*steps[:3], "…", steps[-1]]
        raise BadInput(
            f"There are no {_NAMES[split]} samples at step {missing[0]}. "
            f"The steps that have some are {', '.join(map(str, listed))}."
        )
    return list(dict.fromkeys(asked or (steps[0], steps[-1])))


def _matches(row: Sequence[Sample | None], choice: Choice) -> bool:
    samples = [sample for sample in row if sample]
    texts = (text for sample in samples for text in (sample.prompt, sample.completion))
    found = any(choice.search.casefold() in text.casefold() for text in texts)
    return found and not (choice.failed and (samples[-1].reward or 0) >= 1)


def _laid_out(
    row: Sequence[Sample | None], steps: Sequence[int], full: bool
) -> list[RenderableType]:
    prompts = list({sample.prompt for sample in row if sample})
    is_shared = len(prompts) == 1
    above = [_text(_cut(prompts[0], full), "bold")] if is_shared else []
    cells = [_cell(s, step, not is_shared, full) for s, step in zip(row, steps, strict=True)]
    if terminal.console.width < _NARROWEST * len(cells):
        return [*above, *cells]
    grid = Table.grid(padding=(0, 3), expand=True)
    for _ in cells:
        grid.add_column(ratio=1, overflow="fold")
    grid.add_row(*cells)
    return [*above, grid]


def _cell(sample: Sample | None, step: int, with_prompt: bool, full: bool) -> Text:
    if sample is None:
        return _text(f"step {step}: no sample", "dim")
    reward = "no reward" if sample.reward is None else f"reward {sample.reward:.3g}"
    lines = [_text(f"step {step}: {reward}{', cut off' if sample.truncated else ''}", "cyan")]
    if with_prompt:
        lines.append(_text(_cut(sample.prompt, full), "bold"))
    is_blank = not sample.completion.strip()
    lines.append(_text("(empty)", "dim") if is_blank else _text(_cut(sample.completion, full)))
    lines += [_text(_cut(f"{name}: {x}", full), "dim") for name, x in sample.extra.items()]
    return Text("\n", overflow="fold").join(lines)


def _cut(text: str, full: bool) -> str:
    """Both ends stay: a question and an answer usually come last."""
    if full or len(text) <= _LONGEST + 100:
        return text
    gap = f" … ({len(text) - _LONGEST:,} more characters; --full shows them) … "
    return text[: _LONGEST // 2] + gap + text[-_LONGEST // 2 :]


def _text(text: str, style: str = "") -> Text:
    safe = _REORDERING.sub(lambda match: ascii(match[0])[1:-1], terminal.clean(text))
    return Text.styled(safe.expandtabs(4), style)
