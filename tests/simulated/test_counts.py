"""Launches, waits and memory on a simulated CUDA device. In a file of their own, they run beside test_runs.py."""

import pytest

from tests.simulated.process import assert_pass_on_device


@pytest.mark.full
def test_counts_on_a_simulated_cuda_device():
    assert_pass_on_device("on_device_*.py")
