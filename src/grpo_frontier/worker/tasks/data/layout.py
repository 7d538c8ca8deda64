"""From rows to examples: question and answer, and the layouts of TRL, verl, ShareGPT and others."""

from collections.abc import Iterable, Iterator
from typing import Any

from grpo_frontier.rewards.options import read_options
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.answers import References
from grpo_frontier.worker.tasks.data.cells import ABSENT, is_empty, lookup
from grpo_frontier.worker.tasks.data.choices import check_position, find_choices, missing_lines
from grpo_frontier.worker.tasks.data.content import solution_in, to_content
from grpo_frontier.worker.tasks.data.examples import REFERENCE, BadRow, BadRows, Example, all_text
from grpo_frontier.worker.tasks.data.joining import joined
from grpo_frontier.worker.tasks.data.other_columns import template_arguments, unseen
from grpo_frontier.worker.tasks.data.prompt_template import PromptTemplate
from grpo_frontier.worker.tasks.data.readers.columns import (
    FOR_THE_TEMPLATE,
    answer_names,
    fold,
    listed,
    no_such_column,
    prompt_names,
)
from grpo_frontier.worker.tasks.data.readers.record import Record, check_limits, check_prompt_size


def examples_from(
    records: Iterable[Record],
    name: str,
    spec: TaskSpec,
    template: PromptTemplate | None,
    notices: list[str],
) -> Iterator[Example]:
    layout, kept, bad = None, 0, BadRows(spec.skip_bad_rows)
    for record in records:
        try:
            size = check_limits(record.values)
            layout = layout or _Layout(record, spec, template)
            example = layout.example(record, size)
        except BadRow as fault:
            bad.add(f"{record.where}: {fault}")
        except RecursionError:  # `check_limits` does not parse the lists that cells hold as text.
            bad.add(f"{record.where}: a cell is nested too deeply")
        else:
            kept += 1
            yield example
    if not (kept and layout):
        raise bad.none_left(name)
    layout.references.finish()
    notices += [*(f"{name}: {notice}" for notice in layout.notices()), *bad.notices(kept)]


class _Layout:
    """Which columns are used. The first row decides."""

    def __init__(self, first: Record, spec: TaskSpec, template: PromptTemplate | None) -> None:
        self._spec, self._template, self.references = spec, template, References(spec)
        # An environment's `reset` gets the whole row, and adds to the prompt what it needs.
        self._has_reset = bool(spec.environment)
        self._joins = spec.join_columns and not (template or self._has_reset)
        self._joined: dict[str, None] = {}  # columns, in the order in which they were met
        self._unseen: dict[str, None] = {}

        row = first.values
        prompts, self._answers = (
            [column for column in names if lookup(row, column) is not ABSENT]
            for names in (template.columns if template else prompt_names(spec), answer_names(spec))
        )
        if "messages" in prompts and "ground_truth" in self._answers:  # open-instruct's layout
            prompts.sort(key=lambda column: column != "messages")
        if self._joins and "instruction" in prompts[1:]:
            prompts.remove("instruction")
        if not prompts and (template or spec.prompt_column or not self._has_reset):
            raise no_such_column(first.where, "prompt", spec, row)
        self._prompts = prompts or ["prompt"]
        prompt = self._prompts[0]
        self._has_solutions = not template and solution_in(lookup(row, prompt), prompt)
        if not self._answers and (
            spec.answer_column or (spec.needs_answers and not self._answer(first))
        ):
            raise no_such_column(first.where, "answer", spec, row)
        self._used = {*(template.columns if template else prompts), *self._answers}
        if self._has_reset:
            self._used |= set(map(fold, row)) - set(FOR_THE_TEMPLATE)

    def example(self, record: Record, size: int) -> Example:
        spec, row, prompt = self._spec, record.values, self._prompts[0]
        if record.is_totals:
            raise BadRow("it is a row of totals")
        if self._template:
            content, words = self._template.content(row)
        else:
            content, words = to_content(lookup(row, prompt, None), prompt, self._has_reset), None
        if self._has_reset:  # rows with one prompt are then different problems
            words = repr(sorted(row.items()))

        answer, others = self._answer(record), self._other_cells(record)
        text, used = str(answer).strip(), set(self._used)
        choice_columns, choices = find_choices(others, text, spec)
        if self._joins:
            lines = missing_lines(choices, all_text(content), text, spec) if choices else ""
            content, parts = joined(content, others, lines)
            self._joined |= dict.fromkeys(added := parts + choice_columns if lines else parts)
            used.update(map(fold, added))
        if choices and spec.join_columns and spec.needs_answers and not self._has_reset:
            check_position(choices, all_text(content), text, spec, record.where)
        arguments, passed = template_arguments(record, used, self._joins)
        check_prompt_size(len(all_text(content)))
        check_prompt_size(check_limits(arguments))

        columns = {
            "answer" if fold(key) == "answer" else key.strip(): value
            for key, value in row.items()
            if fold(key) != "prompt"
        }
        if self._answers or spec.needs_answers:
            columns.setdefault("answer", answer)
            if spec.needs_answers:
                answer = self.references.read(answer, record, read_options(choices))
            if answer != columns["answer"]:
                columns[REFERENCE] = answer
        self._unseen |= dict.fromkeys(unseen(row, content, used | passed, self._joins))
        return Example(content, columns, record.where, arguments, words, size)

    def notices(self) -> Iterator[str]:
        for kind, found in (
            ("prompt", [] if self._template else self._prompts),
            ("answer", self._answers if self._spec.needs_answers else []),
        ):
            if len(found) > 1:
                yield (
                    f"the {kind} is read from {found[0]}, not {' or '.join(found[1:])}. "
                    f"Set task.{kind}_column to choose."
                )
        if self._template and self._answers and self._answers[0] in self._template.paths:
            yield f"task.prompt_template puts {self._answers[0]} into the prompt."
        if self._has_solutions:
            yield (
                f"the last assistant turn of {self._prompts[0]} is taken for a solution, and left "
                "out of the prompt. Only under `prompt` is it continued."
            )
        if self._joined:
            yield (
                f"joined {listed(self._joined)} into the prompt. task.prompt_template arranges "
                "it otherwise, and task.join_columns=false stops it."
            )
        if self._unseen:
            fields = "\\n\\n".join(f"{{{name}}}" for name in [self._prompts[0], *self._unseen][:9])
            yield (
                f"the model does not see {listed(self._unseen)}. If that is text of the prompt, "
                f"join it in, as with \"task.prompt_template='{fields}'\"."
            )

    def _answer(self, record: Record) -> Any:
        if self._answers:
            return lookup(record.values, self._answers[0], None)
        prompt = self._prompts[0]
        return solution_in(lookup(record.values, prompt), prompt)

    def _other_cells(self, record: Record) -> dict[str, Any]:
        """Those that may hold a part of the question, or its choices."""
        row, taken = dict(record.values), self._used if self._joins else self._answers
        # ARC keeps question.choices beside question.stem.
        if parent := self._prompts[0].rpartition(".")[0]:
            row.setdefault("choices", lookup(row, f"{parent}.choices", None))
        return {key: v for key, v in row.items() if fold(key) not in taken and not is_empty(v)}
