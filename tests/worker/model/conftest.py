import pytest

from grpo_frontier.worker.model.quantized import import_bitsandbytes


@pytest.fixture(autouse=True, scope="module")
def _as_a_run_imports_it():
    """Before the tests' own use of PEFT does, which would ask the hub for a kernel."""
    import_bitsandbytes()
