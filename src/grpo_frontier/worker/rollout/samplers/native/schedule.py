"""Which requests run in a step, and where in the cache their tokens lie. No model is run here.

All running rows have slots of one length. In a cache that is too small for every row at full
length, the slots start short and many. When the longest row outgrows them they become longer and
fewer, and the shortest rows are paused. A paused row keeps its tokens and loses its slot, so its
keys and values are computed again when it is resumed.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from grpo_frontier.worker.model.prefix_tree import PrefixTree, common_prefix
from grpo_frontier.worker.rollout.samplers.native.cache import CachePartition
from grpo_frontier.worker.rollout.samplers.requests import RequestState

Copies = list[tuple[range, range]]  # places in the cache to read, and those to write


@dataclass(frozen=True)
class Row:
    """Requests with the same tokens so far: one slot, one set of logits, and a draw each."""

    states: list[RequestState]
    group: int
    slot: int = 0  # while it runs, the one that holds its completion

    @property
    def first(self) -> RequestState:
        return self.states[0]

    @property
    def prompt(self) -> list[int]:
        return self.first.request.prompt

    @property
    def sampled(self) -> int:
        return len(self.first.ids)


class Scheduler:
    """Each running request has a slot set aside, so a row can always split when draws differ."""

    def __init__(self, states: Sequence[RequestState], partitions: list[CachePartition]) -> None:
        """`partitions` go from the shortest slots to those of full length."""
        self._partitions, self.partition = partitions, partitions[0]
        self._waiting = deque(Row(group, number) for number, group in enumerate(groups_of(states)))
        self._paused: list[Row] = []  # the longest first
        self.running: list[Row] = []  # by slot
        self.prompt_slots: dict[int, int] = {}  # by group, of the prompts that are cached
        self.moved: list[tuple[int, int]] = []  # by the last `regroup`, from slot to slot

    @property
    def has_work(self) -> bool:
        return bool(self.running or self._paused or self._waiting)

    @property
    def steady(self) -> int:
        """How many steps can follow the next before a row may split, or outgrow its slot."""
        if any(row.states[1:] for row in self.running):
            return 0
        room = self.partition.row_length if self.partition != self._partitions[-1] else 2**62
        return min(
            min(room, row.first.request.max_new_tokens - 1) - row.sampled for row in self.running
        )

    def prompt_places(self, row: Row) -> range:
        return self.partition.of_prompt(self.prompt_slots[row.group], len(row.prompt))

    def resume(self) -> Iterator[tuple[list[int], list[int], int]]:
        """For each row that runs again: its tokens, their places, and how many are cached."""
        while self._paused and (free := self._free_slots([])):
            row = self._paused[0]
            cached = len(row.prompt) if row.group in self.prompt_slots else 0
            if not (cached or self._take_prompt_slot(row, [])):
                return
            rest = row.states[free:]
            self._paused[:1] = [replace(row, states=rest)] if rest else []
            slot, ids = len(self.running), row.first.ids[:-1]  # the last is the next step's input
            self.running.append(Row(row.states[:free], row.group, slot))
            places = [*self.prompt_places(row), *self.partition.of_row(slot, len(ids))]
            yield row.prompt + ids, places, cached

    def admit(self, step_tokens: int, multi_turn: bool) -> list[Row]:
        """New groups, while slots are free and the step stays small. A longer prompt comes alone.

        Later turns all begin with their group's prompt, so there a shared start counts only once.
        """
        prefills: list[Row] = []
        tokens = len(self.running)
        while self._waiting and not self._paused and self._free_slots(prefills) > 0:
            row = self._waiting[0]
            tokens += len(row.prompt)
            if multi_turn and prefills:
                tokens -= common_prefix(prefills[-1].prompt, row.prompt)
            if (prefills and tokens > step_tokens) or not self._take_prompt_slot(row, prefills):
                break
            prefills.append(self._waiting.popleft())
        return prefills

    def place_prompts(self, prefills: list[Row], tree: PrefixTree) -> tuple[list[int], Copies]:
        """Each node's place. One that prompts share goes to the first, and is copied to others."""
        places: dict[int, int] = {}
        copies: Copies = []
        for row, path in zip(prefills, tree.paths, strict=True):
            for node, place in zip(path, self.prompt_places(row), strict=True):
                if (first := places.setdefault(node, place)) != place:
                    copies.append((range(first, first + 1), range(place, place + 1)))
        return [places[node] for node in range(len(tree.tokens))], copies

    def regroup(self, prefills: list[Row]) -> Copies:
        """After a step: drop what is done, split rows that now differ, and fit the rest."""
        rows: dict[tuple[int, int], Row] = {}
        for number, row in enumerate(self.running + prefills):
            for state in (state for state in row.states if not state.done):
                key = number, state.ids[-1]
                rows.setdefault(key, Row([], row.group, number)).states.append(state)
        before = self.partition
        self.partition = self._partition_for([*rows.values(), *self._paused[:1]])
        kept = self._pause_what_does_not_fit(list(rows.values()))
        return self._move_prompts(kept, before) + self._move_rows(kept, before)

    def _free_slots(self, prefills: list[Row]) -> int:
        return self.partition.rows - sum(len(row.states) for row in self.running + prefills)

    def _take_prompt_slot(self, row: Row, prefills: list[Row]) -> bool:
        """The first that no running row needs. Whatever prompt was in it is forgotten."""
        taken = {self.prompt_slots[other.group] for other in self.running + prefills}
        slot = next((slot for slot in range(self.partition.prompts) if slot not in taken), None)
        if slot is not None:
            others = {group: held for group, held in self.prompt_slots.items() if held != slot}
            self.prompt_slots = others | {row.group: slot}
        return slot is not None

    def _partition_for(self, rows: list[Row]) -> CachePartition:
        """Moving the cache takes time, so slots get shorter only for rows that want one."""
        needed = max((row.sampled for row in rows), default=0)
        if needed <= self.partition.row_length and not (self._paused or self._waiting):
            return self.partition
        fitting = (each for each in self._partitions if needed <= each.row_length)
        return next(fitting, self._partitions[-1])  # under a window, full slots are reused in turn

    def _pause_what_does_not_fit(self, rows: list[Row]) -> list[Row]:
        """The longest stay, since they would cost the most to compute again."""
        free, groups, kept = self.partition.rows, set[int](), []
        for row in sorted(rows, key=lambda row: -row.sampled):
            count = free if row.group in groups or len(groups) < self.partition.prompts else 0
            if staying := row.states[:count]:
                kept.append(replace(row, states=staying))
                free -= len(staying)
                groups.add(row.group)
            if leaving := row.states[count:]:
                self._paused.append(Row(leaving, row.group))
        self._paused.sort(key=lambda row: -row.sampled)
        return sorted(kept, key=lambda row: row.slot)

    def _move_prompts(self, rows: list[Row], before: CachePartition) -> Copies:
        if before == self.partition:
            return []
        by_group, old = {row.group: row for row in rows}, self.prompt_slots
        self.prompt_slots = {group: slot for slot, group in enumerate(by_group)}
        return [
            (before.of_prompt(old[group], len(row.prompt)), self.prompt_places(row))
            for group, row in by_group.items()
        ]

    def _move_rows(self, rows: list[Row], before: CachePartition) -> Copies:
        """The running rows take the first slots, and as many as can keep their own."""
        staying = {row.slot: row for row in reversed(rows) if row.slot < len(rows)}
        moving = (row for row in rows if staying.get(row.slot) is not row)
        self.running, self.moved, copies = [], [], []
        for slot in range(len(rows)):
            row = staying.get(slot) or next(moving)
            cached = min(row.sampled - 1, before.row_length)
            copies.append((before.of_row(row.slot, cached), self.partition.of_row(slot, cached)))
            self.running.append(replace(row, slot=slot))
            self.moved += [(row.slot, slot)] if row.slot != slot else []
        return [(source, target) for source, target in copies if source != target]


def groups_of(states: Sequence[RequestState]) -> list[list[RequestState]]:
    return [list(group) for _, group in groupby(states, lambda state: state.request.group)]
