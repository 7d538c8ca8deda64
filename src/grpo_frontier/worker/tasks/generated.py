"""What the tasks that make their own questions share."""

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.examples import BadRow, Content
from grpo_frontier.worker.tasks.data.prompt_template import PromptTemplate


def worded(question: str, where: str, template: PromptTemplate | None, task: str) -> Content | None:
    """The question as `task.prompt_template` puts it, if there is one."""
    try:
        return template.content({"question": question}, where)[0] if template else None
    except BadRow as fault:
        raise BadInput(f"{fault}. With task={task}, use {{question}}.") from None
