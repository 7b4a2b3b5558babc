"""The CUDA code paths, on a simulated device that needs a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
def test_on_a_simulated_cuda_device():
    here = Path(__file__).parent
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "tests.simulated.device",
        *sorted(here.glob("on_device*.py")),
    ]
    done = subprocess.run(command, cwd=here.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
