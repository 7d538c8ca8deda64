"""What a sweep tells the user: as it starts, after each trial, and at the end."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import unused
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.space import as_overrides
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.terminal import format_metric, say
from grpo_frontier.lab.predict.remedies import Remedies
from grpo_frontier.lab.report import sources, terminal_answer
from grpo_frontier.lab.report.analysis import Analysis, analyses
from grpo_frontier.lab.report.measures import canonical
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.results.frontier import by_hardware
from grpo_frontier.lab.results.sweep import NOT_EXACT, PREDICTED, SweepRecord, Trial
from grpo_frontier.lab.runs.single import ending
from grpo_frontier.lab.sweep.archive import Archive
from grpo_frontier.lab.sweep.fit.strategy import MOST_TRIALS
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.lab.tracking.live import ui_command
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.cards import CONTEXT_GIB, OFFERED_GIB
from grpo_frontier.spec.prediction import PEAK

_USUAL_METRICS = ("memory/peak_mib", "time/step_s", "entropy/error_mean", "reward/eval_after")
_LONGEST_TABLE = 30  # beyond it a search shows only its frontier
_WHAT_IS_LEFT = (
    "What is left is a smaller model, or a lower rollout.max_new_tokens or task.max_prompt_tokens."
)
_BUDGETS = {"host_gib": "memory/host_peak_mib", "device_gib": "memory/peak_mib"}


def introduce(plan: Plan, archive: Archive, done: int) -> None:
    for change in archive.changes:
        terminal.note(change)
    if archive.changes:
        terminal.note("This is a new sweep. It takes over only runs that it would repeat exactly.")
    if plan.skipped:
        terminal.note(f"{len(plan.skipped)} invalid combinations are left out. {plan.skipped[0]}")
    examples, total = plan.examples(), plan.total
    for notice in _without_effect(plan, examples):
        terminal.note(notice)
    what = (
        f"{total} setting{'' if total == 1 else 's'}"
        if total
        else "up to 3 worst-case trials, chosen by prediction,"
    )
    seeds = f" × {len(plan.seeds)} seeds" if len(plan.seeds) > 1 else ""
    say(f"Sweeping {what}{seeds} in {archive.path}")
    if repeats := plan.grid and int(plan.size) - len(plan.grid) - len(plan.skipped):
        say(f"{repeats} more would only repeat one of them.")
    if done:
        say(f"{done} already done. To measure afresh, add hydra.sweeper.name=<a new name>.")


def no_gpu_measured(record: SweepRecord, remedies: Remedies | None = None) -> str | None:
    """For a budget that reads as a GPU's, and that only runs on a CPU were held to."""
    devices = {trial.hardware["device"] for trial in record.trials if "device" in trial.hardware}
    devices |= {"cuda" if remedies.asked.gpu else "cpu"} if remedies else set()
    if devices != {"cpu"} or not (gib := record.budget.get("device_gib")):
        return None
    settings = [text for text in record.overrides if not text.startswith("budget.device_gib=")]
    card = f"{gib:g}GB" if gib in OFFERED_GIB else f"{gib + CONTEXT_GIB:g}GiB"
    predict = terminal.command("predict", *settings, "--gpu", card)
    return (
        "This measured a CPU, and says nothing of what fits on a GPU: "
        f"budget.device_gib={gib:g} was applied to the process's resident memory. "
        f"For a GPU that is not here, predict instead: {predict}"
    )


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


def show(
    record: SweepRecord,
    plan: Plan,
    folder: Path,
    storage: str,
    page: Path | None = None,
    remedies: Remedies | None = None,
) -> None:
    say()
    if caveat := no_gpu_measured(record, remedies):
        say(f"{caveat}\n", "bold yellow")
    frontier = [trial for trial in record.trials if trial.frontier]
    if record.objectives:
        first, direction = next(iter(record.objectives.items()))
        frontier.sort(key=lambda trial: trial.summary[first], reverse=direction == "maximize")
    brief = frontier and len(record.trials) > _LONGEST_TABLE
    analysed = _analysed(record, folder)
    _tables(record, frontier if brief else record.trials, analysed)
    if brief:
        counts = Counter(trial.status for trial in record.trials)
        say(
            f"Of {len(record.trials)} settings: {', '.join(f'{n} {s}' for s, n in counts.items())}."
        )
    _failures(record, folder)

    if record.status == "interrupted":
        say("Interrupted. The same command continues it.", "bold red")
    elif record.sampler == "fit":
        _fit_answer(record, frontier, remedies)
    elif frontier:
        _frontier_answer(record, frontier)
    elif record.status != "ok":
        finished = any(trial.status == "ok" for trial in record.trials)
        say("No setting met the constraints." if finished else "No run finished.", "bold red")
    if record.status == "ok":
        for analysis in analysed:
            terminal_answer.say_comparisons(analysis, len(analysed) > 1)
    if page:
        say(f"Read the report:   {page}")
    elif any(trial.runs for trial in record.trials):
        say(f"Make a report:     {terminal.command('report', str(folder))}")
    say(f"Compare the runs:  {ui_command(plan.output_dir)}")
    if record.sampler in ("tpe", "nsga2", "random"):
        say(f"Optuna study {record.name}:  {storage}")


def _without_effect(plan: Plan, examples: list[RunSpec]) -> list[str]:
    swept = [] if plan.worst_case else [f"{d.key}={d.text}" for d in plan.dimensions]
    notices = unused.without_effect([*plan.composer.on_base(plan.fixed), *swept], examples)
    settings, usual = plan.settings, SweepSettings()
    if settings.prune and not plan.prunes:
        notices.append(
            "hydra.sweeper.prune has no effect. It needs one objective, to maximize a reward."
        )
    if settings.seeds and plan.seeds != settings.seeds:
        notices.append("hydra.sweeper.seeds has no effect, because seed is set as well.")
    if settings.headroom != usual.headroom and settings.sampler != "fit":
        notices.append("hydra.sweeper.headroom has no effect. It needs -cn fit.")
    has_budget = any(spec.budget.device_gib or spec.budget.host_gib for spec in examples)
    if settings.skip_predicted and (settings.sampler == "fit" or not has_budget):
        notices.append(
            "hydra.sweeper.skip_predicted has no effect. It needs budget.device_gib or "
            "budget.host_gib, and a sweep other than fit, which always predicts."
        )
    if settings.sampler_seed != usual.sampler_seed and settings.sampler in ("grid", "fit"):
        notices.append(
            f"hydra.sweeper.sampler_seed has no effect: {settings.sampler} draws nothing. "
            "For the runs' own seed, set seed."
        )
    return notices


def _analysed(record: SweepRecord, folder: Path) -> list[Analysis]:
    """What the report works out, so that the two give the same intervals."""
    if record.sampler != "fit":
        with suppress(BadInput):  # there is no run yet, or they all lie on other machines
            return analyses(sources.read([folder]), Noise())
    return []


def _columns(record: SweepRecord) -> list[str]:
    constrained = [text.rsplit(" ", 2)[0] for text in record.constraints]
    names = [*record.objectives, *constrained, *_USUAL_METRICS[: 2 if record.objectives else None]]
    return [name for name in dict.fromkeys(names) if any(name in t.summary for t in record.trials)]


def _tables(record: SweepRecord, trials: list[Trial], analysed: list[Analysis]) -> None:
    """One table for each kind of hardware."""
    kinds = by_hardware(trials, lambda trial: trial.hardware)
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
    if any(trial.shared_device for trial in trials):
        say("* It shared its device with another run, so its times are not comparable.")
    if len(record.seeds) > 1:
        interval = "; ± is a 95% interval" if with_margins else ""
        say(f"Metrics are means over {len(record.seeds)} seeds{interval}.")


def _status(trial: Trial) -> str:
    status = "frontier" if trial.frontier else "infeasible" if trial.broken else trial.status
    if trial.status == "oom" and trial.phase:
        status = f"oom in {trial.phase}"
    if trial.status == PREDICTED:
        status = "predicted not to fit"
    return f"{status}*" if trial.shared_device else status


def _failure(trial: Trial) -> str:
    if trial.status == PREDICTED:
        return f"skipped. {trial.message}"
    return "pruned" if trial.pruned else ending(trial.status, trial.phase, trial.message)


def _failures(record: SweepRecord, folder: Path) -> None:
    crashed = [trial for trial in record.trials if trial.status == "crashed"]
    for trial in crashed[:5]:
        say(f"{trial.name} {_failure(trial)}")
        say(f"  log: {folder / list(trial.runs)[-1] / 'worker.log'}")
    if crashed:
        say(
            f"{len(crashed)} crashed. The same command tries only those again, each from its last "
            "checkpoint. An edit to a reward or to the data starts a new sweep instead."
        )


def _frontier_answer(record: SweepRecord, frontier: list[Trial]) -> None:
    aims = ", ".join(f"{direction} {name}" for name, direction in record.objectives.items())
    say(f"The frontier ({aims}):", "bold green")
    for trial in frontier:
        say(f"  {terminal.command('run', *trial.overrides)}")
    if len(record.objectives) > 1 and len(frontier) > 1:
        say("Noise can put a setting on this list. The report says where it did.")


def _fit_answer(record: SweepRecord, frontier: list[Trial], remedies: Remedies | None) -> None:
    if frontier:
        best = frontier[0]
        step = format_metric("time/step_s", best.summary.get("time/step_s"))
        where = " on this CPU" if no_gpu_measured(record) else ""
        say(
            f"The fastest setting that fits{where} takes {step} a step in the worst case.",
            "bold green",
        )
        if (spec := Composer.open().spec(best.overrides)).algo.dynamic_sampling:
            most = spec.algo.max_sampling_rounds
            say(f"  That is with one round of sampling. Dynamic sampling may take up to {most}.")
        _against_budgets(record, best)
        say(f"\n  {terminal.command('run', *best.overrides)}\n")
        return
    exact = [trial for trial in record.trials if NOT_EXACT not in trial.broken]
    if any(trial.status not in ("ok", "oom") for trial in record.trials):
        say("A trial did not finish, and not for lack of memory.", "bold red")
        return
    say("Nothing fits." if exact else "Nothing exact is predicted to fit.", "bold red")
    if remedies:
        asked = remedies.asked
        peak, part = (
            format_metric(PEAK, mib) for mib in (asked.summary[PEAK], max(asked.parts.values()))
        )
        say(f"As given, it is predicted at {peak}, of which {part} is the {asked.largest_part}.")
    if exact and exact[-1].status == "oom":
        say(f"The last exact trial, {exact[-1].name}, {_failure(exact[-1])}")
    elif exact:
        say(f"The last exact trial, {exact[-1].name}, fails on {', '.join(exact[-1].broken)}.")
    if remedies and not exact and (other_head := remedies.exact()):
        changes = " ".join(as_overrides(other_head.point))
        say(f"fit leaves your own keys and the head alone, but this should fit: {changes}")
    elif lossy := [trial for trial in record.trials if NOT_EXACT in trial.broken]:
        _lossy_answer(lossy)
    elif remedies and len(exact) < MOST_TRIALS:
        say(f"Nor should a lossy one. {_WHAT_IS_LEFT}")
    else:
        say("No lossy setting was tried. lora=r16 and preset=minimal take far less memory.")


def _lossy_answer(tried: list[Trial]) -> None:
    fitting = [trial for trial in tried if trial.status == "ok" and trial.broken == [NOT_EXACT]]
    if not fitting:
        say(f"Nor does any lossy setting that was tried. {_WHAT_IS_LEFT}")
        return
    say("These lossy settings do fit. Each changes the update, so the choice is yours:")
    for trial in fitting:
        peak, step = (
            format_metric(n, trial.summary.get(n)) for n in ("memory/peak_mib", "time/step_s")
        )
        say(f"  {peak} and {step} a step with {' '.join(as_overrides(trial.point))}")
    say("Each needs a train.lr of its own. -cn accuracy finds it, and measures the cost in reward.")


def _against_budgets(record: SweepRecord, trial: Trial) -> None:
    budgets = {key: gib for key in _BUDGETS if (gib := record.budget.get(key))}
    if not budgets:
        shown = format_metric("memory/peak_mib", trial.summary.get("memory/peak_mib"))
        say(f"  It peaks at {shown}. No budget.device_gib or budget.host_gib was set.")
    for key, gib in budgets.items():
        peak, limit = trial.summary[_BUDGETS[key]], gib * 1024
        if key == "device_gib" and peak <= limit and no_gpu_measured(record):
            say(f"  It peaks at {peak:,.0f} MiB of resident memory, which is not GPU memory.")
            continue
        side = "of headroom" if peak <= limit else "too much"
        say(
            f"  It peaks at {peak:,.0f} MiB against budget.{key}={gib:g}: "
            f"{abs(limit - peak):,.0f} MiB ({abs(1 - peak / limit):.0%}) {side}."
        )
