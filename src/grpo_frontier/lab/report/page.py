"""The HTML page. It holds its own pictures, and its policy lets it load nothing else."""

import base64
import hashlib
import re
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from typing import Any

import jinja2

from grpo_frontier import __version__
from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report import caveats, table, wording
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import MEMORY
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.plots.sheet import Plot
from grpo_frontier.lab.report.sources import Sources

_ASSETS = files("grpo_frontier.lab.report") / "assets"
_PIECE = re.compile(r"[^._]*[._]|[^._]+")  # a key may be broken over lines after each


def render(
    sources: Sources, parts: Sequence[tuple[Analysis, list[Plot]]], csv: bytes, noise: Noise
) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"base64": _base64, "counted": wording.count, "pieces": _PIECE.findall}
    html, style, script = (
        (_ASSETS / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    return environment.from_string(html).render(
        title=_title(sources),
        runs=len(sources.runs),
        constraints=sorted({clean(str(c)) for run in sources.runs for c in run.constraints}),
        caveats=list(caveats.of_sweeps(sources.sweeps)),
        sections=[_section(analysis, plots) for analysis, plots in parts],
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


def _section(analysis: Analysis, plots: list[Plot]) -> dict[str, Any]:
    section = analysis.section
    hardware = {clean(key): clean(str(value)) for key, value in section.hardware.items()}
    versions = {name: ", ".join(seen) for name, seen in caveats.versions(section).items()}
    return {
        "machine": section.machine,
        "workload": section.workload,
        "absences": wording.absences(analysis),
        "cards": wording.cards(analysis),
        "budgets": [f"{mib / 1024:g} GiB" for mib in section.budgets_mib(MEMORY)],
        "left_out": wording.left_out(analysis),
        "dominance": wording.dominance(analysis),
        "findings": wording.findings(analysis),
        "caveats": list(caveats.of_section(analysis)),
        "plots": plots,
        "table": table.table(analysis),
        "failures": table.failures(section),
        "hardware": hardware,
        "versions": versions,
    }


def _title(sources: Sources) -> str:
    names = [clean(str(record.name)) for record in sources.sweeps]
    if not names:
        return "GRPO runs" if len(sources.runs) > 1 else "A GRPO run"
    if len(names) > 3:
        return f"{len(names)} GRPO sweeps"
    return f"GRPO sweep{'s' * (len(names) > 1)} {wording.listed(names)}"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
