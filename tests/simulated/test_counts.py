"""Launches, waits and memory on a simulated CUDA device."""

import pytest

from tests.simulated.process import assert_pass_on_device


@pytest.mark.full
@pytest.mark.broad
def test_counts_on_a_simulated_cuda_device():
    assert_pass_on_device("on_device_*.py")
