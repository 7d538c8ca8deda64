"""What an update holds beyond the weights and their state, and the two sizes that follow from it.

One is how large a micro-batch can be. The other is how much the sampler may borrow, since the
update's gradients and activations do not exist while it samples.
"""

from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.engines import Engine
from grpo_frontier.worker.model import nf4_experts, quantized
from grpo_frontier.worker.model.policy import Policy, call_model
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.model.split import layers_of
from grpo_frontier.worker.model.tree_layout import BLOCK_TOKENS, WatchedLayout
from grpo_frontier.worker.runtime.machine import MIB, resident_mib
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World

_TOKENS = 8  # activations are measured on this many, and on two and three times as many
_RECURRENT_CHUNK = 64  # tokens, to a multiple of which a recurrent layer pads its input
_USED_SHARE = 0.6  # the rest is for the backward pass's temporaries and the allocator's gaps
_PINNED_SHARE = 0.3  # of the host's, as torch rounds each pinned block up to a power of two
_HIDDEN_STATES = 6  # float32 tensors of a split sequence's that exist at once, as in the last norm
_SAMPLING_LOGITS = 6  # float32 tensors of that size while tokens are drawn


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    activations: int  # for each token
    keys_and_values: int  # for each token, as attention takes them
    fixed: int  # whatever the micro-batch: the head's buffers, and weights that a layer computes
    cache: int
    sampling: int  # besides the cache
    # A split pass holds one layer's activations for each token of a chunk, and some hidden states
    # for each token of the whole sequence, which are 0 for a model that cannot split.
    in_chunk: int
    in_sequence: int
    offloaded: int  # for each token, on the host beside a GPU

    @staticmethod
    def measure(policy: Policy, spec: RunSpec, longest_prompt: int) -> "Footprint":
        """Call it before an engine or activation checkpointing has changed the model."""
        longest = sizing.cache_length(spec.rollout, longest_prompt)
        tokens = _RECURRENT_CHUNK if policy.is_hybrid else _TOKENS
        (a, *_), (b, *_), (c, calls, state) = (_saved(policy, n * tokens) for n in (1, 2, 3))
        # The parabola through those three. Only eager attention makes it curve.
        curve = max(0, a - 2 * b + c) / (2 * tokens**2)
        slope = (b - a) / tokens - 3 * tokens * curve
        fixed, activations = max(0, 3 * (a - b) + c), max(1, int(slope + curve * longest))
        if policy.is_hybrid:  # each completion is padded to whole chunks
            activations += activations * _RECURRENT_CHUNK // spec.rollout.max_new_tokens
        kv_values = sum(kv for kv, _ in calls)
        embeddings = policy.model.get_input_embeddings().weight
        (vocab, width), value_bytes = embeddings.shape, embeddings.itemsize
        on_cuda = embeddings.is_cuda
        layers = max(1, len(list(layers_of(policy.model))))
        in_chunk = activations // layers + (0 if on_cuda else 4 * longest)  # and a row of the mask
        inputs = layers * width * value_bytes
        attended = value_bytes * sum(kv * (r if on_cuda else 1) for kv, r in calls)
        saved = activations + attended * longest_prompt // BLOCK_TOKENS
        saved = inputs if spec.train.activation_checkpointing else saved
        if spec.offload.activations:
            fixed, activations, inputs = fixed // layers, activations // layers + 1, 0
        elif spec.train.activation_checkpointing:
            fixed, activations = fixed // layers, activations // layers + inputs
        if spec.offload.activations or spec.train.activation_checkpointing:
            attended //= layers
        head = policy.model.get_output_embeddings()
        fixed += 4 * vocab * width * any(weight.requires_grad for weight in head.parameters())
        fixed += nf4_experts.working_bytes(policy.model)
        if policy.has_linear_head and not spec.head.keeps_logits:
            fixed += 4 * vocab * (policy.head().options["chunk_tokens"] or 0)
        else:
            logits = 4 * 4 * vocab  # with log-probs, probabilities and a gradient
            activations, in_chunk = activations + logits, max(in_chunk, logits)

        cached = kv_values * sizing.cache_bytes(spec.rollout, value_bytes)
        cache = sizing.cache_tokens(spec.train, spec.rollout, longest_prompt, spec.is_multi_turn)
        return Footprint(
            activations=activations,
            keys_and_values=attended,
            fixed=fixed,
            cache=cached * cache + state * sizing.slots(spec.train, spec.rollout),
            in_chunk=in_chunk,
            in_sequence=(inputs + _HIDDEN_STATES * 4 * width) * policy.can_split,
            offloaded=saved if on_cuda and spec.offload.activations else 0,
            sampling=_SAMPLING_LOGITS * 4 * vocab * sizing.slots(spec.train, spec.rollout),
        )

    def tokens_in(self, free: int, spec: RunSpec, longest_prompt: int) -> int:
        """How many a micro-batch can have, if so many bytes are free beside the engine's."""
        left = free - self._beside_update(spec)
        fitting = _USED_SHARE * left / self._per_token(longest_prompt)
        longest = sizing.cache_length(spec.rollout, longest_prompt)
        if fitting < longest and self.in_sequence:
            split = self._of_split_pass(spec, longest_prompt)
            fitting = min(fitting, _USED_SHARE * (left - split) / self.in_chunk)
        return max(0, int(fitting))

    def tokens_on_host(self, free: int) -> int:
        """How many can have their activations offloaded, if the host has so many bytes free."""
        return max(0, int(_PINNED_SHARE * free / self.offloaded))

    def of_update(self, tokens: int, spec: RunSpec, longest_prompt: int) -> int:
        """The bytes that micro-batches of so many tokens need beside the engine's."""
        longest = sizing.cache_length(spec.rollout, longest_prompt)
        most = tokens * self._per_token(longest_prompt) / _USED_SHARE
        if tokens < longest and self.in_sequence:
            split = self._of_split_pass(spec, longest_prompt)
            most = max(most, split + tokens * self.in_chunk / _USED_SHARE)
        return self._beside_update(spec) + int(most)

    def without_gradient(self, tokens: int, on_cuda: bool) -> int:
        """The bytes that sampling needs, or scoring in micro-batches of so many tokens."""
        tokens = max(tokens, sizing.prefill_chunk(on_cuda))
        return self.cache + int((self.sampling + self.fixed + tokens * self.in_chunk) / _USED_SHARE)

    def _beside_update(self, spec: RunSpec) -> int:
        keeps_cache = sizing.keeps_cache(spec.rollout, spec.cuda_graph)
        return self.fixed + (self.cache + self.sampling if keeps_cache else 0)

    def _of_split_pass(self, spec: RunSpec, longest_prompt: int) -> int:
        return sizing.split_tokens(spec.train, spec.rollout, longest_prompt) * self.in_sequence

    def _per_token(self, longest_prompt: int) -> float:
        """Attention keeps a copy of the prompt's keys and values for each block of tokens."""
        return self.activations + self.keys_and_values * longest_prompt / BLOCK_TOKENS

    def copy_budget(self, spec: RunSpec, engine: Engine, micro_batch_tokens: int) -> int:
        """The bytes of weights that sampling can copy, and still stay under the update's peak."""
        keeps = sizing.keeps_cache(spec.rollout, spec.cuda_graph)
        if engine.keeps_gradients:
            return 0
        if keeps and spec.cuda_graph.name != "none":  # a kept graph would keep the copies too
            return 0
        most = sizing.sequences_per_process(spec.train) * spec.rollout.max_new_tokens
        tokens = min(micro_batch_tokens, most // 2)  # short completions may fill no more
        update = engine.gradient_bytes + self.fixed + tokens * 7 // 8 * self.activations
        return max(0, update - self.sampling - (0 if keeps else self.cache))


def size_micro_batches(
    spec: RunSpec,
    footprint: Footprint,
    free: int,
    free_on_host: int,
    longest_prompt: int,
    policy: Policy,
    world: World,
    logger: RunLogger,
) -> int:
    """For `train.micro_batch_tokens=0`: the size that has room in so many `free` bytes."""
    key = "train.micro_batch_tokens"
    fitting = footprint.tokens_in(free, spec, longest_prompt)
    if footprint.offloaded:
        fitting = min(fitting, footprint.tokens_on_host(free_on_host))
    earlier = logger.folder.effective().get(key) if spec.resume else None
    longest = sizing.cache_length(spec.rollout, longest_prompt)
    mine = sizing.micro_batch_tokens(spec.train, longest, fitting, policy.on_cuda, earlier)
    tokens = min(world.gather([mine]))
    if spec.optimizer.in_backward:
        logger.notice(
            "With optimizer.in_backward each micro-batch is an update, so the free memory now "
            f"changes what is learned. To repeat this run, set {key}={tokens}."
        )
    return tokens


def free_bytes(device: torch.device, spec: RunSpec) -> int:
    """What this process can still take, within its budget."""
    if device.type == "cuda":
        held, budget = torch.cuda.memory_allocated(device), spec.budget.device_gib
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - held
    else:
        is_the_device = spec.device == "cpu" or not torch.cuda.is_available()
        budgets = spec.budget.host_gib, spec.budget.device_gib if is_the_device else None
        held, budget = int(resident_mib() * MIB), min(filter(None, budgets), default=None)
        free = psutil.virtual_memory().available // spec.train.processes
    return min(free, int(budget * 2**30) - held) if budget else free


def _saved(policy: Policy, tokens: int) -> tuple[int, list[tuple[int, int]], int]:
    """The bytes that autograd keeps; by layer, a token's cached values and a KV head's queries;
    and the bytes of a sequence's recurrent states."""
    weights = {t.untyped_storage().data_ptr() for t in quantized.held_tensors(policy.model)}
    saved: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            saved[address] = tensor.detach()

    ids = torch.arange(tokens, device=policy.device)
    layout = WatchedLayout(policy.layout_of(PrefixTree.of([ids.tolist()])))
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: ids):
        if policy.packed:
            policy.run_row(ids, ids, layout)
        else:
            call_model(policy.model, ids[None])
    calls = [
        ((x.key.numel() + x.value.numel()) // tokens, x.query.shape[1] // x.key.shape[1])
        for x in layout.calls
    ]
    states = sum(tensor.nbytes for state in layout.states for tensor in state.tensors.values())
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values()), calls, states
