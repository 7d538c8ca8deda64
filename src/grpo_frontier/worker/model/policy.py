"""The model as the trainer sees it: a backbone that gives features, and a head that scores them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo_frontier.ops import TokenStats, head_loss, token_stats
from grpo_frontier.ops.entropy import Estimator
from grpo_frontier.ops.head import backend
from grpo_frontier.ops.heads import HeadOptions, logit_stats
from grpo_frontier.ops.logit_transform import LogitTransform
from grpo_frontier.ops.objective import Objective
from grpo_frontier.ops.transfer import send
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.model import mixers
from grpo_frontier.worker.model.attention import Layout
from grpo_frontier.worker.model.chunks import Chunk, chunks_of
from grpo_frontier.worker.model.fused_layers import FusedLayers
from grpo_frontier.worker.model.placement import Placement
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.model.split import in_chunks, recomputed
from grpo_frontier.worker.model.tree_layout import TreeLayout, varlen_works
from grpo_frontier.worker.types import MicroBatch

# Where an engine sums a weight's gradient in float32, if the head may add to that directly.
GradientSum = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True)
class Head:
    """The run's head and estimator. With no weight, the features are the model's own logits."""

    weight: Tensor | None
    bias: Tensor | None
    transform: LogitTransform
    options: HeadOptions
    limit: int = field(default=0, kw_only=True)  # the most tokens whose logits are kept; 0 is all

    def stats(self, features: Tensor, targets: Tensor) -> TokenStats:
        if self._is_over_limit(targets):
            parts = zip(features.split(self.limit), targets.split(self.limit), strict=True)
            return TokenStats.cat([recomputed(self.stats, *part) for part in parts])
        if self.weight is None:
            estimator = Estimator(self.options["entropy"], self.options["k"], features.shape[1])
            return logit_stats(features, targets, self.transform, estimator)
        return token_stats(features, self.weight, targets, **self._keywords())

    def loss(
        self,
        features: Tensor,
        targets: Tensor,
        objective: Objective,
        sum_of: GradientSum | None = None,
    ) -> tuple[Tensor, TokenStats]:
        if self.weight is not None and objective.is_per_token and not self._is_over_limit(targets):
            direct = sum_of and self.options["head"] in backend.FUSED
            total = sum_of(self.weight) if sum_of and direct else None
            return head_loss(
                features, self.weight, targets, objective, weight_grad=total, **self._keywords()
            )
        stats = self.stats(features, targets)
        rows = torch.arange(len(targets), device=targets.device)
        return objective(stats.logp, stats.entropy, rows).sum(), stats.detach()

    def _is_over_limit(self, targets: Tensor) -> bool:
        return 0 < self.limit < len(targets) and self.options["head"] not in backend.FUSED

    def _keywords(self) -> HeadOptions:
        return {
            **self.options,
            "bias": self.bias,
            "logit_scale": self.transform.scale,
            "softcap": self.transform.softcap,
            "temperature": self.transform.temperature,
        }


class Policy(nn.Module):
    """One forward runs backbone and head: under ZeRO-3, the head's weight exists only inside it.

    `transform` is what the model does to its head's output, or None if the head is not separable.
    `packed` says whether the model runs on prefix trees, or on plain padded rows.
    `can_split` says whether it takes a sequence that is longer than a micro-batch in chunks.
    `origin` is what `loading` leaves for `saving`.
    """

    def __init__(
        self,
        model: Any,
        spec: RunSpec,
        transform: LogitTransform | None,
        packed: bool,
        origin: Any = None,
    ) -> None:
        super().__init__()
        self.model, self.packed, self.has_linear_head = model, packed, transform is not None
        self.origin, self.placement = origin, Placement()
        self.fused_layers, self.can_split = FusedLayers(), False  # until `loading` has checked
        self.is_hybrid = bool(mixers.find(model))
        self.attention_taken: set[str] = set()  # the kernels that its layouts have run
        self.device: torch.device = model.device
        self.on_cuda: bool = model.get_input_embeddings().weight.is_cuda
        self._transform = replace(
            transform or LogitTransform(), temperature=spec.rollout.temperature
        )
        self._options = HeadOptions(
            head=spec.head.name,
            entropy=spec.entropy.name,
            k=spec.entropy.k,
            head_k=spec.head.k,
            sync_free=True,
        )
        if self.has_linear_head:
            weight = model.get_output_embeddings().weight
            size = backend.logit_bytes(weight, spec.head.name, self.head_passes(weight))
            self._options["chunk_tokens"] = sizing.chunk_tokens(
                spec.head, len(weight), size, weight.is_cuda
            )

    def head_passes(self, weight: Tensor) -> ModuleType | None:
        """The fused head's kernels, which are chosen by trying them on the device."""
        return backend.passes_for(weight) if self._options["head"] in backend.FUSED else None

    def layout_of(self, tree: PrefixTree) -> Layout:
        """Attention over the tree, by a kernel that is chosen in the same way."""
        return TreeLayout(tree, self.device, varlen_works, self.attention_taken)

    def chunks_of(self, tree: PrefixTree, size: int) -> Sequence[Chunk]:
        return chunks_of(tree, size, self.device)

    def forward(
        self, batch: MicroBatch, objective: Objective, sum_of: GradientSum | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The loss, and the detached log-probs and entropies."""
        features, targets = self.features(batch)
        head, objective = replace(self.head(), limit=batch.size), objective[batch.tokens]
        live = objective.live()  # still on the host
        if live.all() or not live.any() or not objective.is_per_token:
            loss, stats = head.loss(features, targets, objective.to(self.device), sum_of)
            return loss, stats.logp, stats.entropy

        # Tokens without a weight are only scored, which saves two of the head's three products.
        order, count = (~live).argsort(stable=True), int(live.sum())
        rows, back = send(torch.stack([order, order.argsort()]), self.device)
        features, targets = features.index_select(0, rows), targets[rows]
        weighted = objective[order[:count]].to(self.device)
        loss, stats = head.loss(features[:count], targets[:count], weighted, sum_of)
        with torch.no_grad():
            stats = TokenStats.cat([stats, head.stats(features[count:], targets[count:])])
        return loss, stats.logp[back], None if stats.entropy is None else stats.entropy[back]

    def score(self, batch: MicroBatch, with_entropy: bool) -> TokenStats:
        head = replace(self.head(), limit=batch.size)
        if not with_entropy:
            head = replace(head, options={**head.options, "entropy": "none"})
        return head.stats(*self.features(batch))

    def head(self) -> Head:
        if not self.has_linear_head:
            return Head(None, None, self._transform, self._options)
        weight, bias = head_weights(self.model)
        options: HeadOptions = {**self._options, "passes": self.head_passes(weight)}
        return Head(weight, bias, self._transform, options)

    def features(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The head's input for each sampled token [N, H], and those tokens [N]."""
        if self.packed:
            tree = PrefixTree.of(batch.inputs)
            features, paths = self.run_tree(tree, batch.size if batch.is_split else 0), tree.paths
        else:
            # Padding goes on the right, where no real token of a causal model can see it.
            width = max(map(len, batch.inputs))
            ids = self._ids([row + row[-1:] * (width - len(row)) for row in batch.inputs])
            features = self._run(ids).flatten(0, 1)
            paths = [list(range(i * width, i * width + len(r))) for i, r in enumerate(batch.inputs)]
        pairs = zip(paths, batch.places, strict=True)
        rows = self._ids([path[place] for path, places in pairs for place in places])
        return features.index_select(0, rows), self._ids(batch.targets)

    def run_tree(self, tree: PrefixTree, chunk_tokens: int) -> Tensor:
        """Features [T, H] of its nodes, which are taken so many at a time, or with 0 at once."""
        ids, positions = self._ids(tree.tokens), self._ids(tree.positions)
        if not chunk_tokens:
            return self.run_row(ids, positions, self.layout_of(tree))
        with in_chunks(self.model, self.chunks_of(tree, chunk_tokens)):
            return self._run(ids[None], position_ids=positions[None])[0]

    def run_row(self, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """Features [T, H] of one packed row."""
        # Recurrent layers would wait for the device to say whether a mask [B, T] hides anything.
        mask = {"attention_mask": torch.ones_like(ids)[None, None]} if self.is_hybrid else {}
        return self._run(ids[None], position_ids=positions[None], layout=layout, **mask)[0]

    def logits(self, features: Tensor) -> Tensor:
        """At the run's temperature, in float32."""
        return self._transform(
            self.model.get_output_embeddings()(features) if self.has_linear_head else features
        )

    def _run(self, ids: Tensor, **more: Any) -> Tensor:
        if self.has_linear_head:
            return head_input(self.model, ids, **more)
        return call_model(self.model, ids, **more).logits

    def _ids(self, values: list[Any]) -> Tensor:
        return send(torch.tensor(values), self.device)


def backbone(model: Any) -> Any:
    inner = (child for child in model.children() if isinstance(child, PreTrainedModel))
    return next(inner, model) if model.base_model is model else model.base_model


def head_input(model: Any, ids: Tensor, **more: Any) -> Tensor:
    """In the head's type, though a backbone may keep its residuals in float32, as Mamba's does."""
    hidden: Tensor = call_model(backbone(model), ids, **more)[0]
    return hidden.to(model.get_output_embeddings().weight.dtype)


def call_model(module: Any, ids: Tensor, **more: Any) -> Any:
    # Given no mask, transformers would look for packed sequences in the positions: a host sync.
    more = more if "attention_mask" in more else more | {"attention_mask": torch.ones_like(ids)}
    return module(input_ids=ids, use_cache=False, **more)


def head_weights(model: Any) -> tuple[Tensor, Tensor | None]:
    head = model.get_output_embeddings()
    if not hasattr(head, "lora_A"):
        return head.weight, getattr(head, "bias", None)
    weight = head.base_layer.weight
    for name in () if head.disable_adapters else head.active_adapters:
        down, up = head.lora_A[name].weight, head.lora_B[name].weight
        weight = torch.addmm(weight, up, down, alpha=head.scaling[name])
    return weight, head.base_layer.bias
