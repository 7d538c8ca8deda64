"""DAPO's dynamic sampling: flat groups, which have no advantage, give way to further ones."""

from collections.abc import Callable
from dataclasses import replace

from grpo_frontier.ops.advantages import flat_groups
from grpo_frontier.worker.types import Rollouts


def without_flat_groups(
    sample: Callable[[int], Rollouts], most_rounds: int
) -> tuple[Rollouts, dict[str, float]]:
    """A batch as large as one round's. Where the rounds run out, flat groups fill it up."""
    rounds = [sample(0)]
    flat, wanted = flat_groups(rounds[0].rewards).tolist(), len(rounds[0].rewards)
    while flat.count(False) < wanted and len(rounds) < most_rounds:
        rounds.append(sample(len(rounds)))
        flat += flat_groups(rounds[-1].rewards).tolist()
    everything = Rollouts.concat(rounds)
    chosen = sorted(sorted(range(len(flat)), key=flat.__getitem__)[:wanted])
    batch = replace(everything.select(chosen), chosen_from=everything)
    return batch, {
        "dynamic_sampling/rounds": len(rounds),
        "dynamic_sampling/extra_groups": len(flat) - wanted,
        "dynamic_sampling/extra_tokens": int(everything.lengths.sum() - batch.lengths.sum()),
        "dynamic_sampling/flat_share": sum(flat[group] for group in chosen) / wanted,
    }
