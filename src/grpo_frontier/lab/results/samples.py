"""Reading a run's `samples.jsonl`, and choosing the early and the late ones to compare."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from grpo_frontier.records import RunFolder

_OWN_COLUMNS = ("step", "split", "prompt", "completion", "reward", "truncated")


@dataclass(frozen=True)
class Sample:
    step: int
    split: str  # held_out or train
    prompt: str
    completion: str  # with tools, all of its turns
    reward: float | None
    truncated: bool
    extra: dict[str, Any]  # what rewards gave `log_extra`


def read_samples(folder: RunFolder) -> Iterator[Sample]:
    """In the order written. A line that a kill cut short, or that is being written, is left out."""
    if not folder.samples_file.exists():
        return
    with folder.samples_file.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
                if "turns" in row and _are_turns(row["turns"]):
                    row["completion"] = _transcript(row.pop("turns"))
                yield Sample(
                    int(row["step"]),
                    str(row["split"]),
                    _as_text(row["prompt"]),
                    str(row["completion"]),
                    None if row["reward"] is None else float(row["reward"]),
                    bool(row["truncated"]),
                    {name: value for name, value in row.items() if name not in _OWN_COLUMNS},
                )
            except (ValueError, KeyError, TypeError):
                continue


def steps_by_split(folder: RunFolder) -> dict[str, list[int]]:
    """The steps that have samples, less those that a resume went back behind."""
    steps: dict[str, set[int]] = defaultdict(set)
    for sample in read_samples(folder):
        steps[sample.split].add(sample.step)
    events = folder.read_events()[0]
    reached = [event.step or 0 for event in events if event.kind in ("step", "resume")]
    last = reached[-1] if any(event.kind == "resume" for event in events) else float("inf")
    counted = {split: sorted(n for n in found if n <= last) for split, found in steps.items()}
    return {split: found for split, found in counted.items() if found}


def at_steps(folder: RunFolder, split: str, steps: Sequence[int]) -> list[list[Sample]]:
    """Each step's samples. Of a step that a resume made again, the later ones."""
    found: dict[int, list[Sample]] = {step: [] for step in steps}
    once_each = split == "held_out" and not folder.read_spec().eval.only
    previous = None
    for sample in read_samples(folder):
        place = sample.split, sample.step
        if sample.split == split and sample.step in found:
            if place != previous:
                found[sample.step] = []
            found[sample.step].append(sample)
        previous = place
    if once_each:
        return [list({s.prompt: s for s in found[step]}.values()) for step in steps]
    return [found[step] for step in steps]


def side_by_side(columns: Sequence[Sequence[Sample]], split: str) -> list[list[Sample | None]]:
    """Rows with a sample of each step. Held-out prompts recur, so each row is one prompt's."""
    if split != "held_out" or len(columns) == 1:
        return [list(row) for row in zip_longest(*columns)]
    by_prompt = [{sample.prompt: sample for sample in column} for column in columns]
    prompts = dict.fromkeys(prompt for column in by_prompt for prompt in column)
    return [[column.get(prompt) for column in by_prompt] for prompt in prompts]


def _are_turns(value: Any) -> bool:
    """In a run without tools, a reward may have logged a column of that name."""
    return isinstance(value, list) and bool(value) and all(map(_is_turn, value))


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and {"role", "content"} <= item.keys()


def _transcript(turns: list[dict[str, Any]]) -> str:
    if len(turns) == 1:
        return str(turns[0]["content"])
    return "\n".join(
        f"{turn['role']}{f' {name}' if (name := turn.get('name')) else ''}: {turn['content']}"
        for turn in turns
    )


def _as_text(prompt: Any) -> str:
    """A lone question as it is, and a longer chat with its roles."""
    if isinstance(prompt, str):
        return prompt
    if [message["role"] for message in prompt] == ["user"]:
        return _content(prompt[0])
    return "\n".join(f"{message['role']}: {_content(message)}" for message in prompt)


def _content(message: dict[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, str):
        calls = message.get("tool_calls")
        return content + (json.dumps(calls, ensure_ascii=False) if calls else "")
    if isinstance(content, list):
        return "".join(str(p.get("text", p) if isinstance(p, dict) else p) for p in content)
    return json.dumps({k: v for k, v in message.items() if k != "role"}, ensure_ascii=False)
