"""DAPO's dynamic sampling: flat groups, which have no advantage, give way to further ones."""

from collections.abc import Callable
from dataclasses import replace

from grpo_frontier.ops.advantages import flat_groups
from grpo_frontier.worker.types import Rollouts


def without_flat_groups(
    sample: Callable[[int], Rollouts], most_rounds: int, by_main_reward: bool
) -> tuple[Rollouts, dict[str, float]]:
    """A batch as large as one round's. Where the rounds run out, flat groups fill it up."""

    def are_flat(rollouts: Rollouts) -> list[bool]:
        # A length penalty tells wrong answers apart too, which teaches nothing about the task.
        deciding = rollouts.main_rewards if by_main_reward else rollouts.rewards
        return (flat_groups(deciding) | flat_groups(rollouts.rewards)).tolist()

    rounds = [sample(0)]
    flat, wanted = are_flat(rounds[0]), len(rounds[0].rewards)
    while flat.count(False) < wanted and len(rounds) < most_rounds:
        rounds.append(sample(len(rounds)))
        flat += are_flat(rounds[-1])
    everything = Rollouts.concat(rounds)
    chosen = sorted(sorted(range(len(flat)), key=flat.__getitem__)[:wanted])
    batch = replace(everything.select(chosen), chosen_from=everything)
    return batch, {
        "dynamic_sampling/rounds": len(rounds),
        "dynamic_sampling/extra_groups": len(flat) - wanted,
        "dynamic_sampling/extra_tokens": int(everything.lengths.sum() - batch.lengths.sum()),
        "dynamic_sampling/flat_share": sum(flat[group] for group in chosen) / wanted,
    }
