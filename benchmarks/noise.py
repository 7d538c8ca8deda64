"""A reward that leaves no group flat, so that a trainer can skip nothing."""

import random

_stream = random.Random(0)


def reward(completions: list[object], **_: object) -> list[float]:
    return [_stream.random() for _ in completions]
