"""The groups of settings. `conf/` says what each key means, and holds today's defaults.

The values here are frozen. Each says what a stored run did if it lacks that key, and runs and
sweeps are named by how they differ from them.

`check` refuses combinations that cannot work. `inert` names the keys that have no effect given the
others, which keeps them out of a run's identity, and says why.
"""

import math
from dataclasses import dataclass

from grpo_frontier.errors import BadInput
from grpo_frontier.spec.fields import setting

# For each inert key, the words that follow "has no effect" in a notice. A key with None gets no
# notice: it is obeyed, as a label or a scratch folder is, but its value does not tell runs apart.
Inert = dict[str, str | None]


class Group:
    def check(self) -> None:
        """Raise `BadInput` if the keys of this group contradict each other."""

    def inert(self) -> Inert:
        return {}


@dataclass(frozen=True)
class ModelSpec(Group):
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dtype: str = setting("float32", choices=("float32", "bfloat16", "float16", "auto"))
    init: str = setting("pretrained", choices=("pretrained", "random"))
    trust_remote_code: bool = False
    revision: str | None = None
    master_weights: bool = True
    quantize: str = setting("none", choices=("none", "nf4"))

    @property
    def rounds_updates(self) -> bool:
        """Whether 16-bit weights take each update themselves."""
        return not self.master_weights and self.dtype != "float32"

    def check(self) -> None:
        if not self.name.strip():
            raise BadInput("model.name is empty. Give a hub id or a folder.")
        if self.revision and self.name == "tiny":
            raise BadInput("model.revision is for a model on the hub, and tiny is built in.")

    def inert(self) -> Inert:
        return {"master_weights": "with model.dtype=float32"} if self.dtype == "float32" else {}


@dataclass(frozen=True)
class OptimizerSpec(Group):
    name: str = setting("adamw", choices=("adamw", "adamw_8bit", "adafactor", "sgd"))
    in_backward: bool = False
    rounding: str = setting("stochastic", choices=("stochastic", "nearest"))

    @property
    def is_adam(self) -> bool:
        return self.name in ("adamw", "adamw_8bit")


@dataclass(frozen=True)
class LoraSpec(Group):
    rank: int = setting(0, at_least=0)
    alpha: float = setting(32.0, above=0)
    targets: list[str] = setting([])

    def inert(self) -> Inert:
        return {} if self.rank else dict.fromkeys(("alpha", "targets"), "without LoRA (lora=r16)")


@dataclass(frozen=True)
class HeadSpec(Group):
    name: str = setting("fused", choices=("fused", "full", "chunked", "sparse"))
    chunk_tokens: int = setting(0, at_least=0)
    k: int = setting(256, at_least=1)

    @property
    def keeps_logits(self) -> bool:
        """For the backward pass. The other heads hold only a chunk of them at a time."""
        return self.name in ("full", "chunked")

    def inert(self) -> Inert:
        keys: Inert = {} if self.name == "sparse" else {"k": "without head=sparse"}
        return keys | ({"chunk_tokens": "with head=full"} if self.name == "full" else {})


@dataclass(frozen=True)
class EntropySpec(Group):
    name: str = setting("exact", choices=("exact", "topk", "topk_tail", "none"))
    k: int = setting(256, at_least=0)

    @property
    def estimator(self) -> str:
        """The estimator in effect: k=0 means exact."""
        return "exact" if self.k == 0 and self.name != "none" else self.name

    def inert(self) -> Inert:
        if self.name in ("exact", "none"):
            return {"k": "without entropy=topk or topk_tail"}
        return {} if self.k else {"k": None}


@dataclass(frozen=True)
class AlgoSpec(Group):
    name: str = "dapo"
    normalize: str = setting("token", choices=("token", "sequence", "constant"))
    ratio: str = setting("token", choices=("token", "sequence"))
    clip_low: float = setting(0.2, at_least=0, at_most=1)
    clip_high: float = setting(0.28, at_least=0)
    scale_rewards: str = setting("group", choices=("group", "batch", "none"))
    mask_truncated: bool = False
    beta: float = setting(0.0, at_least=0)
    kl_times_ratio: bool = True
    entropy_coef: float = 0.0
    top_entropy_quantile: float = setting(1.0, above=0, at_most=1)
    dynamic_sampling: bool = False
    max_sampling_rounds: int = setting(4, at_least=2)

    @property
    def trains_on_entropy(self) -> bool:
        return self.entropy_coef != 0 or self.top_entropy_quantile < 1

    def inert(self) -> Inert:
        keys: Inert = {"name": None}
        if not self.beta:
            keys["kl_times_ratio"] = "without algo.beta above 0"
        if not self.dynamic_sampling:
            keys["max_sampling_rounds"] = "without algo.dynamic_sampling=true"
        return keys


@dataclass(frozen=True)
class OffloadSpec(Group):
    name: str = "none"
    zero_stage: int = setting(0, choices=(0, 1, 2, 3))
    optimizer_to_cpu: bool = False
    params_to_cpu: bool = False
    cpu_adam: bool = False
    force_ds_cpu_optimizer: bool = False
    pin_memory: bool = True
    reduce_bucket_mib: int = setting(64, at_least=1)
    gather_bucket_mib: int = setting(64, at_least=1)
    moments_to_disk: bool = False
    disk_dir: str | None = None
    disk_buffer_mib: int = setting(16, at_least=1)
    reference: bool = False
    activations: bool = False
    moments_to_host: bool = False
    stream_layers: bool = False
    resident_layers: int | None = setting(None, at_least=0)

    @property
    def moves_weights(self) -> bool:
        """Whether some model's layers may be streamed."""
        return self.stream_layers or self.zero_stage == 3 or self.reference

    @property
    def streams_state(self) -> bool:
        """Whether the optimizer's state passes through a buffer."""
        return self.moments_to_disk or self.moments_to_host

    def check(self) -> None:
        conflicts = (
            (
                self.optimizer_to_cpu and self.zero_stage == 0,
                "offload.optimizer_to_cpu needs offload.zero_stage=1, 2 or 3: "
                "DeepSpeed ignores it at stage 0.",
            ),
            (
                self.params_to_cpu and self.zero_stage != 3,
                "offload.params_to_cpu needs offload.zero_stage=3: "
                f"DeepSpeed ignores it at stage {self.zero_stage}.",
            ),
            (
                self.cpu_adam and not self.optimizer_to_cpu,
                "offload.cpu_adam needs offload.optimizer_to_cpu=true: "
                "DeepSpeedCPUAdam only updates host memory.",
            ),
            (
                self.force_ds_cpu_optimizer and not self.cpu_adam,
                "offload.force_ds_cpu_optimizer needs offload.cpu_adam=true: DeepSpeed rejects "
                "any other offloaded optimizer under it, and ignores it when none is offloaded.",
            ),
            (
                self.moments_to_disk and self.zero_stage > 0,
                "offload.moments_to_disk needs offload.zero_stage=0: "
                "under ZeRO, DeepSpeed holds the optimizer's state itself.",
            ),
            (
                self.moments_to_host and self.zero_stage > 0,
                "offload.moments_to_host needs offload.zero_stage=0. "
                "Under ZeRO, use offload=optimizer instead.",
            ),
            (
                self.moments_to_host and self.moments_to_disk,
                "offload.moments_to_host and offload.moments_to_disk name two places for the "
                "optimizer's state. Choose offload=host or offload=disk.",
            ),
        )
        for conflict, message in conflicts:
            if conflict:
                raise BadInput(message)

    def inert(self) -> Inert:
        keys: Inert = {"name": None, "disk_dir": None}
        if not (self.moments_to_disk or self.moves_weights or self.activations):
            keys["disk_dir"] = "unless weights, activations or the optimizer's state are offloaded"
        if not self.moves_weights:
            keys["resident_layers"] = "without offload=layers, ZeRO-3 or an offloaded reference"
        if not self.streams_state:
            keys["disk_buffer_mib"] = "without offload=disk or host"
        to_host = self.optimizer_to_cpu or self.moments_to_host or self.activations
        if not (to_host or self.moves_weights):
            keys["pin_memory"] = "unless something is offloaded to the host"
        return keys


@dataclass(frozen=True)
class CudaGraphSpec(Group):
    name: str = setting("none", choices=("none", "linear", "exponential"))
    count: int = setting(4, at_least=1)
    max_requests: int = setting(0, at_least=0)
    max_tokens: int = setting(512, at_least=1)
    sizes: list[int] = setting([], at_least=1)
    mixed_prefill_count: int = setting(16, at_least=0)

    def inert(self) -> Inert:
        if self.name == "none":
            sizes = ("count", "max_requests", "max_tokens", "sizes", "mixed_prefill_count")
            return dict.fromkeys(sizes, "without cuda_graph=linear or exponential")
        keys: Inert = {"max_requests": "with cuda_graph.sizes"} if self.sizes else {}
        if self.mixed_prefill_count == 0:
            keys["max_tokens"] = "with cuda_graph.mixed_prefill_count=0"
            if self.sizes:
                keys["count"] = "with cuda_graph.sizes and cuda_graph.mixed_prefill_count=0"
        return keys


@dataclass(frozen=True)
class RolloutSpec(Group):
    max_new_tokens: int = setting(16, at_least=1)
    temperature: float = setting(1.0, above=0)
    top_p: float = setting(1.0, above=0, at_most=1)
    top_k: int = setting(0, at_least=0)
    stop: list[str] = setting([])
    max_sequences: int = setting(0, at_least=0)
    keep_cache: bool | None = None
    cache_dtype: str = setting("same", choices=("same", "bfloat16", "float8"))
    max_turns: int | None = setting(None, at_least=1)
    max_tool_tokens: int | None = setting(None, at_least=1)
    tool_timeout: float = setting(60.0, above=0, at_most=86_400)
    tool_concurrency: int = setting(64, at_least=0)
    cache_tokens: int = setting(0, at_least=0)
    window: int = setting(0, at_least=0)

    def check(self) -> None:
        if "" in self.stop:
            raise BadInput(
                "rollout.stop holds an empty string, which would stop at once. Remove it."
            )


@dataclass(frozen=True)
class RolloutIsSpec(Group):
    level: str = setting("none", choices=("none", "token", "sequence", "geometric"))
    mode: str = setting("truncate", choices=("truncate", "mask"))
    threshold: float = setting(2.0, at_least=1)
    veto: float = setting(1e-4, at_least=0, below=1)

    def inert(self) -> Inert:
        return {"mode": "with rollout_is.level=none"} if self.level == "none" else {}


@dataclass(frozen=True)
class TrainSpec(Group):
    steps: int = setting(20, at_least=1)
    prompts: int = setting(4, at_least=1)
    group_size: int = 8
    updates_per_batch: int = setting(1, at_least=1)
    micro_batch_tokens: int = setting(384, at_least=0)
    lr: float = setting(1e-5, at_least=0)
    schedule: str = setting("constant", choices=("constant", "linear", "cosine"))
    warmup_steps: int = setting(0, at_least=0)
    adam_beta1: float = setting(0.9, at_least=0, below=1)
    adam_beta2: float = setting(0.999, at_least=0, below=1)
    weight_decay: float = setting(0.0, at_least=0)
    max_grad_norm: float = setting(1.0, at_least=0)
    activation_checkpointing: bool = False
    share_prefixes: bool = True
    processes: int = setting(1, at_least=1)
    checkpoint_every: int = setting(0, at_least=0)
    save_model: bool = True
    checkpoint_on_stop: bool = True
    mini_batches: int = setting(1, at_least=1)
    checkpoint_minutes: float = setting(0.0, at_least=0)
    keep_checkpoint: bool = False
    auto_memory: bool = False
    epochs: float | None = setting(None, above=0, at_most=10**6)

    def steps_over(self, rows: int) -> int:
        """The steps of a run with that many training rows."""
        if self.epochs is None:
            return self.steps
        return max(1, math.ceil(round(self.epochs * rows / self.prompts, 6)))

    def inert(self) -> Inert:
        return {"steps": "with train.epochs"} if self.epochs else {}

    @property
    def writes_checkpoints(self) -> bool:
        """Whether it may write one though nothing stops it."""
        return bool(self.checkpoint_every or self.checkpoint_minutes or self.keep_checkpoint)

    def check(self) -> None:
        if self.group_size < 2:
            raise BadInput(
                f"train.group_size={self.group_size} must be at least 2: "
                "an advantage compares completions of the same prompt."
            )
        if self.mini_batches > (completions := self.prompts * self.group_size):
            raise BadInput(
                f"train.mini_batches={self.mini_batches} would leave some empty. Make it at most "
                f"train.prompts × train.group_size (now {completions})."
            )


@dataclass(frozen=True)
class EvalSpec(Group):
    every: int = setting(0, at_least=0)
    samples: int = setting(1, at_least=1)
    temperature: float | None = setting(None, at_least=0)
    keep_best: bool = False
    only: bool = False
    top_p: float | None = setting(None, above=0, at_most=1)

    @property
    def draws(self) -> int:
        """The completions sampled for each prompt. Greedy ones would all be the same."""
        return 1 if self.temperature == 0 else self.samples


@dataclass(frozen=True)
class ProbeSpec(Group):
    every: int = setting(5, at_least=0)
    tokens: int = setting(256, at_least=1)

    def inert(self) -> Inert:
        return {} if self.every else {"tokens": "with probe.every=0"}


@dataclass(frozen=True)
class BudgetSpec(Group):
    device_gib: float | None = setting(None, above=0)
    host_gib: float | None = setting(None, above=0)
    minutes: float | None = setting(None, above=0)

    def with_headroom(self, share: float) -> dict[str, float]:
        """The memory budgets that are set, each less that share, by their keys."""
        gibs = {"budget.device_gib": self.device_gib, "budget.host_gib": self.host_gib}
        return {k: math.floor(1e4 * x * (1 - share)) / 1e4 or x for k, x in gibs.items() if x}
