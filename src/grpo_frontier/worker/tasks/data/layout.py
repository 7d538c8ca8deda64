"""From rows to examples: question and answer, and the layouts of TRL, open-instruct and verl."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.answers import References
from grpo_frontier.worker.tasks.data.content import to_content, unpacked
from grpo_frontier.worker.tasks.data.examples import REFERENCE, BadRow, Example
from grpo_frontier.worker.tasks.data.readers.columns import (
    answer_names,
    fold,
    no_such_column,
    prompt_names,
)
from grpo_frontier.worker.tasks.data.readers.record import Record, check_limits

_ABSENT = object()


def examples_from(
    records: Iterable[Record], name: str, spec: TaskSpec, notices: list[str]
) -> Iterator[Example]:
    """The first row decides which columns are used."""
    references = References(spec)
    columns: tuple[str, str | None] | None = None
    kept, skipped, first_fault = 0, 0, ""
    for record in records:
        check_limits(record.values, record.where)
        try:
            columns = columns or _choose_columns(record, name, spec, notices)
            example = _example(record, *columns, references if spec.needs_answers else None)
        except BadRow as fault:
            if not spec.skip_bad_rows:
                raise BadInput(
                    f"{fault}. Fix the row, or set task.skip_bad_rows=true to leave such rows out."
                ) from None
            skipped, first_fault = skipped + 1, first_fault or str(fault)
        else:
            kept += 1
            yield example
    references.finish()
    if not kept:
        cause = f" that can be used. The first: {first_fault}" if skipped else ""
        raise BadInput(f"{name} has no rows{cause}. Give data with at least one prompt.")
    if skipped:
        notices.append(
            f"Left out {skipped:,} of {kept + skipped:,} rows as bad. The first: {first_fault}."
        )


def _choose_columns(
    record: Record, name: str, spec: TaskSpec, notices: list[str]
) -> tuple[str, str | None]:
    prompts, answers = (
        [column for column in names if _get(record.values, column, record.where) is not _ABSENT]
        for names in (prompt_names(spec), answer_names(spec))
    )
    if "messages" in prompts and "ground_truth" in answers:  # open-instruct, whatever else it has
        prompts.sort(key=lambda column: column != "messages")
    if not prompts:
        raise no_such_column(f"{record.where},", "prompt", spec, record.values)
    if not answers and (spec.needs_answers or spec.answer_column):
        raise no_such_column(f"{record.where},", "answer", spec, record.values)
    for kind, found in (("prompt", prompts), ("answer", answers if spec.needs_answers else [])):
        if len(found) > 1:
            notices.append(
                f"{name}: the {kind} is read from {found[0]}, not {' or '.join(found[1:])}. "
                f"Set task.{kind}_column to choose."
            )
    return prompts[0], answers[0] if answers else None


def _example(
    record: Record, prompt: str, answer: str | None, references: References | None
) -> Example:
    values, where = record.values, record.where
    if (value := _get(values, prompt, where)) is _ABSENT:
        raise BadRow(f"{where}: the row has no {prompt}")
    content = to_content(value, prompt, where)
    columns = {
        "answer" if fold(key) == "answer" else key.strip(): value
        for key, value in values.items()
        if fold(key) != "prompt"
    }
    if answer:
        value = _get(values, answer, where)
        value = None if value is _ABSENT else value
        columns.setdefault("answer", value)
        reference = references.read(value, record) if references else value
        if reference != columns["answer"]:
            columns[REFERENCE] = reference
    return Example(content, columns, where)


def _get(values: Mapping[str, Any], column: str, where: str) -> Any:
    """The value under a folded name, which may step into nested values with dots."""
    if column in values:
        return values[column]
    for key, value in values.items():
        name = fold(str(key))
        if name == column:
            return value
        if column.startswith(f"{name}."):
            if isinstance(value, str) and value.startswith("{"):
                value = unpacked(value, where)
            if isinstance(value, dict):
                return _get(value, column[len(name) + 1 :], where)
    return _ABSENT
