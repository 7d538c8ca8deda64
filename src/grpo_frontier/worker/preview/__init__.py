"""`python -m grpo_frontier.worker.preview spec.json`: a run's data and rewards, without weights.

With `--longest-prompt` it prints only that prompt's token count, for sizing a memory probe.
"""

import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.redact import redact
from grpo_frontier.worker.model.source import open_source
from grpo_frontier.worker.preview.rewards import RewardCheck, parts_text
from grpo_frontier.worker.tasks import load_task
from grpo_frontier.worker.tasks.byte_lengths import byte_lengths_note
from grpo_frontier.worker.tasks.dataset import DatasetTask
from grpo_frontier.worker.types import Completion, Prompt

_SHOWN_PROMPTS = 3
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\xa0\xad\u200b\u2028-\u202f\u2066-\u2069\ud800-\udfff\ufeff]"
)


def preview(spec: RunSpec, tokenizer: Any) -> Iterator[str]:
    """The lines of the report."""
    task = load_task(spec, tokenizer)
    if not isinstance(task, DatasetTask):
        yield f"Rows: made for each step; {len(task.held_out):,} held out"
        yield f"Prompt tokens: exactly {task.longest_prompt:,}"
        for number, prompt in enumerate(task.prompts(0, _SHOWN_PROMPTS), 1):
            yield from _prompt_lines(prompt, f"prompt {number}", tokenizer)
        yield "\nRewards are seeded random numbers: these rows have no answers."
        return

    facts = task.facts
    yield (
        f"Rows: {facts['task.rows']:,} ({facts['task.train_rows']:,} to train on, "
        f"{facts['task.eval_rows']:,} held out, {facts['task.too_long_rows']:,} too long)"
    )
    limit = f" (limit {task.limit:,})" if task.limit else ""
    yield f"Prompt tokens: {_percentiles(task.lengths())}{limit}"
    if (in_bytes := byte_lengths_note(spec.model, tokenizer)) and not facts["task.too_long_rows"]:
        yield f"Note: {in_bytes}"  # else the notice of those rows says it
    yield from (f"Note: {notice}" for notice in task.notices)
    if names := facts.get("task.tool_names"):
        yield f"Tools: {', '.join(names.split())} (call format: {facts['task.call_format']})"
    if spec.task.environment:
        yield from _episode_lines(task, tokenizer)
        return
    check = RewardCheck(task, spec, tokenizer)
    for prompt, where in itertools.islice(task.rows(), _SHOWN_PROMPTS):
        yield from _prompt_lines(prompt, where, tokenizer)
        yield from check.row_lines(prompt, where)
    yield ""
    yield from check.lines()


def _episode_lines(task: DatasetTask, tokenizer: Any) -> Iterator[str]:
    """Only a model can play an episode, so each is reset and then scored as it stands."""
    for prompt, where in itertools.islice(task.rows(), _SHOWN_PROMPTS):
        episodes = task.begin([prompt], [where])
        yield from _prompt_lines(episodes.prompts[0], f"{where}, after reset", tokenizer)
        empty = Completion([], [], "", False)
        scores = task.score(episodes.prompts, [empty], 0, episodes.environments)
        yield f"--- an empty completion earns: {parts_text(scores)}"


def _prompt_lines(prompt: Prompt, where: str, tokenizer: Any) -> Iterator[str]:
    yield f"\n=== {where}: {len(prompt.ids):,} tokens"
    text = tokenizer.decode(prompt.ids, clean_up_tokenization_spaces=False)
    yield f"{text}▌"  # where the model goes on, which shows a last space or line end


def _percentiles(lengths: Iterable[int]) -> str:
    """By nearest rank, so that each is the length of a real prompt."""
    percents = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    found = np.percentile(list(lengths), list(percents.values()), method="inverted_cdf")
    return ", ".join(f"{name} {length:,}" for name, length in zip(percents, found, strict=True))


def _printable(text: str) -> str:
    """Mask secrets, and escape invisible characters so that data cannot steer the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], redact(text))


def main(arguments: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        if not arguments or list(arguments[1:]) not in ([], ["--longest-prompt"]):
            raise BadInput(
                "Usage: python -m grpo_frontier.worker.preview <spec.json> [--longest-prompt]"
            )
        folder = RunFolder(Path(arguments[0]).parent)
        folder.spec_file = Path(arguments[0])
        spec = folder.spec_to_load().with_environment()
        tokenizer = open_source(spec.model).tokenizer
        if "--longest-prompt" in arguments:
            longest = load_task(spec, tokenizer).longest_prompt
            print(f"\n{longest}")  # a line of its own, whatever a user's reward file printed
        else:
            for line in preview(spec, tokenizer):
                print(_printable(line), flush=True)
    except BadInput as error:
        print(_printable(str(error)), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
    return 0
