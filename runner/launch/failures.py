"""Turns a worker's error or death into advice, and carries it to the launcher, which reports the first one only."""

import errno
import json
import os
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runner.config.schema import RunConfig
from runner.core.errors import Refusal, RunFailed, RunInterrupted
from runner.core.files import atomic_write
from runner.core.redaction import without_credentials
from runner.core.signals import stop
from runner.runs.folder import RunFolder

KINDS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (Refusal, RunInterrupted, RunFailed)}

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# CUDA's libraries, torch's CPU allocator and safetensors give these causes only as text, which picks the advice.
GPU_MEMORY_TEXTS = ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
HOST_MEMORY_TEXTS = ("DefaultCPUAllocator", "std::bad_alloc", os.strerror(errno.ENOMEM))
FULL_DISK_TEXTS = tuple(map(os.strerror, FULL_DISK))


def readable(error: BaseException, folder: RunFolder) -> Exception:
    """The error as the user should see it."""
    # A library may turn the interrupt into an error of its own.
    was_interrupted = isinstance(error, KeyboardInterrupt) or (stop.received and not stop.deferred)
    if was_interrupted and not isinstance(error, RunInterrupted):
        return RunInterrupted("The run was stopped.")
    if isinstance(error, Refusal | RunFailed):
        return error
    torch = sys.modules.get("torch")  # the launcher does not import it
    for cause in _chain(error):
        text = str(cause).strip().partition("\n")[0] or type(cause).__name__
        code = cause.errno if isinstance(cause, OSError) else None
        untyped = text if code is None else ""
        if (torch and isinstance(cause, torch.OutOfMemoryError)) or any(sign in untyped for sign in GPU_MEMORY_TEXTS):
            return RunFailed(f"The GPU ran out of memory: {text}\n{_memory_advice(folder)}")
        if isinstance(cause, MemoryError) or code == errno.ENOMEM or any(sign in untyped for sign in HOST_MEMORY_TEXTS):
            return RunFailed(f"This machine ran out of memory: {text}\n{_memory_advice(folder)}")
        if code in FULL_DISK or any(sign in untyped for sign in FULL_DISK_TEXTS):
            return RunFailed(f"The disk is full, or a quota or size limit was reached: {text}\n{_disk_advice(folder)}")
    where = traceback.extract_tb(error.__traceback__)[-1]
    return RunFailed(
        f"{type(error).__name__}: {error}\n  at {where.filename}:{where.lineno}\nThe traceback is in {folder.log_file}"
    )


def death(status: int, folder: RunFolder) -> RunFailed:
    """For a worker that left no report. A negative status is the signal that ended it."""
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
    how = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
    return RunFailed(f"A worker died without a message ({how}). Its last output is at the end of {folder.log_file}")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _memory_advice(folder: RunFolder) -> str:
    config = folder.read_config()
    last = "" if config.adapter.is_4bit else " adapter=qlora needs least, and starts a new run."
    return f"Try {', or '.join(_memory_savers(config))}.{last}"


def _memory_savers(config: RunConfig) -> Iterator[str]:
    if config.holds_packs and config.train.held_tokens:
        yield "train.held_tokens=0"
    if config.chooses_recomputed_layers and config.train.recomputed_layers != "all":
        yield "train.recomputed_layers=all"
    if config.engine.name == "packed":
        yield f"a train.pack_tokens below {config.train.pack_tokens}"
    else:
        yield "a smaller engine.micro_batch"
    if not config.train.gradient_checkpointing:
        # `auto` goes by the estimate, which has just proved too low.
        yield "train.gradient_checkpointing=true" + " train.recomputed_layers=all" * (config.engine.name == "packed")
    if config.hardware.world_size > 1 and config.hardware.strategy == "ddp":
        yield "hardware.strategy=fsdp"


def _disk_advice(folder: RunFolder) -> str:
    return (
        f"Free some space for {folder.path} and cache_dir, or move the run folder and set output_dir to its new place. "
        "Saving needs room for train.keep_checkpoints checkpoints and one more."
    )


def _reports(folder: RunFolder) -> Path:
    return folder.path / ".failures"


def report_failure(folder: RunFolder, name: str, error: Exception, *, is_cause: bool = False) -> None:
    """Leaves the error for the launcher. With `is_cause`, it comes before all others."""
    kind = next(label for label, kind in KINDS.items() if isinstance(error, kind))
    with suppress(OSError):  # the launcher can tell a full disk by itself
        _reports(folder).mkdir(exist_ok=True)
        report = [0 if is_cause else time.time(), kind, without_credentials(str(error))]
        atomic_write(_reports(folder) / f"{name}.json", json.dumps(report))


def first_failure(folder: RunFolder) -> Exception | None:
    """The earliest is the cause: the other processes fail because that one left."""
    reports = []
    for path in _reports(folder).glob("*.json"):
        with suppress(OSError, ValueError):
            reports.append(json.loads(path.read_text(encoding="utf-8")))
    return KINDS[min(reports)[1]](min(reports)[2]) if reports else None


def unreportable_failure(folder: RunFolder) -> Exception | None:
    """Why a worker could not write its report, if that is why there is none."""
    probe = folder.path / ".probe"
    try:
        atomic_write(probe, "?" * 8192)
        probe.unlink()
    except OSError as error:
        return readable(error, folder)
    return None


def forget_failures(folder: RunFolder) -> None:
    shutil.rmtree(_reports(folder), ignore_errors=True)
