"""One prediction in the terminal."""

from collections.abc import Iterator

from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.terminal import say
from grpo_frontier.lab.predict.wording import duration, mib
from grpo_frontier.records.metrics import PHASES
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.spec.cards import CONTEXT_GIB
from grpo_frontier.spec.prediction import HOST_PEAK, PEAK, Prediction

_NOT_CHECKED = "It has not been checked on a GPU. `make gpu-check` does that on yours."
_NOT_MODELLED_ON_GPU = (
    "The host's figures leave out CUDA's own libraries, which take 1 to 3 GiB there."
)


def basis(prediction: Prediction) -> str:
    """Where the times come from, and how far they can be trusted."""
    worst = "Times are for completions of full length, without rewards and tools"
    if not prediction.gpu:
        return f"{worst}. They come from this CPU's measured kernels, and are rough."
    rates = f"the published rates of the {prediction.timed_as}"
    return f"{worst}. They are estimates from {rates}.\n{_NOT_CHECKED}"


def describe(spec: RunSpec, prediction: Prediction) -> None:
    effective, gpu = prediction.effective, prediction.gpu
    terminal.note(*prediction.notices)
    each = f" in each of {spec.train.processes} processes" if spec.train.processes > 1 else ""
    say(
        f"Predicted memory and time of {spec.model.name} on "
        f"{f'the {gpu}' if gpu else 'this CPU'}{each}. Nothing was run.",
        "bold",
    )
    say(
        f"It takes {effective['model.dtype']} weights, and {spec.train.prompts} × "
        f"{spec.train.group_size} completions of {spec.rollout.max_new_tokens:,} tokens on prompts "
        f"of {effective['task.longest_prompt']:,}, in micro-batches of up to "
        f"{prediction.summary['update/largest_micro_batch']:,.0f} tokens.\n"
    )
    if fetched := effective.get("offload.pass_mib"):
        rows = sizing.slots(spec.train, spec.rollout)
        say(
            f"It keeps {effective['offload.resident_layers']} layers on the device, and fetches "
            f"{mib(fetched)} in each pass. While all {rows} sequences run, that is "
            f"{mib(fetched / rows)} for each token sampled.\n"
        )
    phases = [phase for phase in PHASES.values() if phase.peak in prediction.summary]
    terminal.table(
        ["phase", *(["GPU, reserved", "host"] if gpu else ["resident"]), "time a step"],
        [
            [
                phase.name,
                mib(prediction.summary[phase.peak]),
                *([mib(prediction.host_by_phase[phase.name])] if gpu else []),
                duration(prediction, phase.time),
            ]
            for phase in phases
        ],
    )
    say()
    peak = prediction.summary[PEAK]
    parts = [[name, mib(size), f"{size / peak:.0%}"] for name, size in prediction.parts.items()]
    terminal.table([f"the peak, in {prediction.phase}", "size", "share"], parts)
    say()
    say(f"A step takes {duration(prediction)}. {basis(prediction)}")
    say(f"{_NOT_MODELLED_ON_GPU}\n" if gpu else "")
    verdict = "It is predicted to fit." if prediction.fits else "It is predicted not to fit."
    say(verdict, "bold green" if prediction.fits else "bold red")
    for line in _against_limits(spec, prediction):
        say(f"  {line}")


def _against_limits(spec: RunSpec, prediction: Prediction) -> Iterator[str]:
    budgets = {
        PEAK: ("device_gib", spec.budget.device_gib),
        HOST_PEAK: ("host_gib", spec.budget.host_gib),
    }
    for name, most in prediction.limits.items():
        key, gib = budgets[name]
        if gib and 1024 * gib == most:
            limit = f"budget.{key}={gib:g} allows"
        elif prediction.gpu and name == PEAK:
            limit = f"this card leaves beside the {CONTEXT_GIB:g} GiB that CUDA may take"
        else:
            limit = "this machine has" + (" for each" if spec.train.processes > 1 else "")
        where = " on the host" if prediction.gpu and name == HOST_PEAK else ""
        yield f"It needs {mib(prediction.summary[name])}{where}, of the {mib(most)} that {limit}."
    if spec.budget.device_gib and not prediction.gpu:
        yield "That budget was held against a CPU's memory. For a GPU's answer, add --gpu NAME."
