"""What a sweep tells the user after each trial, and at the end."""

from contextlib import suppress
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.space import as_overrides
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.terminal import format_metric, say
from grpo_frontier.lab.predict.remedies import Remedies
from grpo_frontier.lab.report import sources, terminal_answer
from grpo_frontier.lab.report.analysis import Analysis, analyses
from grpo_frontier.lab.report.measures import canonical
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.wording import some
from grpo_frontier.lab.results.frontier import by_hardware
from grpo_frontier.lab.results.sweep import NOT_EXACT, PREDICTED, SweepRecord, Trial
from grpo_frontier.lab.runs.single import ending
from grpo_frontier.lab.sweep.fit.answer import no_gpu_measured, show_fastest, show_what_is_left
from grpo_frontier.lab.sweep.tuning import SCORE
from grpo_frontier.lab.tracking.live import ui_command

_USUAL_METRICS = ("memory/peak_mib", "time/step_s", "entropy/error_mean", "reward/eval_after")


def announce(trial: Trial, done: int, total: int | None, record: SweepRecord, reused: bool) -> None:
    position = f"[{done}/{total}]" if total else f"[{done}]"
    if trial.status == "ok":
        names = [name for name in _columns(record) if name in trial.summary]
        outcome = ", ".join(f"{name} {format_metric(name, trial.summary[name])}" for name in names)
        if trial.broken == [NOT_EXACT]:
            outcome += "; it fits, but is lossy"
        elif broken := [rule for rule in trial.broken if rule != NOT_EXACT]:
            outcome += f"; fails on {', '.join(broken)}"
    else:
        outcome = _failure(trial)
    remark = " (measured before)" if reused and trial.runs else ""
    say(f"{position} {trial.name}: {outcome}{remark}")


def show(record: SweepRecord, folder: Path, page: Path | None, remedies: Remedies | None) -> None:
    say()
    if caveat := no_gpu_measured(record, remedies):
        say(f"{caveat}\n", "bold yellow")
    analysed: list[Analysis] = []  # by the report's rules, so that the two give the same intervals
    if record.sampler != "fit":
        with suppress(BadInput):  # there is no run yet, or they all lie on other machines
            analysed = analyses(sources.read([folder]), Noise())
    _tuned_values(record)
    _tables(record, analysed)
    _crashes(record, folder)
    _verdict(record, remedies)
    for analysis in analysed if record.status == "ok" else ():
        terminal_answer.say_comparisons(analysis, len(analysed) > 1)
    if page:
        say(f"Read the report:   {page}")
    elif any(trial.runs for trial in record.trials):
        say(f"Make a report:     {terminal.command('report', str(folder))}")
    say(f"Compare the runs:  {ui_command(folder.parents[1])}")


def _verdict(record: SweepRecord, remedies: Remedies | None) -> None:
    frontier = [trial for trial in record.trials if trial.frontier]
    for name, direction in reversed(record.objectives.items()):
        frontier.sort(key=lambda trial: trial.summary[name], reverse=direction == "maximize")
    if record.status == "interrupted":
        say("Interrupted. The same command continues it.", "bold red")
    elif record.sampler == "fit" and frontier:
        show_fastest(record, frontier[0])
    elif record.sampler == "fit":
        show_what_is_left(record.trials, remedies)
    elif frontier:
        aims = ", ".join(f"{direction} {name}" for name, direction in record.objectives.items())
        say(f"The frontier ({aims}):", "bold green")
        for trial in frontier:
            say(f"  {terminal.command('run', *trial.overrides)}")
        if len(record.objectives) > 1 and len(frontier) > 1:
            say("Noise can put a setting on this list. The report says where it did.")
    elif record.status != "ok":
        finished = any(trial.status == "ok" for trial in record.trials)
        say("No setting met the constraints." if finished else "No run finished.", "bold red")


def _tuned_values(record: SweepRecord) -> None:
    """The values that the settings stand at, and which of them may not be the best."""
    for trial in (trial for trial in record.trials if trial.tuned):
        values = " ".join(as_overrides(trial.tuned))
        if all(entry["score"] is None for entry in trial.tuning):
            terminal.note(f"{trial.name}: no tuning run gave a {SCORE}, so it stays at {values}.")
            continue
        say(f"{trial.name} is tuned to {values}.")
        for key in trial.at_edge:
            terminal.note(
                f"{trial.name}: the best {key}, {trial.tuned[key]:g}, is at the edge of what was "
                "tried, so a better one may lie beyond. Raise hydra.sweeper.tune_runs."
            )


def _columns(record: SweepRecord) -> list[str]:
    constrained = [text.rsplit(" ", 2)[0] for text in record.constraints]
    names = [*record.objectives, *constrained, *_USUAL_METRICS[: 2 if record.objectives else None]]
    return [name for name in dict.fromkeys(names) if any(name in t.summary for t in record.trials)]


def _tables(record: SweepRecord, analysed: list[Analysis]) -> None:
    """One table for each kind of hardware."""
    kinds = by_hardware(record.trials, lambda trial: trial.hardware)
    names = _columns(record)
    header = ["setting", "status", *(name.replace("/", "/\n", 1) for name in names)]
    with_margins = {
        (setting.runs[0].trial.number, name): measure.show(setting)
        for analysis in analysed
        for name, measure in analysis.measures.items()
        for setting in measure.estimates
        if len(record.seeds) > 1 and setting.runs[0].trial
    }

    def cell(trial: Trial, name: str) -> str:
        if trial.status != "ok":  # the metrics of a run that stopped early would mislead
            return "-"
        plain = format_metric(name, trial.summary.get(name))
        return with_margins.get((trial.number, canonical(name)), plain)

    for kind, here in kinds:
        if len(kinds) > 1:
            say(f"On {', '.join(f'{key} {value}' for key, value in kind.items())}:", "bold")
        rows = [[t.name, _status(t), *(cell(t, name) for name in names)] for t in here]
        terminal.table(header, rows, text_columns=2)
        say()
    if any(trial.shared_device for trial in record.trials):
        say("* It shared its device with another run, so its times are not comparable.")
    for kernel in dict.fromkeys(k for trial in record.trials for k in trial.slower_kernels):
        slow = [str(trial.name) for trial in record.trials if kernel in trial.slower_kernels]
        which = "Every setting" if len(slow) == len(record.trials) else some(slow)
        say(f"† {which} took a slower kernel: {kernel}.")
    if len(record.seeds) > 1:
        interval = "; ± is a 95% interval" if with_margins else ""
        say(f"Metrics are means over {len(record.seeds)} seeds{interval}.")


def _status(trial: Trial) -> str:
    status = "frontier" if trial.frontier else trial.status
    if trial.status == "ok" and trial.broken:
        status = "infeasible"
    if trial.status == "oom" and trial.phase:
        status = f"oom in {trial.phase}"
    if trial.status == PREDICTED:
        status = "predicted not to fit"
    return status + "*" * trial.shared_device + "†" * bool(trial.slower_kernels)


def _failure(trial: Trial) -> str:
    if trial.status == PREDICTED:
        return f"skipped. {trial.message}"
    return "pruned" if trial.pruned else ending(trial.status, trial.phase, trial.message)


def _crashes(record: SweepRecord, folder: Path) -> None:
    crashed = [trial for trial in record.trials if trial.status == "crashed"]
    for trial in crashed[:5]:
        say(f"{trial.name} {_failure(trial)}")
        if trial.runs:
            say(f"  log: {folder / list(trial.runs)[-1] / 'worker.log'}")
    if crashed:
        say(
            f"{len(crashed)} crashed. The same command tries only those again, each from its last "
            "checkpoint. An edit to a reward or to the data starts a new sweep instead."
        )
