"""Which requests run in a step, and where in the cache their tokens lie. No model is run here."""

from collections import deque
from collections.abc import Sequence
from itertools import groupby

from grpo_frontier.worker.model.prefix_tree import PrefixTree, common_prefix
from grpo_frontier.worker.rollout.samplers.native.cache import CachePartition
from grpo_frontier.worker.rollout.samplers.native.step import Row
from grpo_frontier.worker.rollout.samplers.requests import RequestState

Copies = tuple[list[int], list[int]]  # places in the cache to read, and those to write


def groups_of(states: Sequence[RequestState]) -> deque[list[RequestState]]:
    return deque(list(group) for _, group in groupby(states, lambda state: state.request.group))


def admit(
    waiting: deque[list[RequestState]],
    running: list[Row],
    partition: CachePartition,
    step_tokens: int,
    multi_turn: bool,
) -> list[Row]:
    """Whole groups, while their prompts and requests can have slots and the step stays small.

    Later turns all begin with their group's prompt, so there a shared start counts only once.
    """
    prefills: list[Row] = []
    states, tokens = sum(len(row.states) for row in running), len(running)
    taken = {row.prompt_slot for row in running}
    for slot in (slot for slot in range(partition.prompts) if slot not in taken):
        if not waiting:
            break
        states, tokens = states + len(waiting[0]), tokens + waiting[0][0].length
        if multi_turn and prefills:
            tokens -= common_prefix(prefills[-1].first.request.prompt, waiting[0][0].request.prompt)
        if states > partition.rows or (prefills and tokens > step_tokens):
            break
        prefills.append(Row(waiting.popleft(), slot))
    return prefills


def place_prompts(
    prefills: list[Row], tree: PrefixTree, partition: CachePartition
) -> tuple[list[int], Copies]:
    """Each node's place. One that prompts share goes to the first, and is copied to the others."""
    places: dict[int, int] = {}
    sources, targets = [], []
    for row, path in zip(prefills, tree.paths, strict=True):
        for node, place in zip(path, partition.of_prompt(row.prompt_slot, len(path)), strict=True):
            if places.setdefault(node, place) != place:
                sources.append(places[node])
                targets.append(place)
    return [places[node] for node in range(len(tree.tokens))], (sources, targets)


def regroup(running: list[Row], partition: CachePartition) -> tuple[list[Row], Copies]:
    """Drop what is done, split rows whose requests now differ, and close the slots' gaps."""
    rows: dict[tuple[int, int], Row] = {}
    for slot, row in enumerate(running):
        for state in row.states:
            if not state.done:
                rows.setdefault((slot, state.ids[-1]), Row([], row.prompt_slot)).states.append(
                    state
                )
    placed: dict[int, Row] = {}
    moving = []
    for (slot, _), row in rows.items():
        if slot < len(rows) and slot not in placed:
            placed[slot] = row
        else:
            moving.append((slot, row))
    sources: list[int] = []
    targets: list[int] = []
    gaps = [slot for slot in range(len(rows)) if slot not in placed]
    for gap, (slot, row) in zip(gaps, moving, strict=True):
        placed[gap], cached = row, len(row.first.ids) - 1
        sources += partition.of_row(slot, cached)
        targets += partition.of_row(gap, cached)
    return [placed[slot] for slot in range(len(rows))], (sources, targets)
