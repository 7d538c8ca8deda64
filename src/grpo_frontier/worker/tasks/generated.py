"""What the tasks that read no data share."""

from collections.abc import Callable

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.examples import BadRow, Content, Example, Examples, as_chat
from grpo_frontier.worker.tasks.data.prompt_template import PromptTemplate


def empty_examples(spec: TaskSpec) -> Examples:
    """For an environment that writes its own prompts. Episodes differ by their seeds alone."""

    def empty(name: str) -> Example:
        return Example(as_chat(""), {}, name, words=name)

    held_out = [empty(f"held-out episode {n + 1}") for n in range(spec.eval_size or 0)]
    return Examples([empty("a training episode")], held_out)


def wording(spec: TaskSpec, usual: Callable[[str], Content] = as_chat) -> Callable[[str], Content]:
    """Makes a prompt of a question: by `task.prompt_template`, or else in the task's usual way."""
    if not spec.prompt_template:
        return usual
    template = PromptTemplate(spec.prompt_template)

    def worded(question: str) -> Content:
        try:
            return template.content({"question": question})[0]
        except BadRow as fault:
            raise BadInput(f"{fault}. With task={spec.name}, use {{question}}.") from None

    return worded
