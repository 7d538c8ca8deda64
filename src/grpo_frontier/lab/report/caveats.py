"""What a reader must know before trusting a section's metrics."""

from collections import Counter
from collections.abc import Iterator

from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import ENTROPY_ERROR, GRADIENT_ERROR, TIME
from grpo_frontier.lab.report.settings import Section
from grpo_frontier.lab.report.sources import Sources
from grpo_frontier.lab.report.wording import count, listed, some
from grpo_frontier.lab.results.comparison import REWARD
from grpo_frontier.lab.results.sweep import PREDICTED
from grpo_frontier.lab.results.work import WORK_KEYS
from grpo_frontier.lab.runs.single import ending
from grpo_frontier.records.metrics import ERROR

_MOST_NOTICES = 5
_UNFINISHED = ("running", "interrupted")
_NO_FAILURE = {"running": "is still running.", "pruned": "was pruned, as its reward lagged."}


def of_sources(sources: Sources) -> Iterator[str]:
    if sources.evaluations:
        yield (
            f"Left out: {count(len(sources.evaluations), 'evaluation')}, as scoring a model "
            "takes less memory than training it."
        )
    if sources.withheld:
        yield (
            f"Left out: the error messages and notices of {count(sources.withheld, 'run')}, as "
            "they can quote the data. grpo-frontier report --share-text puts them on the page."
        )
    if elsewhere := [clean(str(trial.name)) for trial in sources.elsewhere]:
        yield f"Read from sweep.json, as their run folders are not here: {some(elsewhere)}."
    for record in sources.sweeps:
        parts = (part for part in sources.sweeps if part.name == record.name)
        made = {trial.key for part in parts for trial in part.trials}
        if record.status in _UNFINISHED:
            yield clean(f"The sweep {record.name} has not finished, so the answer may change.")
        elif (left := record.planned - len(made)) > 0:
            yield clean(f"The sweep {record.name} has {count(left, 'setting')} still to run.")
        if skipped := [clean(str(t.name)) for t in record.trials if t.status == PREDICTED]:
            yield f"Not run, as predicted to be far above the budget: {some(skipped)}."
        tuned = [t for t in record.trials if t.tuning and t.status not in _UNFINISHED]
        if unrun := [clean(str(trial.name)) for trial in tuned if not trial.runs]:
            yield f"Not shown, as tuning gave no value to run with: {some(unrun)}."
    if any(record.sampler == "fit" for record in sources.sweeps):
        yield (
            "The metrics of a fit are those of trials with every prompt and completion at its "
            "longest. Its commands train on the real task, where a step is no larger."
        )


def failures(section: Section) -> Iterator[tuple[str, str]]:
    """The folder of each run that did not finish, and what happened."""
    for run in section.runs:
        if (end := run.result).status != "ok":
            how = _NO_FAILURE.get(end.status) or ending(end.status, end.phase, end.message)
            yield clean(run.path.resolve().name), clean(f"It {how}")


def of_section(analysis: Analysis) -> Iterator[str]:
    section = analysis.section
    finished, specs = section.finished, [setting.spec for setting in section.finished]
    if not section.on_gpu and any(run.budget.device_gib for run in section.runs):
        yield "This measured a CPU, and says nothing of what fits on a GPU."
    if data := [key for key in section.keys if key.startswith("task.") and key not in WORK_KEYS]:
        yield (
            f"These settings differ in {listed(data)}, so they may not all do the same work. "
            "One may be leaner or faster because it does less."
        )
    if not section.trains:
        yield "These runs only scored a model, so their memory is not that of training."
    elif len(finished) > 1 and TIME not in analysis.measures:
        yield "Step time is not known, as it takes two steps to measure."
    for doubt, settings in Counter(s.time_doubt for s in finished if s.time_doubt).items():
        yield f"Times marked * decide nothing: {count(settings, 'setting')} ran {doubt}."
    slower = Counter(kernel for setting in finished for kernel in setting.trial.slower_kernels)
    for kernel, settings in slower.items():
        yield f"{count(settings, 'setting')} took a slower kernel: {kernel}."
    random = (setting for setting in finished if setting.spec.model.init == "random")
    if any(
        s.exceeds(name, ERROR.floor) for s in random for name in (GRADIENT_ERROR, ENTROPY_ERROR)
    ):
        yield "The weights are random, and on those top-k looks far worse than it is."
    for key in ("temperature", "top_p") if REWARD in analysis.measures else ():
        follow = (s for s in specs if getattr(s.eval, key) is None and s.eval.temperature != 0)
        if len({getattr(spec.rollout, key) for spec in follow}) > 1:
            yield (
                f"Each setting was scored at its own rollout.{key}, which alone moves reward. "
                f"Set eval.{key} to score them alike."
            )
    only_logged = not any(spec.algo.trains_on_entropy for spec in specs)
    if "entropy" in section.keys and REWARD in analysis.measures and only_logged:
        yield (
            "Entropy is only logged here, so its estimator cannot move reward. To test that, run "
            "grpo-frontier run -cn reward."
        )
    if not section.on_gpu and any(spec.offload.optimizer_to_cpu for spec in specs):
        yield "Without a GPU the host is the device, so offloading to the host cannot save memory."
    if mixed := [name for name, seen in section.versions.items() if len(seen) > 1]:
        yield f"The runs differ in their version of {listed(mixed)}."
    notices = Counter(notice for run in section.runs for notice in run.result.notices)
    for notice, runs in notices.most_common(_MOST_NOTICES):
        yield f"From {count(runs, 'run')}: {clean(notice)}"
