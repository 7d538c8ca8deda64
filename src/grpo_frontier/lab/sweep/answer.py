"""What a sweep tells the user after each trial, and at the end."""

from pathlib import Path

from grpo_frontier.lab.config.space import as_overrides
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.terminal import format_metric, say
from grpo_frontier.lab.predict.remedies import Remedies
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.answer import against_baseline, say_answer
from grpo_frontier.lab.report.wording import count, some
from grpo_frontier.lab.results.sweep import NOT_EXACT, PREDICTED, SweepRecord, Trial
from grpo_frontier.lab.results.trials import by_hardware
from grpo_frontier.lab.runs.single import ending
from grpo_frontier.lab.sweep.fit.answer import no_gpu_measured, show_fastest, show_what_is_left
from grpo_frontier.lab.sweep.tuning import SCORE
from grpo_frontier.lab.tracking.live import ui_command

_USUAL_METRICS = ("memory/peak_mib", "time/step_s", "entropy/error_mean", "reward/eval_after")


def announce(trial: Trial, done: int, total: int | None, record: SweepRecord, reused: bool) -> None:
    position = f"[{done}/{total}]" if total else f"[{done}]"
    position = f"[{count(len(trial.runs), 'seed')}]" if record.resolution else position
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


def show(
    record: SweepRecord,
    analysed: list[Analysis],
    folder: Path,
    page: Path | None,
    remedies: Remedies | None,
) -> None:
    say()
    if caveat := no_gpu_measured(record, remedies):
        say(f"{caveat}\n", "bold yellow")
    _tuned_values(record)
    _tables(record, analysed)
    _crashes(record, folder)
    if record.status == "interrupted":
        say("Interrupted. The same command continues it.", "bold red")
    elif record.sampler != "fit":
        for analysis in analysed:
            say_answer(analysis, len(analysed) > 1)
        if not any(trial.runs for trial in record.trials):
            say("No run finished.", "bold red")
    elif best := next((trial for trial in record.trials if trial.frontier), None):
        show_fastest(record, best)
    else:
        show_what_is_left(record.trials, remedies)
    if page:
        say(f"Read the report:   {page}")
    elif any(trial.runs for trial in record.trials):
        say(f"Make a report:     {terminal.command('report', str(folder))}")
    say(f"Compare the runs:  {ui_command(folder.parents[1])}")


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
    gaps = {
        run.trial.number: ", ".join(against_baseline(analysis, analysis.reward, setting)[:2])
        for analysis in analysed
        for setting in analysis.section.finished
        for run in setting.runs
        if run.trial and record.seeds[1:]
    }
    has_gaps = any(gaps.values())
    header += ["seeds", "reward against\nthe baseline"] * has_gaps

    def cells(trial: Trial) -> list[str]:
        summary = trial.summary if trial.status == "ok" else {}  # those of a part would mislead
        against = [str(len(trial.runs)), gaps.get(trial.number, "-")] * has_gaps
        return [*(format_metric(name, summary.get(name)) for name in names), *against]

    for kind, here in kinds:
        if len(kinds) > 1:
            say(f"On {', '.join(f'{key} {value}' for key, value in kind.items())}:", "bold")
        rows = [[t.name, _status(t), *cells(t)] for t in here]
        terminal.table(header, rows, text_columns=2)
        say()
    if any(trial.shared_device for trial in record.trials):
        say("* It shared its device with another run, so its times are not comparable.")
    for kernel in dict.fromkeys(k for trial in record.trials for k in trial.slower_kernels):
        slow = [str(trial.name) for trial in record.trials if kernel in trial.slower_kernels]
        which = "Every setting" if len(slow) == len(record.trials) else some(slow)
        say(f"† {which} took a slower kernel: {kernel}.")
    if record.seeds[1:]:
        say(f"Metrics are means over the seeds{'; ± is a 95% interval' * has_gaps}.")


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
