"""How large a setting may be. docs/configuration.md lists the limits.

Each lies far above real use, and catches a slip of some zeros that would otherwise fill the memory.
"""

from collections.abc import Mapping
from typing import Any

from grpo_frontier.errors import BadInput

BY_KEY = {
    "train.prompts": 65_536,
    "train.group_size": 16_384,
    "train.updates_per_batch": 10_000,
    "train.processes": 128,
    "algo.max_sampling_rounds": 1000,
    "rollout.max_turns": 10_000,
    "rollout.tool_concurrency": 4096,
    "rollout.max_new_tokens": 2**21,
    "eval.samples": 16_384,
    "lora.rank": 16_384,
    "cuda_graph.count": 1024,
    "cuda_graph.max_tokens": 2**20,
    "offload.reduce_bucket_mib": 65_536,
    "offload.gather_bucket_mib": 65_536,
    "hydra.sweeper.parallel": 1024,
}
WHOLE_NUMBER = 10**15  # of any other key, where a huge value only means "no cap"
COMPLETIONS = 2**20  # in a step
HELD_OUT_PROMPTS = 2**20
HELD_OUT_COMPLETIONS = 2**24  # in one evaluation
SYNTHETIC_PROMPT = 2**21  # tokens
SYNTHETIC_TOKENS = 2**27  # in a step's prompts and the held-out ones together
SEEDS = 1000
GRID = 10_000
ENVIRONMENTS = 8192  # at once in one process, each with a thread
# MLflow's tables of samples are thinned to these, to stay under the 50 MiB that MLflow shows.
TABLE_STEPS = 50  # of each split
TABLE_ROWS = 400  # of each split
TABLE_TEXT_CELL = 4000  # characters of a prompt or a completion
TABLE_EXTRA_CELL = 400
TABLE_EXTRA_COLUMNS = 10


def check_keys(values: Mapping[str, Any]) -> None:
    """Each whole number of these dotted keys, alone or in a list."""
    for key, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            if type(item) is int:
                check(key, item, BY_KEY.get(key, WHOLE_NUMBER))


def check_held_out(prompts: int, samples: int) -> None:
    check("The number of held-out prompts", prompts, HELD_OUT_PROMPTS, "Lower task.eval_size.")
    fix = "Lower eval.samples or task.eval_size."
    check("Held-out prompts × eval.samples", prompts * samples, HELD_OUT_COMPLETIONS, fix)


def check(what: str, amount: int, limit: int, fix: str = "Lower it.") -> None:
    if amount > limit:
        raise BadInput(f"{what} is {amount:,}, and the limit is {limit:,}. {fix}")
