"""When a process that has run out of memory asks for new workers."""

from types import SimpleNamespace

import torch

from runner.engines.parallel.world import World
from runner.engines.recovery import Failure, Recovery, Status
from runner.runs.folder import RunFolder
from runner.runs.memory_limits import MemoryLimits, OutOfMemoryRecord


def test_failures_that_alternate_between_steps_do_not_restart_the_run_for_ever(tmp_path):
    folder = RunFolder(tmp_path)
    recovery = Recovery(SimpleNamespace(), folder, World(torch.device("cpu"), size=2), None, None)

    def restarts(done, **limits):
        recovery._write_record([Status(1, done, False, {}, Failure("", MemoryLimits(**limits)))])
        return OutOfMemoryRecord.read(folder).restart_id is not None

    assert [restarts(3), restarts(5), restarts(3)] == [True, True, False]
    assert [restarts(2, pack_tokens=64), restarts(2, pack_tokens=64)] == [True, False]
