"""Sweep folders whose runs are generated, as a sweep would leave them."""

import itertools
import random
from dataclasses import replace

from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.lab.results.comparison import with_curve
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.sweep import NOT_EXACT, SweepRecord, Trial
from grpo_frontier.lab.results.trials import judged
from grpo_frontier.records import RunFolder
from tests.lab.report.test_folders import GPU, record

MEMORY, TIME, REWARD = "memory/peak_mib", "time/step_s", "reward/eval_after"
ENTROPY, GRADIENT, START = "entropy/error_mean", "gradient/error", "reward/eval_before"
LEAN_AND_GOOD = {MEMORY: "minimize", REWARD: "maximize"}
OOM = {"status": "oom", "phase": "update", "message": "Over budget."}
LORA, TOPK, NF4 = {"lora.rank": 16}, {"entropy.name": "topk"}, {"model.quantize": "nf4"}
ADAM_8BIT, DISK = {"optimizer.name": "adamw_8bit"}, {"offload.moments_to_disk": True}
_MINIMAL = {"model.dtype": "bfloat16", "model.master_weights": False, "optimizer.name": "sgd"}
STUDY = {  # its settings, peak, step time, loss of reward, own luck, seeds and tuned rate
    "AdamW": ({}, 2900, 6.5, 0, 0.005, 12, 3e-5),
    "AdamW-disk": (DISK, 1600, 7.9, 0, 0.002, 5, 3e-5),
    "AdamW-8bit": (ADAM_8BIT, 1870, 6.8, 0.005, 0.01, 7, 3e-5),
    "LoRA": (LORA, 1400, 5.5, 0.01, 0.025, 12, 3e-4),
    "QLoRA": (LORA | NF4, 1100, 7.3, 0.02, 0.02, 10, 3e-4),
    "minimal": (_MINIMAL, 950, 9.1, 0.16, 0.03, 7, 0.03),
    "low-rate": ({}, 2900, 6.5, 0.35, 0.02, 5, 1e-6),
    "control": ({}, 2900, 6.5, 0, 0.005, 12, 3e-5),
}


def sweep(folder, settings, objectives=None, **fields):
    """Each setting is the fields of its trial, and the arguments of `record` for each seed."""
    trials, objectives = [], objectives or {}
    for number, (own, runs) in enumerate(settings):
        made = [record(folder, **run).path for run in runs]
        made = [RunFolder(path.rename(folder / f"{number:03d}-{path.name}")) for path in made]
        trial = Trial(number, runs={run.path.name: RunLabel.read(run).id for run in made})
        trial = replace(trial, seeds=[run.read_spec().seed for run in made])
        trial = replace(trial, overrides=RunLabel.read(made[0]).overrides)
        results = [with_curve(run.outcome(), run) for run in made]
        trials.append(replace(judged(trial, results, objectives, []), **own))
    blank = SweepRecord(folder.name, "", "grid", [], {}, {}, objectives, [], {}, [], {}, 0, 0, "ok")
    names = ",".join(literal(trial.setting) for trial in trials if trial.setting)
    replace(blank, space={"setting": names} if names else {}, trials=trials, **fields).write(folder)
    return folder


def setting(changes, mib=2000, rewards=(None,), seconds=5.0, name=None, summary=None, **more):
    """With a run for each reward, on seeds from 0."""
    runs = [
        {"changes": changes | {"seed": seed}, "mib": mib, "seconds": seconds, **more}
        | {"summary": (summary or {}) | ({} if reward is None else {REWARD: reward})}
        for seed, reward in enumerate(rewards)
    ]
    return {"name": name, "setting": name} if name else {}, runs


def accuracy_study(folder, names=tuple(STUDY)):
    """Tuned, with a resolution and both controls. One seed of LoRA collapses."""
    settings = []
    for name in names:
        changes, mib, seconds, loss, luck, seeds, rate = STUDY[name]
        rng, runs = random.Random(name), []
        for seed in (n + 1000 * (name == "control") for n in range(seeds)):
            start = 0.14 if name == "QLoRA" else 0.2
            end = random.Random(seed).gauss(0.72, 0.05) - loss + rng.gauss(0, luck)
            end = 0.25 if (name, seed) == ("LoRA", 4) else end
            curve = {n: start + (end - start) * (n / 20) ** 0.7 for n in range(21)}
            summary = {REWARD: end, START: start, "eval/reward_se": 0.02, "eval/prompts": 256}
            summary |= {
                GRADIENT: 2e-7,
                "update/error": {"minimal": 1.3, "AdamW-8bit": 0.02}.get(name, 0),
            }
            summary |= {"quantize/kl": 0.11} if name == "QLoRA" else {}
            runs.append(
                {
                    "changes": changes | {"train.lr": rate, "eval.every": 5, "seed": seed},
                    "mib": mib * rng.uniform(0.995, 1.005),
                    "seconds": seconds * rng.uniform(0.95, 1.05),
                    "summary": summary,
                    "steps": [{"reward/mean": rng.gauss(curve[n], 0.04)} for n in range(20)],
                    "held_out": {n: curve[n] for n in range(0, 21, 5)},
                }
            )
        fields = {"name": name, "setting": name, "key": name}
        fields |= {"tuned": {} if name == "low-rate" else {"train.lr": rate}}
        settings.append((fields | {"at_edge": ["train.lr"] * (name == "minimal")}, runs))
    design = {"seeds": [0, 1, 2], "resolution": 0.05, "max_seeds": 12, "planned": len(STUDY)}
    return sweep(folder, settings, LEAN_AND_GOOD, control=True, baseline="AdamW", **design)


def shared_device(folder):
    """The larger setting seems twice as fast, and a third does other work."""
    shared = {"effective": {"shared_device": True}}
    made = [({}, 2000, 10), ({"head.name": "full"}, 2600, 5), ({"train.prompts": 8}, 2100, 9)]
    made = [setting(changes, mib, seconds=seconds, **shared) for changes, mib, seconds in made]
    return sweep(folder, made)


def one_is_best(folder):
    """The others have errors that are smaller by rounding alone."""
    rows = [("fused", False, 1800, 4, 0.8, 2.2e-7), ("fused", True, 2000, 6, 0.78, 2.1e-7)]
    rows += [("full", False, 2600, 5, 0.75, 1.8e-7), ("full", True, 2300, 7, 0.78, 1.9e-7)]
    made = []
    for head, recomputed, mib, seconds, reward, error in rows:
        changes = {"head.name": head, "train.activation_checkpointing": recomputed}
        summary = {GRADIENT: error, ENTROPY: error}
        made.append(setting(changes, mib, [reward], seconds, summary=summary))
    return sweep(folder, made)


def only_errors_differ(folder):
    rows = [("topk", 8, 480, 2.2), ("topk", 64, 482, 0.9)]
    rows += [("topk_tail", 8, 481, 0.4), ("topk_tail", 64, 483, 0.1)]
    made = [
        setting({"entropy.name": name, "entropy.k": k}, mib, [0], summary={ENTROPY: error})
        for name, k, mib, error in rows
    ]
    return sweep(folder, made)


def only_the_pair_loses(folder):
    rows = [({}, 2900, (0.8, 0.7, 0.75)), (ADAM_8BIT, 2100, (0.79, 0.71, 0.75))]
    rows += [(LORA, 1400, (0.78, 0.72, 0.73)), (LORA | ADAM_8BIT, 1390, (0.2, 0.11, 0.14))]
    return sweep(folder, [setting(*row) for row in rows])


def quantised(folder):
    exact = {GRADIENT: 2e-7, ENTROPY: 1e-6, "eval/reward_se": 0.05}
    lossy = exact | {START: 0.025, "quantize/kl": 0.46}
    made = [setting(LORA, 1400, [0.6], summary=exact | {START: 0.158})]
    return sweep(folder, [*made, setting(LORA | NF4, 1100, [0.35], summary=lossy)])


def fit(folder, exact=True):
    """Its trials run the synthetic task, and its commands the user's."""
    asked, trial = ["task=digits", "budget.host_gib=2.2"], {"task.name": "synthetic"}
    recomputed = DISK | {"train.activation_checkpointing": True}
    rows = [({}, 2253, 5, OOM), (DISK, 2100, 5.2, None), (recomputed, 1700, 5, None)]
    made = []
    for number, (levers, mib, seconds, end) in enumerate(
        rows if exact else [(LORA, 1400, 4, None)]
    ):
        words = [*asked, *(f"{key}={literal(value)}" for key, value in levers.items())]
        fields = {"point": levers, "overrides": words, "frontier": number == 1}
        fields |= {} if exact else {"broken": [NOT_EXACT]}
        made.append((fields, setting(trial | levers, mib, seconds=seconds, end=end)[1]))
    return sweep(folder, made, {TIME: "minimize"}, sampler="fit", budget={"host_gib": 2.2})


def two_machines(folder):
    for (changes, mib, seconds), on_gpu in itertools.product(
        [({}, 3000, 5), (DISK, 2000, 7), ({"head.name": "full"}, 3400, 5.2)], (False, True)
    ):
        more = {"hardware": GPU, "summary": {"memory/host_peak_mib": 900}} if on_gpu else {}
        record(folder, changes, mib * (1 + on_gpu), seconds / (1 + 9 * on_gpu), **more)
    return folder
