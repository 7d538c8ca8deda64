"""`python -m grpo_frontier.worker.preview spec.json`: a run's data and rewards, without weights.

With `--longest-prompt` it prints only that prompt's token count, for sizing a memory probe.
"""

import bisect
import io
import itertools
import math
import re
import statistics
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.redact import redact
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.task import ANSWER_REWARDS
from grpo_frontier.worker.model.source import open_source
from grpo_frontier.worker.tasks import load_task
from grpo_frontier.worker.tasks.data.examples import reference_of
from grpo_frontier.worker.tasks.data.readers.record import shown
from grpo_frontier.worker.tasks.dataset import DatasetTask
from grpo_frontier.worker.types import Completion, Prompt

_SHOWN_PROMPTS = 3
_SCORED_ROWS = 10_000  # a reward may call a judge, and cost money
_BATCH = 64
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
    yield f"Prompt tokens: {_percentiles(task.lengths())} (limit {spec.task.max_prompt_tokens:,})"
    yield from (f"Note: {notice}" for notice in task.notices)
    for prompt, where in itertools.islice(task.rows(), _SHOWN_PROMPTS):
        yield from _prompt_lines(prompt, where, tokenizer)
        if own := _own_answer(prompt, tokenizer):
            parts = task.score([prompt], [own]).parts
            earned = ", ".join(f"{name} {_score_text(value)}" for name, (value,) in parts.items())
            yield f"--- its answer {_ending(own.text)} earns: {earned}"
    yield ""
    yield from _own_answer_lines(task, spec, tokenizer)


def _prompt_lines(prompt: Prompt, where: str, tokenizer: Any) -> Iterator[str]:
    yield f"\n=== {where}: {len(prompt.ids):,} tokens"
    text = tokenizer.decode(prompt.ids, clean_up_tokenization_spaces=False)
    yield f"{text}▌"  # where the model goes on, which shows a last space or line end


def _percentiles(lengths: Iterable[int]) -> str:
    """By nearest rank, so that each is the length of a real prompt."""
    counts = Counter(lengths)
    values = sorted(counts)
    ranks = list(itertools.accumulate(counts[value] for value in values))
    return ", ".join(
        f"{name} {values[bisect.bisect_left(ranks, math.ceil(ranks[-1] * percent / 100))]:,}"
        for name, percent in (("min", 0), ("p50", 50), ("p90", 90), ("p99", 99), ("max", 100))
    )


def _own_answer(prompt: Prompt, tokenizer: Any) -> Completion | None:
    """The row's answer, as if the model had written it and stopped."""
    answer = reference_of(prompt.columns)
    answer = answer[0] if isinstance(answer, list) and answer else answer
    if answer is None:
        return None
    text = str(answer).encode(errors="replace").decode()
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    ids += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return Completion(ids, [0.0] * len(ids), text, truncated=False)


def _own_answer_lines(task: DatasetTask, spec: RunSpec, tokenizer: Any) -> Iterator[str]:
    rows = itertools.islice(task.rows(), _SCORED_ROWS)
    earned: dict[str, list[float | None]] = {}
    totals: list[float | None] = []
    places: list[str] = []
    unanswered, too_long = 0, 0
    while batch := list(itertools.islice(rows, _BATCH)):
        answered = [(p, own, at) for p, at in batch if (own := _own_answer(p, tokenizer))]
        unanswered += len(batch) - len(answered)
        too_long += sum(len(own.ids) > spec.rollout.max_new_tokens for _, own, _ in answered)
        places += [f"{at} ({_ending(own.text)})" for _, own, at in answered]
        scores = task.score([row[0] for row in answered], [row[1] for row in answered])
        totals += scores.total
        for name, values in scores.parts.items():
            earned.setdefault(name, []).extend(values)
    if not places:
        first, _ = next(task.rows())
        parts = task.score([first], [Completion([], [], "", truncated=False)]).parts
        empty = ", ".join(f"{name} {_score_text(value)}" for name, (value,) in parts.items())
        yield f"These rows have no answers. On the first, an empty completion earns: {empty}"
        return

    scope = "the first " if len(places) + unanswered == _SCORED_ROWS else ""
    yield f"Reward that each row's own answer earns, over {scope}{len(places):,} rows:"
    for name, values in earned.items():
        yield f"  {name}: {_spread(values)}"
        if name not in ("r1_format", "length_penalty"):  # these do not judge the answer
            given = (value for value in values if value is not None)
            best = 1.0 if name in ANSWER_REWARDS else max(given, default=0.0)
            low = [(v, at) for v, at in zip(values, places, strict=True) if v is None or v < best]
            yield from (f"    {_score_text(value)} for {at}" for value, at in low[:5])
            if len(low) > 5:
                yield f"    and {len(low) - 5:,} more under {best:g}"
    if len(earned) > 1 or spec.task.reward_weights:
        yield f"  weighted total: {_spread(totals)}"
    if unanswered:
        yield f"Note: {unanswered:,} rows have no answer, and were not scored."
    if too_long:
        yield (
            f"Note: {too_long:,} of these answers are longer than "
            f"rollout.max_new_tokens={spec.rollout.max_new_tokens}."
        )


def _spread(values: Sequence[float | None]) -> str:
    given = [value for value in values if value is not None]
    missing = f", no reward for {len(values) - len(given):,}" if None in values else ""
    if not given:
        return "no reward for any row"
    return f"mean {statistics.fmean(given):.4g}, min {min(given):g}, max {max(given):g}{missing}"


def _score_text(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def _ending(answer: str) -> str:
    return shown(answer if len(answer) <= 40 else f"...{answer[-37:]}")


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
        spec = folder.read_spec()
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


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
