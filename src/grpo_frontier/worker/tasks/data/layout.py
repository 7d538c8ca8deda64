"""From rows to examples: question and answer, and the layouts of TRL, verl, ShareGPT and others."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.answers import References
from grpo_frontier.worker.tasks.data.cells import ABSENT, is_empty, lookup
from grpo_frontier.worker.tasks.data.choices import (
    check_position,
    find_choices,
    lettered,
    option_texts,
    shows,
)
from grpo_frontier.worker.tasks.data.conflicts import agree
from grpo_frontier.worker.tasks.data.content import to_content
from grpo_frontier.worker.tasks.data.examples import (
    REFERENCE,
    BadRow,
    BadRows,
    Content,
    Example,
    all_text,
)
from grpo_frontier.worker.tasks.data.joining import joined
from grpo_frontier.worker.tasks.data.other_columns import (
    FOR_THE_TEMPLATE,
    template_arguments,
    unseen,
)
from grpo_frontier.worker.tasks.data.prompt_template import PromptTemplate
from grpo_frontier.worker.tasks.data.readers.columns import (
    answer_names,
    fold,
    listed,
    no_such_column,
    prompt_names,
)
from grpo_frontier.worker.tasks.data.readers.record import Record, check_limits


def examples_from(
    records: Iterable[Record],
    name: str,
    spec: TaskSpec,
    template: PromptTemplate | None,
    notices: list[str],
) -> Iterator[Example]:
    references = References(spec)
    layout: _Layout | None = None
    kept, bad = 0, BadRows(spec.skip_bad_rows)
    for record in records:
        try:
            if record.fault:
                raise record.fault
            size = check_limits(record.values, record.where)
            layout = layout or _Layout(record, name, spec, template)
            example = layout.example(record, size, references if spec.needs_answers else None)
        except BadRow as fault:
            bad.add(fault)
        else:
            kept += 1
            yield example
    references.finish()
    if not (kept and layout):
        raise bad.none_left(name)
    notices += [*layout.notices(), *bad.notices(kept)]


class _Layout:
    """Which columns are used. The first row decides."""

    def __init__(
        self, first: Record, name: str, spec: TaskSpec, template: PromptTemplate | None
    ) -> None:
        self._name, self._template = name, template
        self._is_open = bool(spec.environment)  # its `reset` gets the row, and adds to the prompt
        self._notices: list[str] = []
        self._first_solved: str | None = None
        values, where = first.values, first.where
        prompts, answers = (
            [column for column in names if lookup(values, column, where) is not ABSENT]
            for names in (template.columns if template else prompt_names(spec), answer_names(spec))
        )
        if "messages" in prompts and "ground_truth" in answers:  # open-instruct, whatever else
            prompts.sort(key=lambda column: column != "messages")
        if not prompts and self._is_open and not (template or spec.prompt_column):
            prompts = ["prompt"]
        if not prompts:
            raise no_such_column(f"{where},", "prompt", spec, values)
        self._prompt, self._answer = prompts[0], answers[0] if answers else None
        if not answers and (
            spec.answer_column or (spec.needs_answers and not self._solution(first))
        ):
            raise no_such_column(f"{where},", "answer", spec, values)

        self._checks_choices = spec.join_columns and spec.needs_answers and not self._is_open
        self._joins = spec.join_columns and not (template or self._is_open)
        self._joined: dict[str, None] = {}  # columns, in the order in which they were met
        self._unseen: dict[str, None] = {}
        self._by_letter, self._answers = "choice" in spec.rewards, set(answers)
        if self._joins and "instruction" in prompts[1:]:
            prompts.remove("instruction")

        self._note_choice("prompt", [] if template else prompts)
        self._note_choice("answer", answers if spec.needs_answers else [])
        if template and self._answer in template.paths:
            self._notices.append(f"task.prompt_template puts {self._answer} into the prompt.")
        self._used = {*(template.columns if template else prompts), *answers}
        if self._is_open:
            self._used |= {fold(column) for column in values} - set(FOR_THE_TEMPLATE)

    def example(self, record: Record, size: int, references: References | None) -> Example:
        values, where = record.values, record.where
        words, solution = None, None
        if self._template:
            content, words = self._template.content(values, where)
        elif (value := lookup(values, self._prompt, where)) is ABSENT and not self._is_open:
            raise BadRow(f"{where}: the row has no {self._prompt}")
        else:
            value = None if value is ABSENT else value
            content, solution = to_content(value, self._prompt, where, self._is_open)
        answer = lookup(values, self._answer, where) if self._answer else None
        if references and not self._answer:
            answer = self._solution(record)
        answer = None if answer is ABSENT else answer
        added, choices = list[str](), None
        if self._joins or self._checks_choices:
            content, added, choices = self._completed(content, record, str(answer).strip())
            self._joined |= dict.fromkeys(added)
        if self._is_open:  # rows with one prompt are then different problems
            words = repr(sorted(values.items()))
        columns = {
            "answer" if fold(key) == "answer" else key.strip(): value
            for key, value in values.items()
            if fold(key) != "prompt"
        }
        if self._answer or references:
            columns.setdefault("answer", answer)
            # The answer's letter is looked up in `choices`, wherever the row keeps them.
            whole = replace(record, values={**values, "choices": choices}) if choices else record
            reference = references.read(answer, whole) if references else answer
            if reference != columns["answer"]:
                columns[REFERENCE] = reference
        if solution or (references and not self._answer):
            use = "the answer" if references and not self._answer else "a solution"
            self._first_solved = self._first_solved or (
                f"{where}: the last assistant turn of {self._prompt} is taken for {use} and left "
                "out of the prompt, in every such row. Only under `prompt` is it continued."
            )
        arguments, passed = template_arguments(record, self._used, self._joins)
        used = self._used.union(map(fold, added + passed))
        self._unseen |= dict.fromkeys(unseen(record, content, used, self._joins))
        return Example(content, columns, where, arguments, words, size)

    def notices(self) -> list[str]:
        notices = list(self._notices)
        if self._joined:
            notices.append(
                f"{self._name}: joined {listed(self._joined)} into the prompt. "
                "task.prompt_template arranges it otherwise, and task.join_columns=false stops it."
            )
        if self._unseen:
            fields = "\\n\\n".join(f"{{{name}}}" for name in [self._prompt, *self._unseen][:9])
            notices.append(
                f"{self._name}: the model does not see {listed(self._unseen)}. If that is text of "
                f"the prompt, join it in, as with \"task.prompt_template='{fields}'\"."
            )
        return [*notices, self._first_solved] if self._first_solved else notices

    def _completed(
        self, content: Content, record: Record, answer: str
    ) -> tuple[Content, list[str], Any]:
        """The prompt with the row's other parts, their columns, and the row's choices."""
        row, where = record.values, record.where
        parent, _, _ = self._prompt.rpartition(".")  # ARC keeps question.choices by question.stem
        if parent and (nested := lookup(row, f"{parent}.choices", where)) is not ABSENT:
            row = {"choices": nested, **row}
        taken = self._used if self._joins else self._answers
        names = {fold(c): c for c in row if fold(c) not in taken and not is_empty(row[c])}
        columns, choices = find_choices(row, names, answer, self._by_letter, where)
        options, lines, added = option_texts(choices), "", list[str]()
        needs_value = self._checks_choices and not self._by_letter
        is_value = needs_value and any(agree(answer, option) for option in options)
        if self._joins:
            if choices and not shows(all_text(content), choices):
                # Letters would invite a letter for an answer, and only its value is paid.
                lines = "\n".join(f"- {o}" for o in options) if is_value else str(lettered(choices))
            content, added = joined(content, row, names, lines.strip(), where)
        if self._checks_choices and options and not is_value:
            check_position(answer, choices, all_text(content), self._by_letter, where)
        return content, added + columns * bool(lines), choices

    def _solution(self, record: Record) -> str | None:
        try:
            value = lookup(record.values, self._prompt, record.where)
            return to_content(value, self._prompt, record.where)[1]
        except BadRow:
            return None

    def _note_choice(self, kind: str, found: list[str]) -> None:
        if len(found) > 1:
            join = ", or task.prompt_template to join them" if kind == "prompt" else ""
            self._notices.append(
                f"{self._name}: the {kind} is read from {found[0]}, not {' or '.join(found[1:])}. "
                f"Set task.{kind}_column to choose{join}."
            )
