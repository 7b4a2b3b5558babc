"""The environment in which a sweep starts its jobs on this machine."""

from unittest.mock import Mock

import pytest

from runner.core.environment import ALLOCATOR_VARIABLES, temporary_environment
from runner.core.machine import Machine
from runner.sweep.executor import SweepJob
from runner.sweep.local import LocalExecutor
from runner.sweep.slots import SlotPool

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
OWN = {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}


@pytest.mark.parametrize(
    ("given", "alone", "colocated"), [({}, EXPANDABLE, {}), (EXPANDABLE, EXPANDABLE, {}), (OWN, OWN, OWN)]
)
def test_each_job_starts_with_its_own_allocator_options(tiny, tmp_path, monkeypatch, given, alone, colocated):
    """A forked job starts CUDA before it reads its config. The caller may have turned the segments on for another."""
    start = Mock(return_value=Mock(status=1))
    monkeypatch.setattr("runner.sweep.local.ForkedJob", start)
    monkeypatch.setattr("runner.sweep.local.record_death", Mock())
    jobs = [
        SweepJob(name, tiny.config("hardware=8xa100", f"output_dir={tmp_path / name}", *overrides))
        for name, overrides in {"alone": [], "colocated": ["engine=trl", "engine.vllm.mode=colocate"]}.items()
    ]
    executor = LocalExecutor(SlotPool(Machine(), 1, [0]))
    with temporary_environment(dict.fromkeys(ALLOCATOR_VARIABLES) | given):
        executor.start(jobs)
        executor.wait(jobs)

    environments = [call.args[1] for call in start.call_args_list]
    options = [{name: found[name] for name in ALLOCATOR_VARIABLES if name in found} for found in environments]
    assert options == [alone, colocated]
