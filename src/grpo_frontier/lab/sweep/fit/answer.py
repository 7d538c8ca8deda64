"""For `fit`: the answer in the terminal."""

from dataclasses import replace

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.space import as_overrides
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.terminal import format_metric, say
from grpo_frontier.lab.predict.remedies import Remedies
from grpo_frontier.lab.results.sweep import NOT_EXACT, SweepRecord, Trial
from grpo_frontier.lab.sweep.fit.plan import BUDGETS
from grpo_frontier.lab.sweep.fit.strategy import MOST_TRIALS
from grpo_frontier.spec.cards import CONTEXT_GIB, OFFERED_GIB
from grpo_frontier.spec.prediction import PEAK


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


def show_fastest(record: SweepRecord, best: Trial) -> None:
    is_cpu = no_gpu_measured(record)
    step, where = _shown(best, "time/step_s"), " on this CPU" if is_cpu else ""
    say(
        f"The fastest setting that fits{where} takes {step} a step in the worst case.", "bold green"
    )
    if (algo := Composer.open().spec(best.overrides).algo).dynamic_sampling:
        most = algo.max_sampling_rounds
        say(f"  That is with one round of sampling. Dynamic sampling may take up to {most}.")
    budgets = {key: gib for key in BUDGETS if (gib := record.budget.get(key))}
    if not budgets:
        say(f"  It peaks at {_shown(best, PEAK)}. No budget.device_gib or budget.host_gib was set.")
    for key, gib in budgets.items():
        peak, limit = best.summary[BUDGETS[key]], gib * 1024
        spare = f"{limit - peak:,.0f} MiB ({1 - peak / limit:.0%}) of headroom"
        if key == "device_gib" and is_cpu:
            say(f"  It peaks at {peak:,.0f} MiB of resident memory, which is not GPU memory.")
        else:
            say(f"  It peaks at {peak:,.0f} MiB against budget.{key}={gib:g}: {spare}.")
    say(f"\n  {terminal.command('run', *best.overrides)}\n")


def show_what_is_left(trials: list[Trial], remedies: Remedies | None) -> None:
    """For a fit in which no exact setting fitted. Each trial's own end has been printed."""
    if any(trial.status not in ("ok", "oom") for trial in trials):
        say("A trial did not finish, and not for lack of memory.", "bold red")
        return
    lossy = [trial for trial in trials if NOT_EXACT in trial.broken]
    exact = len(trials) - len(lossy)
    say("Nothing fits." if exact else "Nothing exact is predicted to fit.", "bold red")
    if remedies:
        asked = remedies.asked
        peak, part = (
            format_metric(PEAK, mib) for mib in (asked.summary[PEAK], max(asked.parts.values()))
        )
        say(f"As given, it is predicted at {peak}, of which {part} is the {asked.largest_part}.")
    free = remedies and not exact and replace(remedies, pinned=frozenset(), like=None).exact()
    if free:
        changes = " ".join(as_overrides(free[0].point))
        say(f"fit leaves your own keys and the head alone, but this should fit: {changes}")
    elif fitting := [t for t in lossy if t.status == "ok" and t.broken == [NOT_EXACT]]:
        say("These lossy settings do fit. Each changes the update, so the choice is yours:")
        for trial in fitting:
            peak, step = _shown(trial, PEAK), _shown(trial, "time/step_s")
            say(f"  {peak} and {step} a step with {' '.join(as_overrides(trial.point))}")
        say("Each needs its own train.lr. -cn accuracy finds it, and measures the cost in reward.")
    elif lossy or (remedies and exact < MOST_TRIALS):
        say(
            "No lossy setting was found to fit either. What is left is a smaller model, or a lower "
            "rollout.max_new_tokens or task.max_prompt_tokens."
        )
    else:
        say("No lossy setting was tried. lora=r16 and preset=minimal take far less memory.")


def _shown(trial: Trial, metric: str) -> str:
    return format_metric(metric, trial.summary.get(metric))
