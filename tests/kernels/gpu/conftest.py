"""These tests use a card where there is one, and Triton's interpreter otherwise."""

import sys

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # Triton is for Linux only


@pytest.fixture
def device():
    from tests.kernels.gpu.devices import checked_device

    return checked_device()
