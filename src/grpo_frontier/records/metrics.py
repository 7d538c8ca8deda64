"""Every metric and phase: its unit, its better direction, how it is summarised, and its noise.

The worker, MLflow, the gate and the report read this table, and `make docs` prints it. Nothing
else may work out what a metric means from how its name is spelt.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Literal


@dataclass(frozen=True)
class Quantity:
    """What several metrics have in common: how much they vary between two runs of one setting."""

    name: str
    noise: float | None  # as a share of the value; None where only several seeds can tell
    floor: float = 0.0  # a difference this small is noise, however small the value


MEMORY = Quantity("memory", noise=0.02)
TIME = Quantity("time", noise=0.10)
# A probe sees a sample of the tokens. Below the floor, an error is float32's and not the method's.
ERROR = Quantity("error", noise=0.10, floor=1e-4)
REWARD = Quantity("reward", noise=None)
OTHER = Quantity("other", noise=None)


class Summary(Enum):
    """How a run's `summary` gets its one value of a metric."""

    NONE = "by step only"
    ONCE = "measured once"
    LAST_EVALUATION = "last evaluation"
    PEAK = "peak of the run"
    WARM_MEDIAN = "median without the first step"
    POOLED = "over all probes"
    MAX = "largest step"
    LAST = "last step"
    MEDIAN = "median step"
    MEAN = "mean of the steps"
    SUM = "sum of the steps"


@dataclass(frozen=True)
class Metric:
    name: str  # a last part in <angle brackets> stands for any text
    meaning: str
    unit: str = ""
    better: Literal["lower", "higher"] | None = None
    summary: Summary = Summary.NONE
    quantity: Quantity = OTHER
    gated: bool = False  # `gate` checks it, with the tolerance that is named after its quantity
    suffixed: bool = False  # MLflow names its curve …_by_step although it has no summary
    curve: str | None = None  # the metric whose steps it summarises, if not its own

    def __post_init__(self) -> None:
        if self.gated and (self.quantity is OTHER or self.better is None):
            raise ValueError(f"To be gated, {self.name} needs a quantity and a better direction.")

    @property
    def curve_suffix(self) -> str:
        """MLflow's tables show a metric's last value, so a summary and a curve need two names."""
        return "_by_step" if self.summary is not Summary.NONE or self.suffixed else ""


@dataclass(frozen=True)
class Phase:
    """A part of a run that has its own peak."""

    name: str
    meaning: str
    in_step: bool = True  # whether its time is part of `time/step_s`

    @property
    def peak(self) -> str:
        return f"memory/{self.name}_peak_mib"

    @property
    def time(self) -> str:
        return f"time/{self.name}_s"


PHASES = {
    phase.name: phase
    for phase in (
        Phase("load", "imports, data, weights, checks, optimizer state and compiling", False),
        Phase("rollout", "sampling, graph capture, tools and rewards"),
        Phase("reference", "the reference model's pass, when `algo.beta` > 0"),
        Phase("update", "the forward and backward passes"),
        Phase("optimizer", "clipping and the optimizer's step"),
        Phase("save", "writing checkpoints and the final model", False),
    )
}


def _peak(name: str, meaning: str, gated: bool = False) -> Metric:
    return Metric(name, meaning, "MiB", "lower", Summary.PEAK, MEMORY, gated)


def _error(name: str, meaning: str, unit: str = "nats", gated: bool = False) -> Metric:
    return Metric(name, meaning, unit, "lower", Summary.POOLED, ERROR, gated)


def _reward(name: str, meaning: str, summary: Summary, gated: bool = False) -> Metric:
    return Metric(name, meaning, "", "higher", summary, REWARD, gated)


# fmt: off
SECTIONS: dict[str, tuple[Metric, ...]] = {
    "Memory": (
        _peak("memory/peak_mib",
              "On CUDA, the allocator's reserved peak. On a CPU, the process's resident peak",
              gated=True),
        _peak("memory/host_peak_mib", "The resident peak, on any device", gated=True),
        _peak("memory/allocated_peak_mib", "On CUDA, the peak in live tensors"),
        *(_peak(phase.peak, f"The peak during {phase.meaning}") for phase in PHASES.values()),
        Metric("memory/state_bytes_per_parameter",
               "The weights, master weights, gradients and optimizer state that a process holds "
               "on the device, counted from tensors, over the model's parameters",
               "bytes", "lower", Summary.MAX),
    ),
    "Time": (
        Metric("time/step_s", "The sum of the phases below",
               "s", "lower", Summary.WARM_MEDIAN, TIME, gated=True),
        *(Metric(phase.time, f"The time for {phase.meaning}",
                 "s", "lower", quantity=TIME, suffixed=True)
          for phase in PHASES.values() if phase.in_step),
    ),
    "Streamed weights": (
        Metric("offload/streamed_mib", "The layers' weights that a step fetched",
               "MiB", "lower", Summary.MEAN),
        Metric("offload/disk_read_mib", "What it read from a disk, and not from the page cache",
               "MiB", "lower", Summary.MEAN),
        Metric("offload/wait_s", "The part of its time in which it waited for a layer",
               "s", "lower", Summary.WARM_MEDIAN, TIME),
    ),
    "Numerical error": (
        _error("entropy/error_mean", "The mean of |estimate − exact| over the probed tokens",
               gated=True),
        *(_error(f"entropy/error_p{percent}", f"Its {percent}th percentile")
          for percent in (50, 95, 99)),
        _error("entropy/error_max", "Its largest value"),
        Metric("entropy/bias", "The mean of estimate − exact", "nats", summary=Summary.POOLED),
        Metric("entropy/kept_mass", "The probability that the top `entropy.k` tokens hold",
               "share", "higher", Summary.POOLED),
        Metric("entropy/mask_mismatch",
               "With `algo.top_entropy_quantile`: of the tokens that the estimate or the exact "
               "entropy would train on, those that only one of them would",
               "share", "lower", Summary.POOLED),
        _error("gradient/error",
               "The relative L2 error of the loss gradient at the final hidden states",
               unit="", gated=True),
        Metric("update/error",
               "‖Δ − Δ*‖ / ‖Δ*‖, for the weights' change so far, Δ, and the change Δ* that float32 "
               "AdamW makes on the same gradients", "", "lower", Summary.LAST, ERROR),
        Metric("update/kept", "Δ·Δ* / ‖Δ*‖²: the share of that change that was really made",
               "share", summary=Summary.LAST),
        Metric("update/cosine", "The cosine between Δ and Δ*, whatever their sizes",
               "", "higher", Summary.LAST),
        Metric("update/rounded_away_share",
               "With `optimizer.rounding=nearest`: the share of the rule's own float32 update "
               "that rounding lost", "share", "lower", Summary.MEAN),
        Metric("quantize/kl",
               "With `model.quantize=nf4`: KL(quantised ‖ original) over the whole vocabulary, as "
               "a mean over the first probe's tokens",
               "nats", "lower", Summary.ONCE, ERROR),
    ),
    "Reward": (
        _reward("reward/eval_before", "Held-out reward before the first step", Summary.ONCE),
        _reward("reward/eval_after", "Held-out reward after the last step", Summary.ONCE,
                gated=True),
        _reward("reward/mean", "The mean over the completions that have a reward", Summary.NONE),
        _reward("reward/by_function/<name>", "The same for one reward function", Summary.NONE),
        Metric("reward/area", "`reward/mean` over the whole run. Of two runs that end level, it is "
               "higher for the one that learned sooner",
               "", "higher", Summary.MEAN, REWARD, curve="reward/mean"),
        Metric("reward/logged/<name>",
               "The mean of what reward functions gave `log_metric`, or returned beside `score`"),
        Metric("reward/std", "The standard deviation of those rewards"),
        Metric("reward/missing_share", "Completions without a reward", "share", "lower"),
        Metric("reward/flat_group_share", "Groups whose rewards are all equal", "share", "lower"),
    ),
    "Evaluation": (
        _reward("eval/reward", "The mean over the held-out prompts of each one's mean reward",
                Summary.LAST_EVALUATION),
        _reward("eval/by_function/<name>", "The same for one reward function, before weighting",
                Summary.LAST_EVALUATION),
        Metric("eval/reward_se", "The standard error of that mean over the prompts",
               summary=Summary.LAST_EVALUATION),
        Metric("eval/prompts", "The held-out prompts that got a reward",
               summary=Summary.LAST_EVALUATION),
        _reward("eval/pass_at_k", "The chance that one of k = `eval.samples` completions passes",
                Summary.LAST_EVALUATION),
        _reward("eval/pass_at/<k>", "The same for k = 1, 2, 4 and so on, below `eval.samples`",
                Summary.LAST_EVALUATION),
        Metric("eval/best_reward", "With `eval.keep_best`, the highest `eval/reward`. It is "
               "optimistic, being the best of several", summary=Summary.ONCE),
        Metric("eval/best_step", "The step of that evaluation", summary=Summary.ONCE),
    ),
    "Training": (
        Metric("loss", "The objective, as a mean over the batch's updates"),
        Metric("grad_norm", "The gradient's norm before clipping, as a mean over those updates"),
        Metric("lr", "The learning rate of this step"),
        Metric("entropy/mean", "The mean over all completion tokens, before the batch's updates",
               "nats"),
        Metric("kl", "The k3 estimate against the reference, over the same tokens", "nats"),
        Metric("update/clipped_share",
               "Tokens whose ratio was clipped, as a mean over the batch's updates", "share"),
        Metric("update/skipped_share",
               "Sequences that got no backward pass because their gradient is zero. They still "
               "get a forward pass, so no metric leaves them out", "share"),
        Metric("update/largest_micro_batch", "Its size, which `train.micro_batch_tokens` bounds",
               "tokens", summary=Summary.MAX),
        Metric("update/loss_scale", "In float16, the factor on the loss"),
        Metric("update/overflows", "In float16, how often the loss scale had to be halved",
               "", "lower", Summary.SUM),
    ),
    "Sampling": (
        Metric("completion/length_mean", "A completion's mean length, with its end token and "
               "without tool output", "tokens"),
        Metric("completion/length_min", "The shortest completion", "tokens"),
        Metric("completion/length_max", "The longest completion", "tokens"),
        Metric("completion/truncated_share", "Completions cut off at `rollout.max_new_tokens`",
               "share", "lower"),
        Metric("rollout/tokens_per_s", "Completion tokens over the time spent sampling",
               "tokens/s", "higher", Summary.MEDIAN, TIME),
        Metric("rollout/sync_s", "With `sampler=vllm`: the time for handing it the weights and "
               "checking them", "s", "lower", Summary.MEDIAN, TIME),
        Metric("rollout/kept_mass", "The probability that top-k and top-p left to sample from",
               "share"),
        Metric("rollout/recomputed_tokens", "Tokens that were computed again after their sequence "
               "was paused for lack of cache", "tokens", "lower", Summary.MEAN),
        Metric("rollout/padding_share", "Of the tokens computed, those that were only padding",
               "share", "lower", Summary.MEAN),
    ),
    "Dynamic sampling": (
        Metric("dynamic_sampling/rounds", "Batches that the step sampled, the first included",
               "", "lower", Summary.MEAN),
        Metric("dynamic_sampling/extra_groups", "Groups that were sampled and not trained on",
               "", "lower", Summary.SUM),
        Metric("dynamic_sampling/extra_tokens", "The sampled tokens of those groups",
               "tokens", "lower", Summary.SUM),
        Metric("dynamic_sampling/flat_share",
               "Flat groups that stayed in the batch, because the rounds ran out",
               "share", "lower", Summary.MEAN),
    ),
    "Tools": (
        Metric("tools/turns_mean", "The model's turns in a completion", summary=Summary.MEAN),
        Metric("tools/call_share", "Completions with at least one of `tools/calls`",
               "share", summary=Summary.MEAN),
        Metric("tools/calls", "Calls that were answered, the failed ones included",
               summary=Summary.SUM),
        Metric("tools/malformed",
               "Calls that could not be parsed, or had an unknown tool or wrong arguments",
               "", "lower", Summary.SUM),
        Metric("tools/exceptions", "Calls in which the tool raised", "", "lower", Summary.SUM),
        Metric("tools/timeouts", "Calls that outlasted `rollout.tool_timeout`",
               "", "lower", Summary.SUM),
        Metric("tools/cut_outputs", "Calls whose output was cut, or had no room at all",
               "", "lower", Summary.SUM),
        Metric("tools/cut_prompts",
               "Prompts in which the text from `reset` was cut at `task.max_prompt_tokens`",
               "", "lower", Summary.SUM),
        Metric("tools/out_of_turns_share",
               "Completions whose last turn under `rollout.max_turns` made a call, never run",
               "share", "lower", Summary.MEAN),
        Metric("tools/output_tokens_mean",
               "A completion's tokens that the model did not sample: tool output and its framing",
               "tokens", summary=Summary.MEAN),
        Metric("tools/wait_s", "The part of `time/rollout_s` spent on resets, calls and their text",
               "s", "lower", Summary.MEDIAN, TIME),
    ),
    "CUDA graphs": (
        Metric("cuda_graph/planned", "Buckets that the settings ask for", summary=Summary.MAX),
        Metric("cuda_graph/captured", "Graphs that were captured", summary=Summary.MAX),
        Metric("cuda_graph/steps/<bucket>", "Sampling steps padded to that bucket", suffixed=True),
        Metric("cuda_graph/eager_fallbacks", "Sampling steps that no bucket held",
               "", "lower", Summary.SUM),
        Metric("cuda_graph/replays", "On CUDA, sampling steps that replayed a graph",
               summary=Summary.SUM),
        Metric("cuda_graph/pool_mib", "On CUDA, the memory pool of all graphs",
               "MiB", "lower", Summary.MAX, MEMORY),
        Metric("cuda_graph/capture_s", "On CUDA, the time for warming up and capturing",
               "s", "lower", Summary.SUM, TIME),
    ),
    "Sampler against trainer": (
        Metric("rollout_is/mean", "The mean importance weight, before any cut"),
        Metric("rollout_is/std", "The standard deviation of those weights", better="lower"),
        Metric("rollout_is/min", "The smallest weight"),
        Metric("rollout_is/max", "The largest weight"),
        *(Metric(f"rollout_is/p{percent}", f"Their exact {percent}th percentile")
          for percent in (25, 50, 75, 95, 99)),
        Metric("rollout_is/above_share", "Weights above `rollout_is.threshold`", "share", "lower"),
        Metric("rollout_is/below_share", "Weights below its inverse", "share", "lower"),
        Metric("rollout_is/veto_share", "Sequences that `rollout_is.veto` drops", "share", "lower"),
        Metric("rollout_is/ess",
               "The effective sample size, 1 / mean((w / w̄)²), of the weights as applied",
               "share", "higher"),
        Metric("rollout_is/kl", "mean(−d) over the tokens, for d = trainer − sampler log-prob",
               "nats"),
        Metric("rollout_is/k3", "mean(eᵈ − d − 1)", "nats", "lower"),
        Metric("rollout_is/k3_mean", "`rollout_is/k3` over the run", "nats", "lower", Summary.MEAN,
               curve="rollout_is/k3"),
        Metric("rollout_is/chi2", "mean(e²ᵈ) − 1", better="lower"),
    ),
}
# fmt: on

METRICS = {metric.name: metric for section in SECTIONS.values() for metric in section}
# The errors that a setting can cause, with their titles. The report shows them in this order.
ERRORS = {
    "gradient/error": "gradient error",
    "entropy/error_mean": "entropy error",
    "quantize/kl": "quantisation error",
    "update/error": "update error",
    "rollout_is/k3_mean": "sampling error",
}
_FAMILIES = {name.partition("<")[0]: metric for name, metric in METRICS.items() if "<" in name}
_UNKNOWN = Metric("", "Not one of this version's metrics")

_COMBINE: dict[Summary, Callable[[list[float]], float]] = {
    Summary.MAX: max,
    Summary.LAST: lambda values: values[-1],
    Summary.MEDIAN: statistics.median,
    Summary.MEAN: statistics.fmean,
    Summary.SUM: sum,
}
# The metrics whose summary follows from their curve alone, and the function that gives it.
OVER_THE_RUN = {
    name: _COMBINE[metric.summary] for name, metric in METRICS.items() if metric.summary in _COMBINE
}


def describe(name: str) -> Metric:
    """A metric's row. A name without one has no unit, no direction, no summary and no noise."""
    families = (metric for prefix, metric in _FAMILIES.items() if name.startswith(prefix))
    return METRICS.get(name) or next(families, _UNKNOWN)
