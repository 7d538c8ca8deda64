"""One sampling step, from a fixed input buffer to a fixed output buffer."""

import torch

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.attention import TreeLayout
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.rollout.samplers.native.buckets import Bucket
from grpo_frontier.worker.rollout.samplers.native.cache import KVCache, MaskedTree, StepLayout
from grpo_frontier.worker.rollout.samplers.requests import RequestState
from grpo_frontier.worker.rollout.samplers.sampling import choose


class Step:
    """Owns all the memory that a graph's addresses refer to.

    A row is the requests with the same tokens so far: one slot, one set of logits, a draw each.
    """

    def __init__(self, policy: Policy, spec: RunSpec, slots: int, length: int, tokens: int) -> None:
        self._policy, self._spec, self._length = policy, spec.rollout, length
        self.cache = KVCache(slots, length, tokens)
        # By token: id, position, end of its subtree, whether it extends a slot.
        # By row: the token to sample after, then the noise of each draw.
        self._blank = torch.zeros(5 + spec.train.group_size, tokens, dtype=torch.long)
        self._blank[2] = torch.arange(1, tokens + 1)  # padding attends to itself
        self.inputs = self._blank.to(policy.device, copy=True)
        self.sharpness = self.inputs.new_ones(slots, 1, dtype=torch.float32)
        self.outputs = self.inputs.new_zeros(slots, spec.train.group_size, 3, dtype=torch.float64)

    def load(
        self,
        running: list[list[RequestState]],
        prefills: list[list[RequestState]],
        tree: PrefixTree,
    ) -> None:
        """Inputs: a token for each running row, then the `tree` of the prompts to prefill."""
        count, draws = len(running), self.outputs.shape[1]
        lines = (
            [row[0].ids[-1] for row in running] + tree.tokens,
            [row[0].length - 1 for row in running] + tree.positions,
            [*range(1, count + 1), *(count + end for end in tree.ends)],
            [1] * count,
            [*range(count), *(count + path[-1] for path in tree.paths)],
        )
        noise = [[d.noise() for d in row] + [0] * (draws - len(row)) for row in running + prefills]
        staged = self._blank.clone()
        for target, values in zip(staged, lines, strict=False):
            target[: len(values)] = torch.tensor(values, dtype=torch.long)
        staged[5:, : len(noise)] = torch.tensor(noise).T
        self.inputs.copy_(staged)
        factors = [[row[0].sharpness(self._spec)] for row in running + prefills]
        self.sharpness[: len(factors)].copy_(torch.tensor(factors))

    def run_padded(self, bucket: Bucket) -> None:
        """Reads nothing but the buffers, the cache and the weights, so it can be captured."""
        _, positions, ends, extends = self.inputs[:4, : bucket.tokens]
        layout = StepLayout(self.cache, positions[: bucket.decodes], self._length)
        if bucket.prefills:
            layout.prompts = MaskedTree(ends, positions)
            layout.extends = extends[: bucket.decodes] > 0
        self._run(layout, bucket)

    def run_exact(self, bucket: Bucket, tree: PrefixTree, span: int) -> None:
        layout = StepLayout(self.cache, self.inputs[1, : bucket.decodes], span)
        if bucket.prefills:
            layout.prompts = TreeLayout(tree, self._policy.device)
            layout.prompts_from = bucket.decodes
        self._run(layout, bucket)

    def _run(self, layout: StepLayout, bucket: Bucket) -> None:
        rows = bucket.decodes + bucket.prefills
        ids, positions = self.inputs[:2, : bucket.tokens]
        features = self._policy.run_row(ids, positions, layout)
        logits = self._policy.logits(features.index_select(0, self.inputs[4, :rows]))
        noise = self.inputs[5:, :rows].T.contiguous()
        self.outputs[:rows] = choose(logits, noise, self._spec, self.sharpness[:rows])
