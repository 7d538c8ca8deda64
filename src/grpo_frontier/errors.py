"""The failures that are a run's result, as opposed to bugs."""


class BadInput(ValueError):
    """Something the user can fix. The message names the cause and the fix; no traceback."""


class Diverged(ArithmeticError):
    """The model's output or gradient stopped being finite. The update was not applied."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch and its libraries say so only in the text of a `RuntimeError`."""
    signs = ("out of memory", "t allocate memory", "bad_alloc", "alloc_failed")  # can't, cannot
    first_line, _, details = str(error).strip().lower().partition("\n")
    if "nccl error" in first_line:  # which only says "unhandled cuda error"
        return any(sign in first_line + details for sign in (*signs, "failed to cuda calloc"))
    return isinstance(error, MemoryError) or any(sign in first_line for sign in signs)
