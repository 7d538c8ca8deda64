"""Sweep folders whose runs are generated, as a sweep would leave them."""

import random
import statistics
from dataclasses import replace

from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.lab.results.frontier import judged, with_frontier
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.sweep import SweepRecord, Trial
from grpo_frontier.records import RunFolder
from tests.lab.report.test_folders import record

MEMORY, TIME, REWARD = "memory/peak_mib", "time/step_s", "reward/eval_after"
LEAN_AND_GOOD = {MEMORY: "minimize", REWARD: "maximize"}
LORA = {"lora.rank": 16}
_BF16 = {"model.dtype": "bfloat16", "model.master_weights": False}
_SGD = {"optimizer.name": "sgd"}
STUDY = {  # its settings, peak, true reward and tuned rate
    "AdamW": ({}, 2900, 0.74, 1e-5),
    "8-bit Adam": ({"optimizer.name": "adamw_8bit"}, 2150, 0.73, 1e-5),
    "Adafactor": ({"optimizer.name": "adafactor"}, 1850, 0.71, 3e-5),
    "SGD": (_SGD, 1850, 0.67, 0.03),
    "bf16 stochastic": (_BF16, 2300, 0.72, 1e-5),
    "bf16 nearest": (_BF16 | {"optimizer.rounding": "nearest"}, 2300, 0.3, 3e-4),
    "LoRA": (LORA, 1400, 0.65, 3e-4),
    "QLoRA": (LORA | {"model.quantize": "nf4"}, 1000, 0.48, 3e-4),
    "sparse head": ({"head.name": "sparse"}, 2900, 0.73, 1e-5),
    "minimal": (_BF16 | _SGD | {"optimizer.in_backward": True}, 1000, 0.55, 0.01),
}


def sweep(folder, settings, objectives=None):
    """Each setting is the fields of its trial, and the arguments of `record` for each seed."""
    trials, objectives = [], objectives or {}
    for number, (fields, runs) in enumerate(settings):
        made = [record(folder, **run).path for run in runs]
        paths = [path.rename(folder / f"{number:03d}-{path.name}") for path in made]
        names = {path.name: RunLabel.read(RunFolder(path)).id for path in paths}
        results = [RunFolder(path).outcome() for path in paths]
        trials.append(judged(Trial(number, runs=names, **fields), results, objectives, []))
    blank = SweepRecord(folder.name, "", "grid", [], {}, {}, objectives, [], {}, [], {}, 0, 0, "ok")
    names = ",".join(literal(trial.setting) for trial in trials if trial.setting)
    space = {"setting": names} if names else {}
    replace(blank, space=space, trials=with_frontier(trials, objectives)).write(folder)
    return folder


def accuracy_study(folder, draw=0, seeds=3):
    rng, settings = random.Random(draw), []
    for name, (changes, mib, reward, rate) in STUDY.items():
        runs = []
        for seed in range(seeds):
            chance = rng.gauss(reward, 0.03)
            scores = [int(rng.random() < chance) for _ in range(64)]
            summary = {
                REWARD: statistics.fmean(scores),
                "eval/reward_se": statistics.stdev(scores) / 8,
                "eval/pass_at_k": statistics.fmean(scores),
                "reward/eval_before": 0.125,
                "reward/area": 0.7 * chance,
                "update/error": rng.random() if changes else 0,
                "update/kept": reward / 0.74,
                "update/cosine": reward / 0.74,
                "memory/state_bytes_per_parameter": (mib - 750) / 135,
            }
            runs.append(
                {
                    "changes": changes | {"train.lr": rate, "seed": seed},
                    "mib": mib * rng.uniform(0.995, 1.005),
                    "seconds": rng.uniform(6, 8),
                    "summary": summary,
                }
            )
        edge = ["train.lr"] if name == "bf16 nearest" else []
        fields = {"name": name, "setting": name, "tuned": {"train.lr": rate}, "at_edge": edge}
        settings.append((fields, runs))
    return sweep(folder, settings, LEAN_AND_GOOD)
