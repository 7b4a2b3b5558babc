import pytest
import torch

from runner.core.errors import RunInterrupted
from runner.launch.run import run
from tests.support.faults import FAULTS, plan_fault
from tests.support.tiny import final_weights, folder_of

# They count work, which depends on caches and on how a step is split.
EFFORT = ("seconds", "tokens")


def learning_record(folder):
    return [{key: value for key, value in line.items() if not key.endswith(EFFORT)} for line in folder.read_metrics()]


def assert_same_run(folder, expected, tolerance=0.0):
    """The same weights, and the same metrics with no line missing or repeated."""
    assert folder.read_result()["status"] == "finished"
    torch.testing.assert_close(final_weights(folder), final_weights(expected), rtol=0, atol=tolerance)
    assert learning_record(folder) == [pytest.approx(line, rel=0, abs=tolerance) for line in learning_record(expected)]


def stopped_at(tiny, step, *overrides, action="SIGTERM", error=RunInterrupted):
    """Returns the run's folder, and a function that repeats its command with further overrides."""
    config = tiny.config(FAULTS, *overrides)
    plan_fault(config.output_dir, step, action)
    with pytest.raises(error):
        run(config)
    return folder_of(config), lambda *more: tiny.train(FAULTS, *overrides, f"output_dir={config.output_dir}", *more)


def snapshot(path):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.rglob("*") if file.is_file()}
