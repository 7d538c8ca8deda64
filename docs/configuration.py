"""Writes the table of keys in configuration.md, from the defaults and the comments in conf/."""

import json
import re
from pathlib import Path

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.loader import config_root

PAGE = Path(__file__).with_name("configuration.md")
HEADING = "## Every key\n"
_LINE = re.compile(r"(?P<indent> *)(?P<name>\w+):[^#]*(# (?P<meaning>.*))?")


def comments(file: Path) -> dict[str, str]:
    """Each commented key of a config file, by its dotted name."""
    text, found, section = file.read_text(), {}, ""
    is_global = file.parent.name == "conf" or "@package _global_" in text
    for match in filter(None, map(_LINE.fullmatch, text.splitlines())):
        section = section if match["indent"] else match["name"]
        parts = [] if is_global else [file.parent.name]
        parts += [section, match["name"]] if match["indent"] else [section]
        if match["meaning"]:
            found[".".join(parts)] = match["meaning"]
    return found


def meanings() -> dict[str, str]:
    """Of every key: the comment in the default config, or else in the option that sets most."""
    conf = config_root() / "conf"
    chosen = Composer.open().config([]).hydra.runtime.choices
    options = sorted(conf.glob("*/*.yaml"), key=lambda file: (len(comments(file)), file))
    defaults = [file for file in options if chosen.get(file.parent.name) == file.stem]
    found: dict[str, str] = {}
    for file in (*options, *defaults, conf / "config.yaml"):
        found |= comments(file)
    return found | {
        f"{group}.name": f"set by `{group}=`" for group in chosen if group not in ("model", "lora")
    }


def page() -> str:
    known, lines = meanings(), ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, value in Composer.open().values([], resolve=False).items():
        default = value if isinstance(value, str) else json.dumps(value)
        meaning = known[key].replace("|", "\\|")
        lines.append(f"| `{key}` | `{default}` | {meaning} |")
    return PAGE.read_text().partition(HEADING)[0] + HEADING + "\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
