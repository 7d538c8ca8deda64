"""The HTML page. It holds its own plots, and its policy lets it load nothing else."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files

import jinja2

from grpo_frontier import __version__
from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report import answer, caveats, commands, table, wording
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.plots.figure import Plot
from grpo_frontier.lab.report.sources import Sources
from grpo_frontier.lab.results.shareable import PAGE_MARK

_ASSETS = files("grpo_frontier.lab.report") / "assets"


def render(
    sources: Sources, parts: Sequence[tuple[Analysis, list[Plot]]], csv: bytes, noise: Noise
) -> str:
    style, script = ((_ASSETS / f"page.{kind}").read_text("utf-8") for kind in ("css", "js"))
    return _template().render(
        title=_title(sources),
        mark="" if sources.withheld is None else PAGE_MARK,
        sources=sources,
        parts=parts,
        constraints=sorted({clean(str(c)) for run in sources.runs for c in run.constraints}),
        unreadable=[
            clean(reason.replace(str(path), path.name)) for path, reason in sources.unreadable
        ],
        noise=noise,
        csv=csv,
        style=style,
        script=script,
        script_digest=hashlib.sha256(script.encode()).digest(),
        made=f"grpo-frontier {__version__} on {datetime.now():%Y-%m-%d}",
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"base64": _base64, "counted": wording.count}
    environment.filters |= {"clean": lambda value: clean(str(value))}
    parts = (answer, caveats, commands, table, wording)
    modules = {module.__name__.rpartition(".")[2]: module for module in parts}
    return environment.from_string((_ASSETS / "page.html").read_text("utf-8"), modules)


def _title(sources: Sources) -> str:
    names = [clean(str(record.name)) for record in sources.sweeps]
    if not names:
        return "GRPO runs" if len(sources.runs) > 1 else "A GRPO run"
    if len(names) > 3:
        return f"{len(names)} GRPO sweeps"
    return f"GRPO {'sweeps' if len(names) > 1 else 'sweep'} {wording.listed(names)}"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
