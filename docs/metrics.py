"""Writes the tables in metrics.md from `grpo_frontier.records.metrics`."""

from pathlib import Path

from grpo_frontier.records.metrics import SECTIONS, Metric, Quantity

PAGE = Path(__file__).with_name("metrics.md")
_HEADER = "| Metric | Meaning | Unit | Better | In the summary | Noise |\n" + "|---" * 6 + "|"


def noise(quantity: Quantity) -> str:
    if quantity.noise is None:
        return "seeds"
    return f"{quantity.noise:.0%}" + (f" + {quantity.floor:g}" if quantity.floor else "")


def row(metric: Metric) -> str:
    meaning = metric.meaning.replace("|", "\\|")
    cells = [f"`{metric.name}`", meaning, metric.unit, metric.better or "", metric.summary.value]
    return f"| {' | '.join(cells)} | {noise(metric.quantity)} |"


def page() -> str:
    tables = (
        "\n".join([f"## {title}\n", _HEADER, *map(row, metrics)])
        for title, metrics in SECTIONS.items()
    )
    return PAGE.read_text().partition("## ")[0] + "\n\n".join(tables) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
