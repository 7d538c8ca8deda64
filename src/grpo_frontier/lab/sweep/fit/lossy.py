"""For `fit`: the lossy settings that it measures when no exact one fits. It never chooses them."""

from collections.abc import Sequence

from grpo_frontier.lab.config import presets
from grpo_frontier.lab.config.space import Point
from grpo_frontier.spec import RunSpec

_RULES: list[Point] = [{"optimizer": name} for name in ("adamw_8bit", "adafactor", "sgd")]
_LEANER: list[Point] = [
    {"lora": "r16"},
    {"preset": "minimal"},
    {"lora": "r16", "model.dtype": "auto", "model.quantize": "nf4"},
]


def lossy_trials(leanest: Point, given: Sequence[str]) -> list[Point]:
    """Each on top of the leanest exact setting, but with the optimizer's state left in place."""
    rest = {key: value for key, value in leanest.items() if key != "offload"}
    # A rule with less state saves nothing more once the state is offloaded.
    points = _LEANER if "offload" in leanest else _RULES + _LEANER
    if any("gpu" in presets.names_in(text) for text in given):  # or another would replace it
        points = [{"preset": f"[gpu,{p['preset']}]"} if "preset" in p else p for p in points]
    return [point | rest for point in points]


def adds_loss(spec: RunSpec, asked: RunSpec) -> bool:
    return bool(spec.lossy().items() - asked.lossy().items())
