"""Tab completion. Hydra writes the shell's script, and completes groups and keys."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import BASE_CONFIG, Composer, config_root
from grpo_frontier.lab.config.hydra_internals import SHELLS, completions

_WITH_OVERRIDES = ("run", "predict", "eval", "preview")
_NAME, _FOLDER = ("-cn", "--config-name"), ("-cd", "--config-dir")


def complete(words: list[str], commands: Iterable[str]) -> int:
    """`words` is what Hydra's -sc takes, as install=bash."""
    action, _, shell = " ".join(words).partition("=")
    if action not in ("install", "uninstall", "query") or shell not in SHELLS:
        raise BadInput(
            f"-sc takes install=SHELL or uninstall=SHELL, for {', '.join(SHELLS)}. "
            'Turn completion on with: eval "$(grpo-frontier -sc install=bash)"'
        )
    if action != "query":
        getattr(SHELLS[shell](Composer.open().loader), action)()
        return 0
    line = os.environ.get("COMP_LINE", "")
    line = line[: int(os.environ.get("COMP_POINT") or len(line))]
    with suppress(BadInput, HydraException, OmegaConfBaseException):  # the line is half written
        print("\n".join(_candidates(line, commands)))
    return 0


def _candidates(line: str, commands: Iterable[str]) -> list[str]:
    """With none, the shell offers file names."""
    *before, word = [*line.split()[1:], *([""] if line.endswith(" ") else [])] or [""]
    if not before:
        return [name for name in commands if name.startswith(word)]
    if before[0] not in _WITH_OVERRIDES or before[-1] in _FOLDER or word.startswith("-"):
        return []
    after = dict(pairwise(before))
    name = next((after[flag] for flag in _NAME if flag in after), BASE_CONFIG)
    folder = next((Path(after[flag]).expanduser() for flag in _FOLDER if flag in after), None)
    if before[-1] in _NAME:
        folders = [config_root() / "sweeps", *([folder] if folder else [])]
        names = {file.stem for each in folders for file in each.glob("*.yaml")}
        return sorted(name for name in names if name.startswith(word))
    composer = Composer.open(name, folder)
    # Of the earlier words, only a group's option can change what there is to choose from.
    groups = composer.loader.list_groups("")
    chosen = [text for text in before if text.partition("=")[0] in groups and "," not in text]
    found = completions(composer.loader, composer.name, " ".join([*chosen, word]))
    values = composer.values(chosen)  # Hydra would go on into a list, as in task.tools.
    lists = {f"{key}.": f"{key}=" for key, value in values.items() if isinstance(value, list)}
    return [lists.get(text, text) for text in found if text != "preset/"]
