"""The failures that are a run's result, as opposed to bugs."""


class BadInput(ValueError):
    """Something the user can fix. The message names the cause and the fix; no traceback."""


class Diverged(ArithmeticError):
    """The model's output or gradient stopped being finite. The update was not applied."""


def first_line(error: BaseException) -> str:
    """What another library's error says, to go into a sentence of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")[:300]


def brief(error: BaseException) -> str:
    """All of an error on one line, where the first alone may say little, as a database's does."""
    if isinstance(error, BadInput):
        return str(error)
    return " ".join(str(error).split())[:200] or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """torch and its libraries say so only in the text of a `RuntimeError`."""
    signs = ("out of memory", "t allocate memory", "bad_alloc", "alloc_failed")  # can't, cannot
    head, _, details = str(error).strip().lower().partition("\n")
    if "nccl error" in head:  # which only says "unhandled cuda error"
        return any(sign in head + details for sign in (*signs, "failed to cuda calloc"))
    return isinstance(error, MemoryError) or any(sign in head for sign in signs)
