"""Kernels in C for fp32 on a CPU. The system's compiler builds them at first use, in about a second."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_FOLDER = Path(__file__).parent
# Lanes and flags, by what torch found the CPU to have. Never -march=native: nodes of a cluster share a home.
_TARGETS = {"AVX512": (16, ["-mavx512f", "-mfma"]), "AVX2": (8, ["-mavx2", "-mfma"])}
LANES, _FLAGS = _TARGETS.get(torch.backends.cpu.get_cpu_capability(), (4, []))

_enabled = False


class BuildFailed(Exception):
    """There is no C compiler with OpenMP."""


def set_enabled(enabled: bool) -> None:
    """Choose for the whole process, as the switches of `torch.backends` do."""
    global _enabled
    _enabled = enabled


def takes(*tensors: Tensor) -> bool:
    return _enabled and all(x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 for x in tensors)


def call(name: str, *arguments: Tensor | ctypes.Structure | int | float | None) -> None:
    """Tensors go as pointers, and the number of threads goes last."""

    def converted(value: object) -> object:
        if isinstance(value, Tensor):
            return ctypes.c_void_p(value.data_ptr())
        if isinstance(value, ctypes.Structure):
            return ctypes.byref(value)
        if isinstance(value, int):
            return ctypes.c_int64(value)
        return ctypes.c_double(value) if isinstance(value, float) else None

    getattr(library(), name)(*map(converted, (*arguments, torch.get_num_threads())))


@cache
def library() -> ctypes.CDLL:
    return build(LANES)


def build(lanes: int) -> ctypes.CDLL:
    """Kept in the user's own cache, whatever `cache_dir` says: a folder that others write to must not hold our code."""
    sources = sorted(_FOLDER.glob("*.[ch]"))
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-O2", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast"]
    command += [*_FLAGS, f"-DLANES={lanes}"]
    key = hashlib.sha256(repr((command, os.uname().machine, [path.read_text() for path in sources])).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "espalier" / "kernels"
    built = folder / f"{key.hexdigest()[:32]}.so"
    try:
        if not built.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                files = [str(path) for path in sources if path.suffix == ".c"]
                done = subprocess.run([*command, *files, "-lm", "-o", f"{scratch}/new"], capture_output=True, text=True)
                if done.returncode:
                    errors = (line for line in done.stderr.splitlines() if "error" in line)
                    raise BuildFailed(f"{command[0]} failed: {next(errors, done.stderr.strip())}")
                Path(scratch, "new").replace(built)
        return ctypes.CDLL(str(built))
    except OSError as error:
        raise BuildFailed(str(error)) from error
