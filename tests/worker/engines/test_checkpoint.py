import hashlib
import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import TrainSpec, flatten
from grpo_frontier.worker.engines import checkpoint
from grpo_frontier.worker.measure.meters import release_memory, reset_peaks
from grpo_frontier.worker.runtime.machine import resident_peak_mib
from tests.models import make_trainer, save_tiny

CPU = torch.device("cpu")
FORMAT_1 = Path(__file__).parents[2] / "stored/format-1-run/outputs/runs/full"


@pytest.fixture
def saved(tmp_path):
    trainer = make_trainer(tmp_path)
    progress = replace(trainer.progress(1), cursor=5)  # not a whole number of steps
    checkpoint.save(tmp_path / "checkpoints", progress, trainer.engine, writes=True)
    return tmp_path / "checkpoints/step-1"


def test_every_file_has_a_checksum_that_sha256sum_reads_and_the_same_permissions(saved):
    listed = dict(
        line.split("  ")[::-1] for line in (saved / "SHA256SUMS").read_text().splitlines()
    )
    files = [file for file in saved.iterdir() if file.name != "SHA256SUMS"]
    assert listed == {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    assert len({file.stat().st_mode for file in saved.iterdir()}) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: bytes(len(data)),
        lambda data: data[:-9],
        lambda data: data.replace(b"1", b"2", 1),
        None,
    ],
    ids=["zeroed", "cut", "one byte", "missing"],
)
def test_damage_to_any_file_is_refused_before_it_is_used(saved, damage):
    for file in list(saved.iterdir()):
        whole = file.read_bytes()
        file.write_bytes(damage(whole)) if damage else file.unlink()
        with pytest.raises(BadInput, match=f"Cannot read the checkpoint {re.escape(str(saved))}"):
            checkpoint.open_checked(saved, TrainSpec())
        file.write_bytes(whole)
    assert checkpoint.open_checked(saved, TrainSpec()).progress.step == 1


def test_a_newer_format_is_refused_rather_than_guessed(saved):
    (saved / "state.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(BadInput, match=r"has format 3.*Upgrade grpo-frontier\.$"):
        checkpoint.open_checked(saved, TrainSpec())


def test_a_resumed_run_draws_its_prompts_from_the_stored_cursor(saved, tmp_path):
    trainer = make_trainer(tmp_path, {"resume": str(tmp_path)})
    rollouts, _ = trainer.collector.next_batch(step=2)
    assert rollouts.prompts[::4] == trainer.task.prompts(0, 8)[5:]
    assert trainer.progress(2).cursor == 8


def test_format_1_restores_every_bit_and_is_refused_when_cut_or_zeroed(tmp_path):
    folder = RunFolder(shutil.copytree(FORMAT_1, tmp_path / "run"))
    settings = flatten(folder.read_spec().to_dict()) | {"resume": str(folder.path), "device": "cpu"}
    trainer, path = make_trainer(folder.path, settings), folder.checkpoints_dir / "step-2"
    for name in ("weight", "exp_avg", "exp_avg_sq"):
        held = [trainer.engine.get_state(p, name).flatten() for p in trainer.engine.layout]
        assert np.concatenate(held).tobytes() == (path / f"{name}.f32").read_bytes()
    assert (trainer.engine.optimizer.updates, trainer.collector.cursor) == (2, 4)

    (path / "weight.f32").write_bytes(bytes((path / "weight.f32").stat().st_size))
    with pytest.raises(BadInput, match=r"weight\.f32 holds only zeros"):
        make_trainer(folder.path, settings)
    (path / "exp_avg.f32").write_bytes(b"short")
    with pytest.raises(BadInput, match=r"exp_avg\.f32 should have"):
        make_trainer(folder.path, settings)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the resident peak")
@pytest.mark.parametrize("disk", [False, True], ids=["memory", "disk"])
def test_saving_and_loading_take_less_memory_than_the_gradient_that_is_absent(disk, tmp_path):
    """Four fifths of this model are one tensor, which is the hardest case."""
    sizes = {"vocab_size": 150_000, "hidden_size": 64, "intermediate_size": 6000}
    model = save_tiny(tmp_path / "model", tie_word_embeddings=True, **sizes)
    trainer = make_trainer(tmp_path, {"model.name": model, "offload.moments_to_disk": disk})
    trainer.engine.step(lr=1e-3)  # the weights are now our own, and not pages of their file
    gradient_mib = sum(weight.nbytes for weight in trainer.policy.parameters()) / 2**20

    def growth_mib(work):
        release_memory(CPU)
        assert reset_peaks(CPU)
        before = resident_peak_mib()
        work()
        return resident_peak_mib() - before

    folder, engine = tmp_path / "checkpoints", trainer.engine
    saving = growth_mib(lambda: checkpoint.save(folder, trainer.progress(1), engine, True))
    loading = growth_mib(
        lambda: checkpoint.restore(checkpoint.open_checked(folder / "step-1", TrainSpec()), engine)
    )
    assert saving < (gradient_mib if disk else 0.1 * gradient_mib)
    assert loading < gradient_mib
