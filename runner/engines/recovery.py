"""Saves the last finished step when a process runs out of memory, and records how to go on with less.

The other processes may then be blocked in a collective for good, and DDP, FSDP and DeepSpeed cannot take up a pass
that was abandoned. So nothing is repaired in place. Each process has a thread that asks the others, over a process
group of its own on the host, whether one has failed. If so, these threads write a checkpoint together, the processes
end, and the launcher starts new ones. Where the state cannot be saved, the new ones use the last regular checkpoint.
"""

import gc
import logging
import os
import threading
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.core.errors import RunFailed
from runner.core.out_of_memory import is_out_of_device_memory
from runner.engines.parallel.stalled import export_on_host, release_device
from runner.engines.parallel.state import TrainingState
from runner.engines.parallel.world import World
from runner.runs.folder import RunFolder
from runner.runs.memory_limits import MemoryLimits, OutOfMemoryRecord
from runner.runs.recorder import Recorder
from runner.specs.run import ResolvedRun

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
# How long a process may take to finish an update that the failed one has already reached.
CATCH_UP_SECONDS = 10
# How long the processes may take to become ready to save. The writing itself has no limit.
READY_SECONDS = 120
# How long a process that fails for another reason waits for the threads to notice.
LEAVING_SECONDS = 5

# Takes a step, this process's tensors, the feed's state and the processes, and writes that step's checkpoint.
CheckpointWriter = Callable[[int, Iterable[tuple[str, Tensor]], Any, World], None]


@dataclass(frozen=True)
class Failure:
    """A process's report that it has run out of memory."""

    message: str
    limits: MemoryLimits  # under which it would have needed less; empty if nothing smaller is left


@dataclass(frozen=True)
class Status:
    """What a process tells the others about itself."""

    rank: int
    done: int | None  # the steps that it has taken; None: it is still loading
    is_intact: bool  # its weights and optimizer are exactly those after `done` steps
    metrics: Mapping[str, float]  # of step `done`
    failure: Failure | None


class Recovery:
    """One process's part in saving a run that has run out of memory.

    The engine's loop says when the state exists and when it changes, with `track`, `begin_update` and `record_step`.
    """

    def __init__(
        self, run: ResolvedRun, folder: RunFolder, world: World, recorder: Recorder, write: CheckpointWriter
    ) -> None:
        self.run = run
        self.folder = folder
        self.world = world
        self.recorder = recorder
        self.write = write
        # The engine sets these.
        self.lower_limits: Callable[[], MemoryLimits] = MemoryLimits  # asked after this process has failed
        self.device_groups: list[Any] = []  # its own process groups on the device

        self._state: TrainingState | None = None
        self._feed_state: Callable[[int], Any] = lambda done: None
        self._done: int | None = None
        self._is_intact = False
        self._metrics: Mapping[str, float] = {}
        self._failure: Failure | None = None
        self._has_ended = False
        self._changed = threading.Condition()  # guards the values above, between the loop and the thread

        self._alarm: str | None = None  # the message of the failure, on whichever process it was
        self._is_frozen = False  # the state may no longer change
        self._is_ready = threading.Event()  # set once the thread has only the writing left, or has ended

    # Called by the training loop.

    def track(self, state: TrainingState, done: int, feed_state: Callable[[int], Any]) -> None:
        """Note that `state` is that after `done` steps. `feed_state` returns a checkpoint's `extra` for a step."""
        with self._changed:
            self._state = state
            self._feed_state = feed_state
            self._done = done
            self._is_intact = True

    def begin_update(self) -> None:
        """Note that the state is about to change, and cannot be saved until `record_step`."""
        with self._changed:
            self._raise_if_frozen()
            self._is_intact = False

    def record_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Note that the step's update is complete, and record its metrics."""
        with self._changed:
            self._raise_if_frozen()
            self._done = step
            self._is_intact = True
            self._metrics = metrics
            self._changed.notify_all()
            self.recorder.step(step, metrics)

    def _raise_if_frozen(self) -> None:
        """Stop the loop if the thread is saving the state."""
        if self._is_frozen:
            raise RunFailed("Another process has run out of memory.")

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """If any process runs out of memory in the block, save and record that, and raise torch.OutOfMemoryError.

        Every process calls it. One that is blocked in a collective saves all the same, and the launcher ends it.
        """
        thread = None
        if self.world.size > 1:
            thread = threading.Thread(target=self._watch, args=(self.world.for_another_thread(),), daemon=True)
            thread.start()
        try:
            yield
        except BaseException as error:
            if is_out_of_device_memory(error):
                self._note_failure(error)
                self._end(thread, READY_SECONDS)
                if thread is None:
                    self._respond(self.world, [self._status()])
            elif self._alarm and isinstance(error, Exception):  # it only follows from another process's failure
                self._end(thread, READY_SECONDS)
                raise torch.OutOfMemoryError(self._alarm) from None
            elif not self._alarm:
                self._end(thread, LEAVING_SECONDS)
            raise
        self._end(thread, READY_SECONDS)

    def _note_failure(self, error: BaseException) -> None:
        """Free the failed pass's memory, and make this process's report."""
        traceback.clear_frames(error.__traceback__)
        gc.collect()
        limits = MemoryLimits()
        if self.run.packed.shrinks_packs:
            limits = self.lower_limits()
        with self._changed:
            self._failure = Failure(str(error).strip().partition("\n")[0], limits)

    def _end(self, thread: threading.Thread | None, patience: float) -> None:
        """Tell the thread that the loop has ended. Wait for it, unless it is not ready after `patience` seconds."""
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()
        if thread is None:
            return
        if self._is_ready.wait(patience):
            thread.join()
        elif self._failure:
            log.warning("The other processes do not answer, so the steps since the last checkpoint are not saved.")

    # Called by the thread, or by the loop of a run that has only one process.

    def _status(self) -> Status:
        """Return this process's status."""
        with self._changed:
            return Status(self.world.rank, self._done, self._is_intact, self._metrics, self._failure)

    def _watch(self, world: World) -> None:
        """Wait with the other processes' threads until one's loop has ended, and respond if memory ran out."""
        try:
            if world.device.type == "cuda":
                torch.cuda.set_device(world.device)  # each thread has its own current device
            while not any(world.gather(self._has_ended)):  # only a flag, as this takes the GIL from the training loop
                with self._changed:
                    self._changed.wait_for(lambda: self._has_ended, POLL_SECONDS)
            statuses = world.gather(self._status())
            if any(status.failure for status in statuses):
                self._respond(world, statuses)
        except Exception:
            log.debug("The watch for a lack of memory has ended.", exc_info=True)  # as when a process has died
            if self._alarm and not self._failure:
                # The other threads wait for this one, and only a closed connection tells them that it has given up.
                os._exit(1)
        finally:
            self._is_ready.set()

    def _respond(self, world: World, statuses: list[Status]) -> None:
        """Record the failure, and save the newest step that can be saved. Every process calls it."""
        failed = [status for status in statuses if status.failure]
        self._alarm = next(status.failure.message for status in statuses if status.failure)
        self._freeze(failed)
        statuses = world.gather(self._status())
        if world.is_first:
            self._write_record(statuses)
        try:
            self._save(world, statuses)
        except Exception as error:
            log.warning("The steps since the last checkpoint could not be saved: %s", error)
            if world.size > 1:
                raise

    @property
    def _is_sharded(self) -> bool:
        """True if a checkpoint needs a part from every process."""
        return self.run.hardware.strategy != "ddp"

    def _freeze(self, failed: list[Status]) -> None:
        """Let this process finish the update that a failed one has reached, and then allow no other."""
        target = 0
        for status in failed:
            if status.done is None:
                continue
            if status.is_intact:
                target = max(target, status.done)
            elif not self._is_sharded:  # it failed in an update, of which the others have a whole copy
                target = max(target, status.done + 1)
        with self._changed:
            self._changed.wait_for(lambda: self._has_ended or (self._done or 0) >= target, CATCH_UP_SECONDS)
            self._is_frozen = True

    def _write_record(self, statuses: list[Status]) -> None:
        """Record the new limits, and ask for a restart if one may get further."""
        earlier = OutOfMemoryRecord.read(self.folder)
        limits = earlier.limits
        for status in statuses:
            if status.failure:
                limits &= status.failure.limits
        step = min((status.done for status in statuses if status.failure and status.done is not None), default=None)

        # With nothing smaller left, new processes still have memory that is not fragmented. They get one try, and
        # another only after they have come further, or failures in two steps that were not saved could alternate.
        has_come_further = step is not None and (earlier.step is None or step > earlier.step)
        is_worth_retrying = self.world.size > 1 and has_come_further
        restart_id = None
        if limits != earlier.limits or is_worth_retrying:
            restart_id = uuid.uuid4().hex
        OutOfMemoryRecord(limits, step, restart_id).write(self.folder)

    def _choose_writers(self, statuses: list[Status]) -> list[Status]:
        """Return the processes whose states together are a checkpoint, or none if there are no such."""
        intact = [status for status in statuses if status.is_intact]
        if not self._is_sharded:
            # A process that has failed is best, as no collective blocks its device.
            return sorted(intact, key=lambda status: (status.failure is None, -(status.done or 0)))[:1]
        if len(intact) == len(statuses) and len({status.done for status in intact}) == 1:
            return intact
        return []

    def _save(self, world: World, statuses: list[Status]) -> None:
        """Write a checkpoint of the frozen state, unless that is incomplete or already saved."""
        saved_steps = world.gather(self.folder.checkpoint_steps())[0]
        if any(status.done is None for status in statuses):
            return
        writers = self._choose_writers(statuses)
        if not writers:
            if world.is_first:
                log.warning("Memory ran out in an update, so the steps since the last checkpoint cannot be saved.")
            return
        step = writers[0].done
        if not step or step in saved_steps:
            return

        assert self._state is not None and self._done is not None
        if not all(writer.failure for writer in writers):
            release_device(world.device, self._state, self.device_groups)
        elif world.device.type == "cuda" and any(writer.rank == world.rank for writer in writers):
            # A failed process may have queued a collective that another never joined. Here the wait has a time limit.
            torch.cuda.current_stream(world.device).synchronize()
        world.barrier()
        self._is_ready.set()

        tensors: Iterable[tuple[str, Tensor]] = ()
        if self._is_sharded:
            tensors = export_on_host(self._state, world)
        elif world.rank == writers[0].rank:
            tensors = export_on_host(self._state, World(world.device))
        if self._done < step:  # the first process records the metrics, even of a step that it did not finish
            self.recorder.step(step, writers[0].metrics)
        self.write(step, tensors, self._feed_state(step), world)
