"""The tools' side of a batch of rollouts: reading each turn, making its calls, and replying."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.tasks.data.content import asks_something
from grpo_frontier.worker.tasks.data.examples import BadRow
from grpo_frontier.worker.tasks.data.tokenize import PromptEncoder
from grpo_frontier.worker.tasks.tools.chat import ToolChat
from grpo_frontier.worker.tasks.tools.environments import Instance
from grpo_frontier.worker.tasks.tools.functions import Malformed, Tools, as_text, job_of
from grpo_frontier.worker.tasks.tools.threads import Job, Result, RolloutThread, side_by_side
from grpo_frontier.worker.tasks.tools.toolbox import Toolbox
from grpo_frontier.worker.tasks.types import Turn
from grpo_frontier.worker.types import Completion, Conversation, Prompt

_NO_NAME = "unknown"  # of a call that names no tool
_CUT = " [cut]"
_LONGEST_TOKEN = 128  # characters; text beyond so many for each token is not even tokenized

_Call = tuple[str, Job | Malformed]  # the tool's name, and its job or why there is none


@dataclass
class _Episode:
    prompt: Prompt
    instance: Instance | None
    tools: Tools
    conversation: Conversation
    answer: str | None = None  # where that is not all of the last turn's text
    out_of_room: bool = False


class ToolUse:
    """What the batches of a run share."""

    def __init__(
        self, spec: RunSpec, toolbox: Toolbox, encoder: PromptEncoder, tokenizer: Any
    ) -> None:
        self.spec, self.toolbox, self._encoder, self._tokenizer = spec, toolbox, encoder, tokenizer
        self.prompt_room = 0  # tokens, with what `reset` adds; set once the task has its rows
        self.chat = ToolChat(encoder.template, tokenizer) if toolbox.names else None

    @property
    def facts(self) -> dict[str, Any]:
        names = {"task.tool_names": " ".join(self.toolbox.names)}
        return names | ({"task.call_format": self.chat.parser.name} if self.chat else {})

    def begin(self, prompts: Sequence[Prompt], seeds: Sequence[str]) -> "ToolEpisodes":
        instances: Sequence[Instance | None] = [None] * len(prompts)
        opened = [(prompt, False) for prompt in prompts]
        if environments := self.toolbox.environments:
            instances = taken = environments.take(prompts)
            opened = list(map(self._opened, prompts, environments.reset(taken, prompts, seeds)))
        episodes = [
            _Episode(prompt, one, self.toolbox.tools_of(one), Conversation(prompt_cut=is_cut))
            for (prompt, is_cut), one in zip(opened, instances, strict=True)
        ]
        return ToolEpisodes(self, episodes)

    def shortened(self, text: str, tokens: int) -> str:
        """Its first tokens, and a mark if there were more."""
        start = text[: (tokens + 1) * _LONGEST_TOKEN]
        ids = self._tokenizer.encode(start, add_special_tokens=False, verbose=False)
        if len(ids) <= tokens and start == text:
            return text
        return str(self._tokenizer.decode(ids[:tokens])).rstrip("\ufffd") + _CUT

    def _opened(self, prompt: Prompt, observation: str) -> tuple[Prompt, bool]:
        """With what `reset` returned, and whether that had to be cut."""
        assert not isinstance(prompt.content, str)
        if not (observation or asks_something(prompt.content)):
            raise BadInput(
                f"The reset of the environment {self.spec.task.environment} returned no text, and "
                "there is no other prompt. Return one, or give rows that have one with task=file."
            )
        limit = tokens = self.prompt_room
        may_cut = self.spec.task.max_prompt_tokens is not None
        while observation and tokens > 0:
            text = self.shortened(observation, tokens) if may_cut else observation
            opened = self._encoder.extended(prompt, text, "What the environment's reset returned")
            if isinstance(opened, BadRow):
                raise opened
            if len(opened.ids) <= limit:
                return opened, text != observation
            if not may_cut:
                raise BadInput(
                    f"The reset of {self.spec.task.environment} gave a prompt of "
                    f"{len(opened.ids):,} tokens, and there is room for {limit:,}. Set "
                    "task.max_prompt_tokens to the longest that it may give; a longer one is cut."
                )
            tokens = min(tokens - 1, limit - len(prompt.ids), tokens + limit - len(opened.ids))
        return prompt, bool(observation)


class ToolEpisodes:
    def __init__(self, use: ToolUse, episodes: list[_Episode]) -> None:
        self._use, self._spec, self._episodes = use, use.spec.rollout, episodes
        self.prompts = [episode.prompt for episode in episodes]
        self.environments = [episode.instance for episode in episodes if episode.instance]

    def allowance(self, number: int, tokens_left: int) -> int:
        return tokens_left

    def reply(self, number: int, turns: Sequence[Turn]) -> list[list[int] | None]:
        calls = [self._read(turn, is_last=number == self._spec.max_turns) for turn in turns]
        results = self._run(turns, calls)
        return [
            self._answer(turn, made, iter(returned)) if made else None
            for turn, made, returned in zip(turns, calls, results, strict=True)
        ]

    def finish(self, episode: int, joined: Completion) -> Completion:
        own = self._episodes[episode]
        return replace(
            joined,
            text=joined.text if own.answer is None else own.answer,
            truncated=joined.truncated or own.out_of_room,
            conversation=own.conversation,
        )

    def _read(self, turn: Turn, is_last: bool) -> list[_Call]:
        """The calls to answer. One that is cut off, or comes in the last turn, is not made."""
        episode, text = self._episodes[turn.episode], turn.completion.text
        message: dict[str, Any] = {"role": "assistant", "content": text}
        calls = []
        if episode.tools and self._use.chat:
            try:
                message = self._use.chat.parse(
                    turn.context, turn.completion, episode.prompt.template_arguments
                )
                calls = [_call(one["function"], episode) for one in message.get("tool_calls", [])]
            except Malformed as fault:
                message["content"], calls = "", [(_NO_NAME, fault)]
        episode.conversation.messages.append(message)
        episode.conversation.turns.append({"role": "assistant", "content": text})
        # Neither a call nor a thought is an answer, and rewards know only `<think>` for a thought.
        thinks = any(message[field] for field in set(message) - {"role", "content"})
        is_mixed = calls or (thinks and "</think>" not in text)
        episode.answer = message["content"] if is_mixed else None
        if turn.completion.truncated:
            return []
        episode.conversation.out_of_turns = is_last and bool(calls)
        return [] if is_last else calls

    def _run(self, turns: Sequence[Turn], calls: Sequence[list[_Call]]) -> list[list[Result]]:
        work = []
        for turn, made in zip(turns, calls, strict=True):
            instance = self._episodes[turn.episode].instance
            jobs = [job for _, job in made if not isinstance(job, Malformed)]
            work.append(
                (instance.thread if instance else RolloutThread(self._use.toolbox.loop), jobs)
            )
        return side_by_side(work, self._spec.tool_concurrency, self._spec.tool_timeout)

    def _answer(self, turn: Turn, calls: list[_Call], ran: Iterator[Result]) -> list[int] | None:
        """Outputs are cut to half their length until the model has a token left to go on with."""
        assert self._use.chat
        episode, last = self._episodes[turn.episode], turn.completion.ids[-1]
        conversation, shortened = episode.conversation, self._use.shortened
        whole = [(name, self._text(job, ran, conversation)) for name, job in calls]
        conversation.calls += len(calls)
        tokens = min(turn.tokens_left, self._spec.max_tool_tokens or turn.tokens_left)
        while tokens:
            kept = [(name, shortened(text, tokens)) for name, text in whole]
            outputs = [{"role": "tool", "name": name, "content": text} for name, text in kept]
            ids = self._use.chat.reply(outputs, last, episode.prompt.template_arguments)
            if len(ids) < turn.tokens_left:
                conversation.cut += sum(output not in kept for output in whole)
                conversation.messages += outputs
                conversation.turns += copy.deepcopy(outputs)  # a reward may change the messages
                return ids
            tokens //= 2
        conversation.cut += len(calls)
        episode.out_of_room = True
        return None

    def _text(self, job: Job | Malformed, ran: Iterator[Result], conversation: Conversation) -> str:
        """A failure is written as TRL writes it, which rewards made for TRL may look for."""
        if isinstance(job, Malformed):
            conversation.malformed += 1
            error = str(job)
        elif (result := next(ran)).timed_out:
            conversation.timed_out += 1
            error = f"The call timed out after {self._spec.tool_timeout:g} s."
        elif result.error:
            conversation.raised += 1
            error = str(result.error) or type(result.error).__name__
        else:
            return str(result.value)
        return as_text({"error": error})


def _call(function: dict[str, Any], episode: _Episode) -> _Call:
    name, arguments = function["name"], copy.deepcopy(function["arguments"])
    try:
        return name, job_of(name, arguments, episode.tools)
    except Malformed as fault:
        return name if name in episode.tools else _NO_NAME, fault
