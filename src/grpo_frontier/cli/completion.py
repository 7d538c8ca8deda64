"""Tab completion. Hydra writes the shell's script, which calls back here for the candidates."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.completion_plugin import CompletionPlugin

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer, plain_data
from grpo_frontier.lab.config.loader import BASE_CONFIG, config_names
from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.spec import flatten

_WITH_OVERRIDES = ("run", "predict", "eval", "preview")
_NAME, _FOLDER = ("-cn", "--config-name"), ("-cd", "--config-dir")


def complete(words: list[str], commands: Iterable[str]) -> int:
    """`words` is what Hydra's -sc takes, as install=bash."""
    action, _, shell = " ".join(words).partition("=")
    plugins: list[Any] = Plugins.instance().discover(CompletionPlugin)
    shells = {plugin.provides(): plugin for plugin in plugins}
    if action not in ("install", "uninstall", "query") or shell not in shells:
        raise BadInput(
            f"-sc takes install=SHELL or uninstall=SHELL, for {', '.join(shells)}. "
            'Turn completion on with: eval "$(grpo-frontier -sc install=bash)"'
        )
    if action != "query":
        getattr(shells[shell](Composer.open().loader), action)()
        return 0
    line = os.environ.get("COMP_LINE", "")
    line = line[: int(os.environ.get("COMP_POINT") or len(line))]
    with suppress(BadInput):  # the line is half written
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
        return [name for name in config_names([folder] if folder else []) if name.startswith(word)]
    composer = Composer.open(name, folder)
    # Of the earlier words, only a group's option can change what there is to choose from.
    groups = composer.loader.list_groups("")
    chosen = [text for text in before if text.partition("=")[0] in groups and "," not in text]
    config = plain_data(composer.config(chosen), resolve=False)
    values, (key, equals, value) = flatten(config), word.partition("=")
    if equals and key in values and value.startswith((".", "/")):
        return [f"{key}={file}" for file in CompletionPlugin.complete_files(value)]
    if equals:
        current = [literal(values[key])] if key in values else []
        offered = composer.loader.get_group_options(key) or current
        return [f"{key}={text}" for text in offered if text.startswith(value)]
    # A key is offered as far as its next dot, so that `tr` gives `train.` and not twenty keys.
    found = (re.match(rf"{re.escape(word)}[^.=]*[.=]", f"{name}=") for name in (*groups, *values))
    return sorted({match[0] for match in found if match} - {"hydra="})
