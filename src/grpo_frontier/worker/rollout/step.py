"""One sampling step, from a fixed input buffer to a fixed output buffer."""

from collections.abc import Sequence

import torch

from grpo_frontier.spec import RolloutSpec
from grpo_frontier.worker.attention import TreeLayout
from grpo_frontier.worker.policy import Policy
from grpo_frontier.worker.prefix_tree import PrefixTree
from grpo_frontier.worker.rollout.cache import KVCache, MaskedTree, StepLayout
from grpo_frontier.worker.rollout.choice import choose
from grpo_frontier.worker.rollout.drafts import Draft
from grpo_frontier.worker.rollout.sizes import Shape


class Step:
    """Owns all the memory that a graph's addresses refer to."""

    def __init__(
        self, policy: Policy, spec: RolloutSpec, slots: int, length: int, tokens: int
    ) -> None:
        self._policy, self._spec, self._slots, self._length = policy, spec, slots, length
        self.cache = KVCache(slots, length, tokens)
        # Rows. By token: id, position, end of its subtree, whether it extends a slot.
        # By slot: the token to sample after, and noise.
        self.inputs = torch.zeros(6, tokens, dtype=torch.long, device=policy.device)
        self.outputs = torch.zeros(slots, 3, dtype=torch.float64, device=policy.device)
        self._blank = torch.zeros(6, tokens, dtype=torch.long)
        self._blank[2] = torch.arange(1, tokens + 1)  # padding attends to itself
        self.inputs.copy_(self._blank)

    def load(self, running: list[Draft], groups: Sequence[list[Draft]], tree: PrefixTree) -> None:
        """Set the inputs: a token for each running draft, then the `tree` of the groups' prompts."""
        count = len(running)
        lasts = [
            count + path[-1] for path, group in zip(tree.paths, groups, strict=True) for _ in group
        ]
        rows = (
            [draft.ids[-1] for draft in running] + tree.tokens,
            [draft.length - 1 for draft in running] + tree.positions,
            [*range(1, count + 1), *(count + end for end in tree.ends)],
            [1] * count,
            [*range(count), *lasts],
            [draft.noise() for group in (running, *groups) for draft in group],
        )
        staged = self._blank.clone()
        for target, values in zip(staged, rows, strict=True):
            target[: len(values)] = torch.tensor(values, dtype=torch.long)
        self.inputs.copy_(staged)

    def run_padded(self, shape: Shape) -> None:
        """Reads nothing but the buffers, the cache and the weights, so it can be captured."""
        _, positions, ends, extends, _, _ = self.inputs[:, : shape.tokens]
        layout = StepLayout(self.cache, positions[: shape.decodes], self._length)
        if shape.prompts:
            layout.prompts, layout.extends = (
                MaskedTree(ends, positions),
                extends[: shape.decodes] > 0,
            )
        self._run(layout, shape.tokens, self._slots if shape.prompts else shape.decodes)

    def run_exact(self, shape: Shape, tree: PrefixTree, span: int, rows: int) -> None:
        layout = StepLayout(self.cache, self.inputs[1, : shape.decodes], span)
        if shape.prompts:
            layout.prompts, layout.prompts_from = (
                TreeLayout(tree, self._policy.device),
                shape.decodes,
            )
        self._run(layout, shape.tokens, rows)

    def _run(self, layout: StepLayout, tokens: int, rows: int) -> None:
        ids, positions, _, _, after, noise = self.inputs
        features = self._policy.run_row(ids[:tokens], positions[:tokens], layout)
        logits = self._policy.logits(features.index_select(0, after[:rows]))
        self.outputs[:rows] = choose(logits, noise[:rows], self._spec)
