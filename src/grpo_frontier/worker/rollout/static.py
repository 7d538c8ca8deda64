"""The tuned sampler: a fixed number of slots, which waiting groups take as they come free.

The host looks at results only between steps, to retire finished rows and admit prompts.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from grpo_frontier.spec import CudaGraphSpec, RunSpec
from grpo_frontier.worker.policy import Policy
from grpo_frontier.worker.prefix_tree import PrefixTree
from grpo_frontier.worker.rollout.drafts import Draft
from grpo_frontier.worker.rollout.graphs import CannotGraph, Capture, CudaCapture, Graphs
from grpo_frontier.worker.rollout.sizes import Shape, plan_shapes
from grpo_frontier.worker.rollout.step import Step


class StaticSampler:
    def __init__(
        self,
        policy: Policy,
        spec: RunSpec,
        slots: int,
        longest_prompt: int,
        notice: Callable[[str], None],
    ) -> None:
        self._policy, self._spec, self._slots, self._notice = policy, spec.rollout, slots, notice
        self._shapes = plan_shapes(spec.cuda_graph, slots)
        mixed = any(shape.prompts for shape in self._shapes)
        self._step_tokens = (spec.cuda_graph if mixed else CudaGraphSpec).max_tokens
        self._longest_prompt = longest_prompt
        self._keep = bool(self._shapes) if self._spec.keep_cache is None else self._spec.keep_cache
        self._step: Step | None = None
        self._graphs: Graphs | None = None
        self._addresses: list[int] = []
        self._counts: Counter[str] = Counter()
        self._captures: dict[str, float] = {"cuda_graph/captured": 0}
        on_cuda = policy.device.type == "cuda"
        self.new_capture: Callable[[], Capture] | None = CudaCapture if on_cuda else None

    @property
    def effective(self) -> dict[str, Any]:
        return {
            "rollout.sampler": "static",
            "rollout.max_sequences": self._slots,
            "rollout.keep_cache": self._keep,
            "cuda_graph.planned": " ".join(map(str, self._shapes)),
            "cuda_graph.captured": self._captures["cuda_graph/captured"],
        }

    @torch.inference_mode()
    def complete(self, groups: Sequence[list[Draft]]) -> None:
        waiting = deque(groups)
        running: list[Draft] = []
        step = self._prepare()
        while waiting or running:
            admitted = self._admit(waiting, len(running))
            tree = PrefixTree.of([group[0].prompt for group in admitted])
            step.load(running, admitted, tree)
            exact = Shape(len(running) + len(tree.tokens), len(admitted), len(running))
            span = max((draft.length for draft in running), default=0)
            self._run(step, exact, tree, span, len(running) + sum(map(len, admitted)))

            for group, path in zip(admitted, tree.paths, strict=True):
                nodes = torch.tensor(path, device=self._policy.device) + exact.decodes
                step.cache.fill(slice(len(running), len(running) + len(group)), nodes)
                running += group
            for draft, row in zip(running, step.outputs.tolist(), strict=False):
                draft.add(*row)
            if all(draft.done for draft in running):
                running.clear()
            for slot in reversed(range(len(running))):
                if running[slot].done:
                    last = running.pop()
                    if slot < len(running):
                        step.cache.move(len(running), slot, last.length - 1)
                        running[slot] = last

    def release(self) -> None:
        if not self._keep:
            self._step = self._graphs = None

    def take_figures(self) -> dict[str, float]:
        counts, self._counts = self._counts, Counter()
        figures = {"cuda_graph/planned": len(self._shapes), **self._captures}
        self._captures.pop("cuda_graph/capture_s", None)
        if counts["tokens"]:
            figures["rollout/padding_share"] = counts["padding"] / counts["tokens"]
        if self._shapes:
            figures |= {f"cuda_graph/steps/{shape}": counts[str(shape)] for shape in self._shapes}
            figures["cuda_graph/eager_fallbacks"] = counts["exact"]
        if self._captures["cuda_graph/captured"]:
            figures["cuda_graph/replays"] = counts["replays"]
        return figures

    def _prepare(self) -> Step:
        if self._step is None:
            length = self._longest_prompt + self._spec.max_new_tokens
            tokens = max(self._step_tokens, self._slots + self._longest_prompt)
            self._step = Step(self._policy, self._spec, self._slots, length, tokens)
        # An optimizer updates weights in place, but ZeRO-3 gathers them somewhere new each time.
        addresses = [weight.data_ptr() for weight in self._policy.parameters()]
        if self._shapes and self.new_capture and (not self._graphs or addresses != self._addresses):
            self._graphs, self._addresses = None, addresses  # free the old pool first
            try:
                self._graphs = graphs = Graphs(self._step, self._shapes, self.new_capture())
            except CannotGraph as reason:
                self._give_up_graphs(reason)
            else:
                self._captures = {
                    "cuda_graph/captured": len(graphs),
                    "cuda_graph/capture_s": graphs.seconds,
                }
                if graphs.pool_mib is not None:
                    self._captures["cuda_graph/pool_mib"] = graphs.pool_mib
        return self._step

    def _admit(self, waiting: deque[list[Draft]], running: int) -> list[list[Draft]]:
        """Whole groups, while slots are free and the step stays small. One may be any length."""
        admitted: list[list[Draft]] = []
        rows = tokens = running
        while waiting:
            rows, tokens = rows + len(waiting[0]), tokens + waiting[0][0].length
            if rows > self._slots or (admitted and tokens > self._step_tokens):
                break
            admitted.append(waiting.popleft())
        return admitted

    def _run(self, step: Step, exact: Shape, tree: PrefixTree, span: int, rows: int) -> None:
        shape = next((shape for shape in self._shapes if shape.holds(exact)), None)
        self._counts.update(
            tokens=(shape or exact).tokens, padding=(shape or exact).tokens - exact.tokens
        )
        self._counts[str(shape or "exact")] += 1
        if shape is None:
            return step.run_exact(exact, tree, span, rows)
        if self._graphs:
            try:
                self._graphs.replay(shape)
                return self._counts.update(replays=1)
            except CannotGraph as reason:
                self._give_up_graphs(reason)
        return step.run_padded(shape)

    def _give_up_graphs(self, reason: CannotGraph) -> None:
        self._graphs = self.new_capture = None
        self._captures = {"cuda_graph/captured": 0}
        self._notice(f"No CUDA graphs are used, because {reason}. The same sizes run eagerly.")
