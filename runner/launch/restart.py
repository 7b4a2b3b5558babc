"""Starts a run's workers again, with less memory, after one has run out of it."""

import logging
import time
from collections.abc import Callable

from runner.core.errors import RunFailed, RunInterrupted
from runner.core.files import atomic_write
from runner.core.signals import stop
from runner.launch.failures import clear_failure_reports, reports_folder
from runner.launch.nodes import Node
from runner.launch.supervise import POLL_SECONDS, run_workers
from runner.runs.folder import RunFolder
from runner.runs.memory_limits import OutOfMemoryRecord
from runner.specs.training import HardwareSpec

log = logging.getLogger(__name__)

# How long a node waits for the workers of the others to end.
MEETING_SECONDS = 600


def run_workers_with_restarts(hardware: HardwareSpec, folder: RunFolder, node: Node) -> None:
    """Run this node's workers, and new ones as often as those that ran out of memory ask for it.

    That ends, because they ask only if they have lowered a limit or have come further than before.
    """
    while True:
        before = OutOfMemoryRecord.read(folder)
        try:
            run_workers(hardware, folder, node)
            return
        except RunFailed as error:
            record = OutOfMemoryRecord.read(folder)
            if record.restart_id in (None, before.restart_id):
                raise
            have_all_ended = _meet_other_nodes(hardware, folder, node)
            if stop.received:  # so that SLURM requeues a job whose time is up
                raise RunInterrupted("The run was stopped after it had run out of memory.") from error
            if not have_all_ended:
                raise
        _announce_restart(folder, record, has_new_limits=record.limits != before.limits)


def _announce_restart(folder: RunFolder, record: OutOfMemoryRecord, *, has_new_limits: bool) -> None:
    """Warn that the workers start again, and say from where and how."""
    how = "with the same settings"
    if has_new_limits:
        how = f"with {record.limits}"
    saved = max(folder.checkpoint_steps(), default=0)
    log.warning("A process ran out of memory. The workers start again at step %d, %s.", saved + 1, how)


def _meet_other_nodes(hardware: HardwareSpec, folder: RunFolder, node: Node) -> bool:
    """Wait until every node's workers have ended and their reports are gone. Return False if that does not happen.

    A node that started sooner would meet the first node's old torchrun, or take an old report for a new failure.
    """
    reports = reports_folder(folder)
    if node.is_first:
        if not _wait_until(lambda: len(list(reports.glob("ended-*"))) == hardware.nodes - 1):
            return False
        clear_failure_reports(folder)
        return True
    reports.mkdir(exist_ok=True)
    atomic_write(reports / f"ended-{node.rank}", "")
    return _wait_until(lambda: not any(reports.glob("*")))


def _wait_until(condition: Callable[[], bool]) -> bool:
    """Wait for the condition, and return False if a signal or the time limit comes first."""
    deadline = time.monotonic() + MEETING_SECONDS
    with stop.uninterruptible():
        while not condition():
            if stop.received or time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
    return True
