"""The failures that are a run's result, as opposed to bugs."""


class BadInput(ValueError):
    """Something the user can fix. The message names the cause and the fix; no traceback."""


class Diverged(ArithmeticError):
    """The model's output or gradient stopped being finite. The update was not applied."""
