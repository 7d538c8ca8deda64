"""Predictions in a few words."""

from grpo_frontier.lab.config.overrides import written
from grpo_frontier.lab.config.space import as_overrides
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.predict.remedies import Remedy
from grpo_frontier.spec.prediction import HOST_PEAK, PEAK, STEP, Prediction

NOTHING_LOSSY = (
    "No lossy change is predicted to make it fit either. What is left is a smaller model, fewer "
    "tokens (rollout.max_new_tokens, task.max_prompt_tokens), or more memory."
)


def mib(value: float) -> str:
    return terminal.format_metric(PEAK, value)


def duration(prediction: Prediction, metric: str = STEP) -> str:
    """To two digits, and on a GPU as a range."""
    if metric not in prediction.summary:
        return ""
    ends = prediction.time_ranges.get(metric, [prediction.summary[metric]])
    unit, size = ("h", 3600) if ends[0] >= 3600 else ("min", 60) if ends[0] >= 100 else ("s", 1)
    return " to ".join(f"{float(f'{end / size:.2g}'):,g}" for end in ends) + f" {unit}"


def cost(prediction: Prediction) -> str:
    host = f", {mib(prediction.summary[HOST_PEAK])} on the host," if prediction.gpu else ""
    return f"{mib(prediction.summary[PEAK])}{host} and {duration(prediction)} a step"


def remedy(found: Remedy, asked: Prediction) -> str:
    changes, ratio = as_overrides(found.point), found.prediction.summary[STEP] / asked.summary[STEP]
    text = f"{' '.join(changes)}: {cost(found.prediction)}, {ratio:.2f} times the time"
    unsaid = [written(*item) for item in found.lossy.items() if item[0] not in found.point]
    return f"{text}. It sets {' '.join(unsaid)}" if unsaid else text
