"""Long runs, and sweeps whose real workers are killed."""

import contextlib
import random
import statistics
import time

import psutil
import pytest

from grpo_frontier.records import RunFolder, RunResult
from tests.lab.harness import TINY, contents, finished

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("preset", ["none", "minimal"])
def test_memory_is_flat_over_ten_times_the_default_steps_and_lengths(real_lab, preset):
    long = ("train.steps=200", "rollout.max_new_tokens=160", "train.prompts=2", "algo.beta=0.1")
    assert real_lab.run("model=tiny", "task=synthetic", f"preset={preset}", *long).code == 0
    peaks = [step["memory/peak_mib"] for step in real_lab.folders()[0].curves().values()]
    early, late = statistics.median(peaks[10:30]), statistics.median(peaks[-20:])
    print(f"{len(peaks)} steps: {early:.0f} MiB early, {late:.0f} MiB late")
    assert len(peaks) == 200
    assert late < 1.02 * early


def test_a_sweep_of_50_loses_no_finished_trial_when_processes_are_killed_at_random(real_lab):
    sweep = ("-m", *TINY, "train.save_model=false", "seed=range(50)", "hydra.sweeper.parallel=2")
    rng, kept, kills = random.Random(0), {}, 0

    def finished_runs():
        files = real_lab.outputs.glob("sweeps/*/*/result.json")
        return [file.parent for file in files if RunResult.read(file).status == "ok"]

    for _ in range(2):
        child = real_lab.spawn(*sweep)
        for _ in range(6):
            time.sleep(rng.uniform(3, 14))
            with contextlib.suppress(IndexError, psutil.NoSuchProcess):
                rng.choice(psutil.Process(child.pid).children()).kill()
                kills += 1
        workers = psutil.Process(child.pid).children()
        child.kill()
        child.wait()
        assert psutil.wait_procs(workers, 30)[1] == []
        kept |= {folder: contents(folder) for folder in finished_runs()}
    assert finished(real_lab.spawn(*sweep)).code == 0

    print(f"{kills} workers and 2 sweeps killed; {len(kept)} runs had finished by then")
    assert kills > 5
    assert kept
    assert {folder: contents(folder) for folder in kept} == kept
    assert sorted(RunFolder(run).read_spec().seed for run in finished_runs()) == list(range(50))
    assert [trial.status for trial in real_lab.sweep().trials] == ["ok"] * 50
    statuses = [run.info.status for run in real_lab.mlflow_runs()]
    assert (statuses.count("FINISHED"), statuses.count("RUNNING")) == (51, 0)
