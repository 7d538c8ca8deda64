import atexit
import gc
import os
import tempfile

import pytest

from grpo_frontier.spec import redact

# Tests run two at a time on tiny tensors, where more threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
# Kernels that are timed beside other tests are slow, and a user's predictions must not take those.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _rates = tempfile.TemporaryDirectory()
    os.environ["HF_ASSETS_CACHE"] = _rates.name
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("GRPO_FRONTIER_SHARE_TEXT", None)

# With torch and MLflow loaded, a full collection walks a million objects that never die.
gc.set_threshold(50_000)
# Building a trainer freezes them, and Triton reports what is left uncollected at exit as a leak.
atexit.register(gc.unfreeze)


@pytest.fixture(autouse=True)
def no_variable_is_referred_to_yet():
    """A process remembers the variables that its settings named, and tests share a process."""
    redact._expanded.clear()
