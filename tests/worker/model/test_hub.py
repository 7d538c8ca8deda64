"""What a run takes from the hub. The hub here is a cache on disk, and nothing is reached."""

import json

import pytest
from huggingface_hub import constants

from tests.models import make_trainer, save_tiny

QLORA = {"model.quantize": "nf4", "lora.rank": 2}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.mark.parametrize("changes", [{}, QLORA, {"model.init": "random"}], ids=str)
@pytest.mark.parametrize("attention", ["flash_attention_2", "kernels-community/flash-attn2"])
def test_no_kernel_comes_from_the_hub(attention, changes, tmp_path, monkeypatch):
    name, file = save_tiny(tmp_path / "model", num_hidden_layers=1), tmp_path / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attn_implementation": attention}))
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    changes = changes | {"model.name": name, "train.share_prefixes": False}
    model = make_trainer(tmp_path, changes).policy.model
    assert (model.use_kernels, model.config._attn_implementation) == (False, "sdpa")
