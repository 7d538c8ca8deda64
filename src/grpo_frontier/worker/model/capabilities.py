"""What a model is capable of, found by running it beside its own plain forward pass.

Nothing here knows an architecture by name.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from grpo_frontier.errors import BadInput, is_out_of_memory
from grpo_frontier.ops.logit_transform import LogitTransform
from grpo_frontier.worker.model.attention import IMPLEMENTATION, Call, CannotPack, Layout
from grpo_frontier.worker.model.fused_layers import FusedLayers, projections
from grpo_frontier.worker.model.policy import Policy, call_model, head_input, head_weights
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.model.split import CannotSplit
from grpo_frontier.worker.model.tree_layout import TreeLayout, WatchedLayout, varlen_works

_CANNOT_RUN = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_DIFFERS = "its logits differ on a packed row"


@torch.no_grad()
def check_causal(model: Any, name: str, longest: int) -> None:
    """Refuse a model in which a token's logits depend on what comes after it."""
    ids = _some_ids(model, 6)[None]
    logits = call_model(model, ids).logits[0, :3]
    if not logits.isfinite().all():
        raise BadInput(f"{name} gives logits that are not finite. Check its weights and dtype.")
    changed = torch.cat([ids[:, :3], ids[:, 3:].flip(1)], 1)
    if not _same(call_model(model, changed).logits[0, :3], logits):
        raise BadInput(f"{name} is not causal: later tokens change earlier logits. Use a decoder.")

    near = torch.arange(6, device=ids.device).clamp(max=longest - 1)[None]
    far = near.where(near < 3, longest - 1)
    try:
        pair = [call_model(model, ids, position_ids=at).logits[0, :3] for at in (far, near)]
    except TypeError:  # it takes no positions
        return
    if not _same(*pair):
        raise BadInput(
            f"At {longest} tokens, {name} rescales all its positions, so a token's log-prob would "
            "depend on its batch. Lower rollout.max_new_tokens or task.max_prompt_tokens."
        )


@torch.no_grad()
def some_logits(model: Any) -> Tensor:
    return call_model(model, _some_ids(model, 6)[None]).logits


@torch.no_grad()
def find_transform(model: Any) -> LogitTransform | None:
    """How the logits follow from the head; None unless by a bias, a scale and a soft cap."""
    ids = _some_ids(model, 6)[None]
    try:
        transform = _fit_transform(model, ids[:, :1])
        ours = transform(F.linear(head_input(model, ids), *head_weights(model)))
    except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return None
    return transform if close(ours, call_model(model, ids).logits, model.dtype) else None


def _fit_transform(model: Any, ids: Tensor) -> LogitTransform:
    """Put known values in place of the head's output, and see what the model makes of them."""

    def response(value: float) -> Tensor:
        def constant(module: Any, inputs: Any, output: Tensor) -> Tensor:
            return torch.full_like(output, value, dtype=torch.float32)

        with model.get_output_embeddings().register_forward_hook(constant):
            return call_model(model, ids).logits.flatten()

    small, huge = 2.0**-12, 2.0**40
    scale, top = float(response(small)[0]) / small, float(response(huge)[0])
    transform = LogitTransform(float(f"{scale:.7g}"), None if top > scale * huge / 2 else top)
    for value in (-24.0, 3.0):
        expected = transform(torch.tensor(value, device=ids.device))
        if not torch.allclose(response(value).float(), expected, rtol=1e-5):
            raise ArithmeticError("the logits are not a scaled and capped head")
    return transform


def enable_packing(model: Any, longest: int) -> str | None:
    """Switch the model to packed rows. If that would change its answers, leave it and say why."""
    for ids in _attempts(model, 14):
        if (reason := _try_packing(model, ids.tolist(), longest)) != _DIFFERS:
            break
    return reason


def _try_packing(model: Any, ids: list[int], longest: int) -> str | None:
    sequences = [ids[:7], ids[:3] + ids[7:11], ids[11:]]
    with torch.no_grad():
        rows = (torch.tensor([sequence], device=model.device) for sequence in sequences)
        expected = torch.cat([call_model(model, row).logits[0] for row in rows])
    original = model.config._attn_implementation
    try:
        model.set_attn_implementation(IMPLEMENTATION)
        check_packed(model, PrefixTree.of(sequences), expected, longest)
    except _CANNOT_RUN as e:
        if is_out_of_memory(e):
            raise
        model.set_attn_implementation(original)
        return str(e) if isinstance(e, CannotPack) else "its code does not run on a packed row"
    return None


def check_packed(model: Any, tree: PrefixTree, expected: Tensor, longest: int) -> None:
    ids, positions = (torch.tensor([x], device=model.device) for x in (tree.tokens, tree.positions))
    inner = TreeLayout(tree, model.device, varlen_works)
    watched = WatchedLayout(inner)

    def run(at: Tensor, layout: Layout) -> Tensor:
        return call_model(model, ids, position_ids=at, layout=layout).logits[0]

    last = max(tree.paths)
    # The backward pass is inside too, since what it computes again must find the same leaves.
    with torch.enable_grad(), _embeddings_as_leaves(model) as embeddings:
        logits = run(positions, watched)
        if not watched.calls:
            raise CannotPack("it does not use transformers' attention interface")
        for call in watched.calls:
            _check_rule(call, len(tree.tokens), longest)
        size = logits[last].float().norm()  # its gradient has a length of 1, which float16 carries
        (reach,) = torch.autograd.grad(size, embeddings[:1])
    # A gradient of exactly zero shows, in any precision, that no layer leaks between sequences.
    if reach[0, [node for node in range(len(tree.tokens)) if node not in last]].any():
        raise CannotPack("some of its layers mix tokens outside attention")
    with torch.no_grad():
        if torch.equal(run(positions, inner), run(positions // 2, inner)):
            raise CannotPack("it takes no explicit positions")
    # Rounding alone gives SmolLM2-135M an error of 4e-5 here, and 1e-4 after two steps of training.
    unpacked = logits.detach()[[node for path in tree.paths for node in path]]
    if not close(unpacked, expected, model.dtype, in_float32=1e-3):
        raise CannotPack(_DIFFERS)
    if not all(close(*pair, model.dtype, in_float32=1e-3) for pair in watched.steps):
        raise CannotPack("its recurrent layers give other results token by token")


def _check_rule(call: Call, tokens: int, longest: int) -> None:
    """The model's own mask must be causal within the declared window, at the run's full length."""
    if call.query.shape[2] != tokens or call.key.shape[2] != tokens or call.mask_rule is None:
        raise CannotPack("its attention is not over the tokens alone")
    keys = torch.arange(longest, device=call.query.device)
    queries = torch.linspace(0, longest - 1, 16, device=keys.device).long()[:, None]
    zero = keys.new_zeros(())
    ours = (keys <= queries) & (queries - keys < (call.window or longest))
    if (call.mask_rule(zero, zero, queries, keys) != ours).any():
        raise CannotPack("its attention mask is neither causal nor a sliding window")


def why_not_split(policy: Policy) -> str | None:
    """None if the model's layers give their own answers on a row that they take in chunks."""
    if not policy.packed:
        return "it does not run on packed rows"
    if policy.is_hybrid:
        return "some of its layers are recurrent"
    if not policy.has_linear_head:
        return "its head cannot be run apart from it"
    for ids in (ids.tolist() for ids in _attempts(policy.model, 7)):
        tree = PrefixTree.of([ids[:5], ids[:2] + ids[5:]])
        with torch.no_grad():
            expected = policy.run_tree(tree, 0)
        try:
            with torch.enable_grad(), _embeddings_as_leaves(policy.model):
                features = policy.run_tree(tree, 4).detach()
        except _CANNOT_RUN as error:
            if is_out_of_memory(error):
                raise
            return str(error) if isinstance(error, CannotSplit) else "its layers take no chunks"
        if close(features, expected, policy.model.dtype, in_float32=1e-3):
            return None
    return "its layers give other results in chunks"


@torch.no_grad()
def find_fused_layers(policy: Policy, with_copies: bool) -> FusedLayers:
    """The kinds of fused layer with which the model still gives its own answers."""
    model = policy.model

    def run() -> Tensor:
        tree = PrefixTree.of([ids.tolist()])
        positions = torch.arange(len(ids), device=ids.device) * 3
        return policy.run_row(ids, positions, policy.layout_of(tree))

    def hold(fused_layers: FusedLayers) -> bool:
        try:
            with fused_layers.for_checking(model).in_use():
                return close(run(), expected, model.dtype, in_float32=1e-3)
        except _CANNOT_RUN as error:
            if is_out_of_memory(error):
                raise
            return False

    with projections.adapters_disturbed(model):
        for ids in _attempts(model, 7):  # noqa: B007 (`run` reads them)
            found, expected = FusedLayers.suggested_by(model, run, with_copies)
            if hold(found):
                return found
        return found.only(hold)


@contextmanager
def _embeddings_as_leaves(model: Any) -> Iterator[list[Tensor]]:
    """And the only ones, since our layers take the gradient of every weight that trains."""
    leaves: list[Tensor] = []
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def swap(module: Any, inputs: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    with model.get_input_embeddings().register_forward_hook(swap), ExitStack() as frozen:
        for weight in trained:
            frozen.callback(weight.requires_grad_(False).requires_grad_)
        yield leaves


def _attempts(model: Any, count: int) -> list[Tensor]:
    """Tokens on which to compare two routes, of which one set must agree.

    A trained model can be unstable at a token: 16-bit rounding alone changes two of SmolLM2-135M's
    logit rows beyond recognition on the first set. A wrong route differs on every set.
    """
    parts = (4,) if model.dtype == torch.float32 else (4, 16, 64)
    return [_some_ids(model, count, part) for part in parts]


def _some_ids(model: Any, count: int, part: int = 4) -> Tensor:
    """Different ordinary tokens, which begin 1 / `part` of the way into the vocabulary."""
    vocab = model.get_input_embeddings().weight.shape[0]
    return (torch.arange(count, device=model.device) * 3 + vocab // part) % vocab


def _error(got: Tensor, expected: Tensor) -> float:
    if got.shape != expected.shape:
        return torch.inf
    return float((got.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


def close(got: Tensor, expected: Tensor, dtype: torch.dtype, in_float32: float = 1e-4) -> bool:
    """Equal but for the rounding of a different order of operations."""
    return _error(got, expected) < (in_float32 if dtype == torch.float32 else 0.1)


def _same(got: Tensor, expected: Tensor) -> bool:
    """Equal after the same operations on the same shapes; only experts' batches may differ."""
    return _error(got, expected) < max(1e-5, 4 * torch.finfo(got.dtype).eps)
