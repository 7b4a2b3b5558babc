"""Turns a worker's error or death into advice, and carries it to the launcher, which reports the first one only."""

import errno
import json
import os
import shutil
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runner.config.schema import RunConfig
from runner.core.errors import Refusal, RunFailed, RunInterrupted, causes
from runner.core.files import atomic_write
from runner.core.out_of_memory import says_out_of_device_memory
from runner.core.redaction import without_credentials
from runner.core.signals import stop
from runner.launch.memory_limits import limits_in_force, within_limits
from runner.runs.folder import RunFolder
from runner.runs.memory_limits import OutOfMemoryRecord

KINDS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (Refusal, RunInterrupted, RunFailed)}

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# torch's CPU allocator and safetensors give these causes only as text, which picks the advice.
HOST_MEMORY_TEXTS = ("DefaultCPUAllocator", "std::bad_alloc", os.strerror(errno.ENOMEM))
FULL_DISK_TEXTS = tuple(map(os.strerror, FULL_DISK))


def user_facing_error(error: BaseException, folder: RunFolder) -> Exception:
    """Convert any exception to a Refusal or a RunFailed, with advice for common causes such as lack of memory."""
    # A library may turn the interrupt into an error of its own.
    was_interrupted = isinstance(error, KeyboardInterrupt) or (stop.received and not stop.deferred)
    if was_interrupted and not isinstance(error, RunInterrupted):
        return RunInterrupted("The run was stopped.")
    if isinstance(error, Refusal | RunFailed):
        return error
    for cause in causes(error):
        text = str(cause).strip().partition("\n")[0] or type(cause).__name__
        code = None
        untyped = text  # searched only if there is no errno to go by
        if isinstance(cause, OSError) and cause.errno is not None:
            code = cause.errno
            untyped = ""

        if says_out_of_device_memory(cause):
            return RunFailed(f"The GPU ran out of memory: {text}\n{_memory_advice(folder, on_device=True)}")
        if isinstance(cause, MemoryError) or code == errno.ENOMEM or any(sign in untyped for sign in HOST_MEMORY_TEXTS):
            return RunFailed(f"This machine ran out of memory: {text}\n{_memory_advice(folder)}")
        if code in FULL_DISK or any(sign in untyped for sign in FULL_DISK_TEXTS):
            return RunFailed(f"The disk is full, or a quota or size limit was reached: {text}\n{_disk_advice(folder)}")
    where = traceback.extract_tb(error.__traceback__)[-1]
    return RunFailed(
        f"{type(error).__name__}: {error}\n  at {where.filename}:{where.lineno}\nThe traceback is in {folder.log_file}"
    )


def worker_exit_error(status: int, folder: RunFolder) -> RunFailed:
    """Return the error for a worker that ended without a report. A negative status is the signal that ended it."""
    if status == -signal.SIGKILL:
        return RunFailed(
            "A worker was killed (SIGKILL). Unless someone did that, the system ran out of memory: see `dmesg`, or "
            f"under SLURM raise hardware.host_memory_gib.\n{_memory_advice(folder)}"
        )
    if status == -signal.SIGBUS:
        return RunFailed(
            "A worker died of SIGBUS. Usually /dev/shm is full (in Docker, raise --shm-size), or a file that it had "
            f"mapped has changed. See {folder.log_file}"
        )
    how = f"exit status {status}"
    if status < 0:
        how = f"signal {-status}, {signal.strsignal(-status)}"
    return RunFailed(f"A worker died without a message ({how}). Its last output is at the end of {folder.log_file}")


def report_failure(folder: RunFolder, name: str, error: Exception, *, is_cause: bool = False) -> None:
    """Write the error to a file named after the process, for the launcher. With `is_cause`, it sorts first."""
    kind = next(label for label, kind in KINDS.items() if isinstance(error, kind))
    with suppress(OSError):  # the launcher can tell a full disk by itself
        reports_folder(folder).mkdir(exist_ok=True)
        when = time.time()
        if is_cause:
            when = 0
        report = [when, kind, without_credentials(str(error))]
        atomic_write(reports_folder(folder) / f"{name}.json", json.dumps(report))


def first_failure(folder: RunFolder) -> Exception | None:
    """Return the earliest error that a worker reported, or None. Later ones only follow from that worker's exit."""
    reports = []
    for path in reports_folder(folder).glob("*.json"):
        with suppress(OSError, ValueError):
            reports.append(json.loads(path.read_text(encoding="utf-8")))
    if not reports:
        return None
    _, kind, message = min(reports)
    return KINDS[kind](message)


def probe_write_failure(folder: RunFolder) -> Exception | None:
    """Try writing to the run folder, and return the error, such as a full disk, or None if that works.

    Such an error explains why a worker left no report.
    """
    probe = folder.path / ".probe"
    try:
        atomic_write(probe, "?" * 8192)
        probe.unlink()
    except OSError as error:
        return user_facing_error(error, folder)
    return None


def clear_failure_reports(folder: RunFolder) -> None:
    """Delete the workers' failure reports."""
    shutil.rmtree(reports_folder(folder), ignore_errors=True)


def reports_folder(folder: RunFolder) -> Path:
    """Return the folder in which the workers leave their errors."""
    return folder.path / ".failures"


def _memory_advice(folder: RunFolder, *, on_device: bool = False) -> str:
    """Return the advice for a run that ran out of memory, on its device or on the host."""
    config = folder.read_config()
    limits = limits_in_force(config, folder)
    config = within_limits(config, limits)
    fixes = list(_memory_saving_overrides(config))
    if not (on_device and config.train.shrink_packs):  # otherwise the run has made its passes as small as helps
        fixes.insert(0, _smaller_passes(config))
    advice = f"Try {', or '.join(fixes)}."
    if on_device and OutOfMemoryRecord.read(folder).restart_id and limits:
        advice = f"From now on the run uses {limits}. If that is not enough: {advice}"
    if not config.adapter.is_4bit:
        advice += " adapter=qlora needs least, and starts a new run."
    return advice


def _smaller_passes(config: RunConfig) -> str:
    """Return the change that puts fewer rows in a forward pass."""
    if config.engine.name == "packed":
        return f"a train.pack_tokens below {config.train.pack_tokens}"
    return "a smaller engine.micro_batch"


def _memory_saving_overrides(config: RunConfig) -> Iterator[str]:
    """Yield the other changes with which the run would need less memory, and could still resume."""
    if config.holds_packs and config.train.held_tokens:
        yield "train.held_tokens=0"
    if config.chooses_recomputed_layers and config.train.recomputed_layers != "all":
        yield "train.recomputed_layers=all"
    if not config.train.gradient_checkpointing:
        if config.engine.name == "packed":  # `auto` goes by the estimate, which has just proved too low
            yield "train.gradient_checkpointing=true train.recomputed_layers=all"
        else:
            yield "train.gradient_checkpointing=true"
    yield from _sharding_overrides(config)
    yield "hardware with more memory"


def _sharding_overrides(config: RunConfig) -> Iterator[str]:
    """Yield the next way to hold less of the state on each device, if the run's checkpoints and weights allow one."""
    hardware = config.hardware
    optimizer = config.train.optimizer
    has_shardable_weights = config.adapter.base_quantization != "int8" and not config.adapter.needs_gptq_base
    if hardware.strategy == "ddp":
        keeps_its_state = optimizer != "adamw_8bit" and not optimizer.startswith("paged_")
        if hardware.world_size > 1 and has_shardable_weights and keeps_its_state:
            yield "hardware.strategy=fsdp"
    elif not hardware.cpu_offload and optimizer in ("adamw", "sgd"):
        yield "hardware.cpu_offload=true"


def _disk_advice(folder: RunFolder) -> str:
    """Return the advice for a run that filled its disk."""
    return (
        f"Free some space for {folder.path} and cache_dir, or move the run folder and set output_dir to its new place. "
        "Saving needs room for train.keep_checkpoints checkpoints and one more."
    )
