import pytest
from safetensors.numpy import load_file

from grpo_frontier.lab.sweep import disk
from grpo_frontier.spec import RunSpec
from tests.models import make_trainer, save_tiny


def test_a_sweep_says_before_its_first_run_what_it_will_write_and_how_not_to(bare_lab):
    start = bare_lab.run("-m", "train.steps=1", "seed=0,1").out.partition("[1/2]")[0]
    assert "trained model: about 0.5 GB a run, and 1.1 GB for 2" in start
    assert "add train.save_model=false." in start


def test_runs_that_save_nothing_get_no_notice(tmp_path):
    assert disk.forecast([RunSpec().with_values({"train.save_model": False})], 9, tmp_path) is None
    assert disk.forecast([RunSpec()], 0, tmp_path) is None  # nothing is left to run


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"model.dtype": "bfloat16"}, "0.3 GB a run, and 2.7 GB for 10"),
        ({"train.checkpoint_every": 5}, "2.2 GB a run"),
        ({"train.checkpoint_every": 5}, "add train.save_model=false train.checkpoint_every=0."),
        ({"model.name": "nobody/never-downloaded"}, "10 in all, each as large as the model"),
    ],
)
def test_the_forecast_follows_the_settings(tmp_path, changes, said):
    assert said in disk.forecast([RunSpec().with_values(changes)], 10, tmp_path)


def test_parameters_are_counted_as_they_are_saved(tmp_path):
    folder = save_tiny(tmp_path / "model")
    saved = load_file(f"{folder}/model.safetensors")
    assert disk._parameters(folder) == sum(tensor.size for tensor in saved.values())
    tiny = make_trainer(tmp_path / "run").policy
    assert disk._parameters("tiny") == sum(p.numel() for p in tiny.parameters())
