"""`RunSpec`: everything that defines one run. It is Hydra's schema and the worker's only input."""

from grpo_frontier.spec.fields import flatten
from grpo_frontier.spec.groups import (
    AlgoSpec,
    BudgetSpec,
    CudaGraphSpec,
    EntropySpec,
    EvalSpec,
    HeadSpec,
    LoraSpec,
    ModelSpec,
    OffloadSpec,
    OptimizerSpec,
    ProbeSpec,
    RolloutIsSpec,
    RolloutSpec,
    TrainSpec,
)
from grpo_frontier.spec.run import RECORD_KEYS, RunSpec, distinguishing
from grpo_frontier.spec.sampler import SamplerSpec
from grpo_frontier.spec.task import TaskSpec

__all__ = [
    "RECORD_KEYS",
    "AlgoSpec",
    "BudgetSpec",
    "CudaGraphSpec",
    "EntropySpec",
    "EvalSpec",
    "HeadSpec",
    "LoraSpec",
    "ModelSpec",
    "OffloadSpec",
    "OptimizerSpec",
    "ProbeSpec",
    "RolloutIsSpec",
    "RolloutSpec",
    "RunSpec",
    "SamplerSpec",
    "TaskSpec",
    "TrainSpec",
    "distinguishing",
    "flatten",
]
