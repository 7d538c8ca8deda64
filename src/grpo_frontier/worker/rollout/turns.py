"""Multi-turn rollouts, above any sampler: sample a turn, add the reply to it, and sample again.

A turn goes on from the very ids of the turns before it. None is decoded and tokenized again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from grpo_frontier.worker.rollout.samplers import Request
from grpo_frontier.worker.tasks.types import Episodes, Turn
from grpo_frontier.worker.types import Completion

Generate = Callable[[Sequence[Request]], list[Completion]]


@dataclass
class _Rollout:
    first: Request
    pieces: list[Completion] = field(default_factory=list)  # turns, and the replies between them
    ids: list[int] = field(default_factory=list)

    @property
    def tokens_left(self) -> int:
        return self.first.max_new_tokens - len(self.ids)

    def add(self, piece: Completion) -> None:
        self.pieces.append(piece)
        self.ids += piece.ids

    def later_request(self, number: int, group: int) -> Request:
        seed = f"{self.first.seed}/turn {number}"
        return replace(self.first, prompt=self.first.prompt + self.ids, seed=seed, group=group)

    def joined(self) -> Completion:
        return replace(
            self.pieces[-1],
            ids=self.ids,
            logps=[logp for piece in self.pieces for logp in piece.logps],
            loss_mask=[kept for p in self.pieces for kept in p.loss_mask or [True] * len(p.ids)],
            kept_mass=sum(piece.kept_mass for piece in self.pieces),
        )


def take_turns(
    generate: Generate, requests: Sequence[Request], episodes: Episodes
) -> list[Completion]:
    """A request's `max_new_tokens` bounds its turns and the replies to them together."""
    rollouts = [_Rollout(request) for request in _with_prompts_of(episodes, requests)]
    asked = {index: rollout.first for index, rollout in enumerate(rollouts)}
    number = 1
    while asked:
        batch = [
            replace(request, max_new_tokens=episodes.allowance(number, rollouts[index].tokens_left))
            for index, request in asked.items()
        ]
        turns = []
        for index, request, completion in zip(asked, batch, generate(batch), strict=True):
            rollouts[index].add(completion)
            turns.append(Turn(index, request.prompt, completion, rollouts[index].tokens_left))
        replies, number, asked = episodes.reply(number, turns), number + 1, {}
        for turn, ids in zip(turns, replies, strict=True):
            if ids is not None:
                rollout = rollouts[turn.episode]
                rollout.add(Completion(ids, [0.0] * len(ids), "", False, [False] * len(ids)))
                asked[turn.episode] = rollout.later_request(number, group=turn.episode)
    return [episodes.finish(index, rollout.joined()) for index, rollout in enumerate(rollouts)]


def _with_prompts_of(episodes: Episodes, requests: Sequence[Request]) -> list[Request]:
    """A sampler takes a group to have one prompt, which environments need not give it."""
    own = [replace(r, prompt=p.ids) for r, p in zip(requests, episodes.prompts, strict=True)]
    of_group = {request.group: request.prompt for request in own}
    if all(request.prompt == of_group[request.group] for request in own):
        return own
    return [replace(request, group=index) for index, request in enumerate(own)]
