"""What the tasks that read no data share."""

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


def worded(question: str, where: str, template: PromptTemplate | None, task: str) -> Content | None:
    """The question as `task.prompt_template` puts it, if there is one."""
    try:
        return template.content({"question": question})[0] if template else None
    except BadRow as fault:
        raise BadInput(f"{where}: {fault}. With task={task}, use {{question}}.") from None
