"""`task=reasoning_gym`: the rows of one of that library's data sets, and its own score."""

import ast
import functools
import importlib.metadata
import importlib.util
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.rewards.answers import final_answer
from grpo_frontier.rewards.time_limit import within
from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.fields import suggest
from grpo_frontier.spec.task import GYM
from grpo_frontier.worker.tasks.data.examples import REFERENCE, Example, Examples
from grpo_frontier.worker.tasks.generated import wording

_USUAL_OPTIONS = {"size": 2000, "seed": 0}  # the run's seed changes only the order of the rows
_SCORING_S = 5
# These data sets run an answer as Python, with eval or SymPy's parser. Another release may have
# more of them, so only the one that was checked is accepted.
RELEASE = "0.1.25"
RUN_ANSWERS = (
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
    *("simple_integration", "intermediate_integration", "polynomial_multiplication"),
)
# These two do as well, but need only arithmetic. Without powers, that cannot fill the memory.
RUN_ARITHMETIC = ("countdown", "puzzle24")
_ARITHMETIC = re.compile(r"(?:[-+/0-9.()\s]|\*(?!\s*\*))*", re.ASCII)


def gym_examples(spec: TaskSpec) -> Examples:
    dataset, worded = _open(spec.subset or ""), wording(spec)

    def rows() -> Iterator[Example]:
        for index in range(len(dataset)):
            random.seed(index)  # list_functions draws from the global generator too
            try:
                entry = dataset[index]
            except Exception as error:  # a generator gives up on options that it cannot meet
                cause = first_line(error)
                raise BadInput(f"task.subset={spec.subset} gave no row: {cause}.") from None
            # In a list, an answer such as "[1, 2]" is not taken for two alternatives.
            columns = entry | {REFERENCE: [entry["answer"]]}
            yield Example(worded(entry["question"]), columns, f"row {index + 1}")

    return Examples(rows(), None)


def gym_rewards(
    spec: TaskSpec, texts: Sequence[str], rows: Sequence[Mapping[str, Any]]
) -> list[float | None]:
    dataset = _open(spec.subset or "")
    from reasoning_gym.utils import extract_answer

    is_run = _parsed(spec.subset or "")[0] in RUN_ARITHMETIC

    def score(text: str, row: Mapping[str, Any]) -> float:
        answer = extract_answer(text.rpartition("</think>")[2]) or final_answer(text)
        if not answer or (is_run and not _ARITHMETIC.fullmatch(answer)):
            return 0.0
        try:
            return float(within(_SCORING_S, lambda: dataset.score_answer(answer, row)) or 0)
        except Exception:  # some scorers raise on an answer that they cannot parse
            return 0.0

    return list(map(score, texts, rows))


@functools.cache
def _open(subset: str) -> Any:
    found = importlib.util.find_spec(GYM) and importlib.metadata.version(GYM)
    if found != RELEASE:
        raise BadInput(
            f"task={GYM} needs reasoning-gym {RELEASE}, and {found or 'none'} is installed. "
            "Install it: pip install 'grpo-frontier[reasoning-gym]'"
        )
    from reasoning_gym.factory import DATASETS, create_dataset

    name, options = _parsed(subset)
    if name in RUN_ANSWERS:
        raise BadInput(
            f"task.subset={subset} is refused, because its scorer would run the model's answer as "
            "Python. Choose another data set."
        )
    offered = DATASETS.keys() - {*RUN_ANSWERS, "composite"}  # that one only mixes the others
    if name not in offered:
        hint = suggest(name, sorted(offered))
        raise BadInput(f"task.subset={subset} names no data set of reasoning-gym. {hint}")
    known = list(DATASETS[name][1].__dataclass_fields__)
    if unknown := [option for option in options if option not in known]:
        raise BadInput(f"In task.subset, {name} has no {unknown[0]}. {suggest(unknown[0], known)}")
    try:
        return create_dataset(name, **_USUAL_OPTIONS | options)
    except (AssertionError, TypeError, ValueError) as error:
        raise BadInput(f"task.subset={subset} is not valid: {first_line(error)}.") from None


def _parsed(subset: str) -> tuple[str, dict[str, Any]]:
    try:
        match ast.parse(subset.strip(), mode="eval").body:
            case ast.Name(name):
                return name, {}
            case ast.Call(ast.Name(name), [], options):
                return name, {str(item.arg): ast.literal_eval(item.value) for item in options}
    except (SyntaxError, ValueError):
        pass
    raise BadInput(
        f"With task=reasoning_gym, task.subset={subset or 'null'} must be a data set's name, with "
        "any options as in Python: 'task.subset=chain_sum(max_digits=2, allow_negation=True)'."
    )
