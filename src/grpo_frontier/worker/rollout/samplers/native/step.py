"""One sampling step, from a fixed input buffer to a fixed output buffer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from grpo_frontier.ops.transfer import send
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.model.attention import Layout
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.rollout.samplers.native.buckets import Bucket, span_bucket
from grpo_frontier.worker.rollout.samplers.native.cache import CachePartition, KVCache
from grpo_frontier.worker.rollout.samplers.native.kernels import ChooseKernel
from grpo_frontier.worker.rollout.samplers.native.layout import (
    Decoding,
    MaskedTree,
    PrefillLayout,
    StepLayout,
)
from grpo_frontier.worker.rollout.samplers.native.schedule import Row, Scheduler
from grpo_frontier.worker.rollout.samplers.native.states import RecurrentStates
from grpo_frontier.worker.rollout.samplers.sampling import choose

_SEEN_LOGITS = 256  # of each row, by which a graph is compared with the eager step


@dataclass(frozen=True)
class Shape:
    """All that decides the shapes in a step, and so which graph can take it."""

    bucket: Bucket
    partition: CachePartition
    row_span: int
    prompt_span: int
    grid: tuple[int, int]  # the prompts that are read, and the most rows that one has
    top_p: float  # a graph holds it as a constant

    def padded_to(self, bucket: Bucket) -> "Shape":
        partition = self.partition
        decodes = min(bucket.decodes, partition.rows)  # each reads a slot, even as padding
        return replace(
            self,
            bucket=Bucket(bucket.tokens if bucket.prefills else decodes, bucket.prefills, decodes),
            row_span=span_bucket(self.row_span, partition.row_length),
            prompt_span=span_bucket(self.prompt_span, partition.prompt_length),
            grid=(partition.prompts, partition.group_size),
        )


class _Line(IntEnum):
    """Of the input buffer. `Decoding` says what its fields mean."""

    ID = 0  # this and the next four are by token
    POSITION = 1
    END = 2  # of its subtree
    PLACE = 3
    EXTENDS = 4
    LENGTH = 5
    PROMPT_OF = 6
    MEMBER_OF = 7
    MEMBERS = 8
    PROMPT_LENGTH = 9
    LAST = 10  # by row: the token to sample after
    NOISE = 11  # by row, and a line for each draw


class Step:
    """Owns all the memory that a graph's addresses refer to."""

    def __init__(
        self,
        policy: Policy,
        spec: RunSpec,
        slots: int,
        cache_tokens: int,
        step_tokens: int,
        choose_kernel: ChooseKernel,
    ) -> None:
        self._choose_kernel = choose_kernel
        self._policy, self._spec, draws = policy, spec.rollout, spec.train.group_size
        self.cache = KVCache(cache_tokens, spec.rollout.cache_dtype)
        self.states = RecurrentStates(slots)
        width = max(step_tokens, 2 * (slots + draws))
        # Padding attends to itself, or to one token of the cache, and is stored nowhere.
        self._blank = torch.zeros(_Line.NOISE + draws, width, dtype=torch.long)
        self._blank[_Line.END] = torch.arange(1, width + 1)
        self._blank[_Line.PLACE] = self.cache.discard
        self._blank[[_Line.LENGTH, _Line.PROMPT_LENGTH]] = 1
        self.inputs = self._blank.to(policy.device, copy=True)
        self.inverse_temperature = self.inputs.new_ones(slots, 1, dtype=torch.float32)
        self.outputs = self.inputs.new_zeros(slots, draws, 3, dtype=torch.float64)
        self.some_logits = self.inputs.new_zeros(slots, _SEEN_LOGITS, dtype=torch.float32)

    def load(
        self,
        scheduler: Scheduler,
        prefills: list[Row],
        tree: PrefixTree,
        slot_mapping: list[int],
        unread: int = 0,
    ) -> Shape:
        """A token for each running row, then the `tree` of new prompts, at `slot_mapping`.

        The rows are `unread` steps further than the host knows, so their tokens are in `outputs`.
        """
        partition, running = scheduler.partition, scheduler.running
        prompt_of = [scheduler.prompt_slots[row.group] for row in running]
        count, draws, rows = len(running), self.outputs.shape[1], running + prefills
        lengths = [min(row.sampled + unread, partition.row_length) for row in running]
        members, member_of = [0] * (partition.prompts * partition.group_size), []
        prompt_lengths, sizes = [1] * partition.prompts, Counter[int]()
        for row, slot in zip(running, prompt_of, strict=True):
            member_of.append(sizes[slot])
            sizes[slot] += 1
            members[slot * partition.group_size + member_of[-1]] = row.slot
            prompt_lengths[slot] = len(row.prompt)
        lines = {
            _Line.ID: [row.first.ids[-1] for row in running] + tree.tokens,
            _Line.POSITION: [row.first.length + unread - 1 for row in running] + tree.positions,
            _Line.END: [*range(1, count + 1), *(count + end for end in tree.ends)],
            _Line.PLACE: [partition.of_newest(row.slot, row.sampled + unread) for row in running]
            + slot_mapping,
            _Line.EXTENDS: [1] * count,
            _Line.LENGTH: lengths,
            _Line.PROMPT_OF: prompt_of,
            _Line.MEMBER_OF: member_of,
            _Line.MEMBERS: members,
            _Line.PROMPT_LENGTH: prompt_lengths,
            _Line.LAST: [*range(count), *(count + path[-1] for path in tree.paths)],
        }
        noise = [[s.noise() for s in row.states] + [0] * (draws - len(row.states)) for row in rows]
        staged = self._blank.numpy().copy()
        for line, values in lines.items():
            staged[line, : len(values)] = values
        staged[_Line.NOISE :, : len(rows)].T[:] = noise
        self.inputs.copy_(send(torch.from_numpy(staged), self.inputs.device))
        if unread:
            self.inputs[_Line.ID, :count] = self.outputs[:count, 0, 0]
        factors = [[row.first.inverse_temperature(self._spec)] for row in rows]
        self.inverse_temperature[: len(rows)].copy_(send(torch.tensor(factors), self.inputs.device))

        bucket = Bucket(count + len(tree.tokens), len(prefills), count)
        grid = max(sizes, default=-1) + 1, max(sizes.values(), default=0)
        top_p = rows[0].first.request.top_p_under(self._spec)
        return Shape(bucket, partition, max(lengths, default=0), max(prompt_lengths), grid, top_p)

    def run_padded(self, shape: Shape) -> None:
        """Reads nothing but the buffers, the cache and the weights, so it can be captured."""
        bucket, lines = shape.bucket, self.inputs[:, : shape.bucket.tokens]
        layout = self._layout(shape)
        if bucket.prefills:
            layout.prompts = MaskedTree(lines[_Line.END], lines[_Line.POSITION])
            layout.extends = lines[_Line.EXTENDS, : bucket.decodes] > 0
        logits = self._run(layout, shape)[:, :_SEEN_LOGITS]
        self.some_logits[: len(logits), : logits.shape[1]] = logits

    def run_exact(self, shape: Shape, tree: PrefixTree) -> None:
        prompts = self._policy.layout_of(tree) if shape.bucket.prefills else None
        layout = self._layout(shape, prompts, shape.bucket.decodes)
        if self._policy.is_hybrid:
            paths = (torch.tensor(path) + shape.bucket.decodes for path in tree.paths)
            layout.paths = [send(path, self._policy.device) for path in paths]
        self._run(layout, shape)

    def prefill(
        self, ids: list[int], places: Sequence[int], slot: int, start: int, stop: int
    ) -> Tensor:
        """Cache those tokens of one sequence, after the earlier ones. Gives the last's features."""
        device = self._policy.device
        tokens = send(torch.tensor([ids[start:stop], range(start, stop)]), device)
        so_far = send(torch.tensor(places[:stop]), device)
        layout = PrefillLayout(self.cache, self.states, slot, so_far)
        return self._policy.run_row(tokens[0], tokens[1], layout)[-1:].clone()

    def draw(self, row: Row, features: Tensor) -> None:
        """As a step would for its first row."""
        noise = send(torch.tensor([[state.noise() for state in row.states]]), features.device)
        logits, factor = self._policy.logits(features), row.first.inverse_temperature(self._spec)
        top_k, top_p = self._spec.top_k, row.first.request.top_p_under(self._spec)
        self.outputs[:1, : len(row.states)] = choose(logits, noise, top_k, top_p, factor)

    def _layout(self, shape: Shape, prompts: Layout | None = None, start: int = 0) -> StepLayout:
        slot_mapping, decoding = self.inputs[_Line.PLACE, : shape.bucket.tokens], None
        if shape.bucket.decodes:
            by_row, (count, size) = self.inputs[:, : shape.bucket.decodes], shape.grid
            members = self.inputs[_Line.MEMBERS, : count * shape.partition.group_size]
            decoding = Decoding(
                self._choose_kernel,
                shape.partition,
                shape.row_span,
                shape.prompt_span,
                wraps=sizing.has_window(self._spec),
                places=by_row[_Line.PLACE],
                positions=by_row[_Line.POSITION],
                lengths=by_row[_Line.LENGTH],
                prompt_of=by_row[_Line.PROMPT_OF],
                member_of=by_row[_Line.MEMBER_OF],
                members=members.view(count, -1)[:, :size],
                prompt_lengths=self.inputs[_Line.PROMPT_LENGTH, :count],
            )
        return StepLayout(self.cache, self.states, slot_mapping, decoding, prompts, start)

    def _run(self, layout: StepLayout, shape: Shape) -> Tensor:
        bucket, top_k = shape.bucket, self._spec.top_k
        rows, lines = bucket.decodes + bucket.prefills, self.inputs[:, : bucket.tokens]
        features = self._policy.run_row(lines[_Line.ID], lines[_Line.POSITION], layout)
        if bucket.prefills:
            features = features.index_select(0, self.inputs[_Line.LAST, :rows])
        logits, noise = self._policy.logits(features), self.inputs[_Line.NOISE :, :rows].T
        self.outputs[:rows] = choose(
            logits, noise.contiguous(), top_k, shape.top_p, self.inverse_temperature[:rows]
        )
        return logits
