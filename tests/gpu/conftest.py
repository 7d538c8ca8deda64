import pytest
import torch

from tests.gpu.host import REHEARSING


def pytest_runtest_setup(item):
    """A hook and not a fixture, so that it comes before the fixtures of any scope."""
    can_run = item.get_closest_marker("rehearsed") if REHEARSING else torch.cuda.is_available()
    if not can_run:
        pytest.skip("needs CUDA")
