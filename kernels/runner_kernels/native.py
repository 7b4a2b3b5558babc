"""Builds and calls the kernels in csrc/, which are C code for fp32 on a CPU.

The system's compiler builds them at first use, in about a second.
"""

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

_SOURCE_FOLDER = Path(__file__).with_name("csrc")
# The floats in a vector and the compiler's flags, by what torch found the CPU to have.
# Never -march=native, because the nodes of a cluster share a home folder.
_TARGETS = {"AVX512": (16, ["-mavx512f", "-mfma"]), "AVX2": (8, ["-mavx2", "-mfma"])}
LANES, _TARGET_FLAGS = _TARGETS.get(torch.backends.cpu.get_cpu_capability(), (4, []))

Argument = Tensor | ctypes.Structure | int | float | None

_enabled = False


class BuildFailed(Exception):
    """The C kernels could not be compiled or loaded, as when there is no C compiler with OpenMP."""


def set_enabled(enabled: bool) -> None:
    """Switch the C kernels on or off for the whole process, as the switches of `torch.backends` do."""
    global _enabled
    _enabled = enabled


def supports(*tensors: Tensor) -> bool:
    """True if the C kernels are switched on and can take all of these tensors."""
    return _enabled and all(x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 for x in tensors)


def call(name: str, *arguments: Argument) -> None:
    """Call a C function with these arguments, followed by the number of threads."""
    function = getattr(library(), name)
    function(*map(_to_c, (*arguments, torch.get_num_threads())))


def _to_c(value: Argument) -> object:
    """Convert an argument for ctypes. Tensors and structures go as pointers, and None as a null pointer."""
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    return None


@cache
def library() -> ctypes.CDLL:
    """Return the shared library of kernels for this CPU, compiling it if need be. Raise `BuildFailed` on failure."""
    return build(LANES)


def build(lanes: int) -> ctypes.CDLL:
    """Load the kernels for vectors of `lanes` floats, and compile them first unless they are cached.

    They are kept in the user's own cache whatever `cache_dir` says: a folder that others write to must not hold code.
    """
    sources = sorted(_SOURCE_FOLDER.glob("*.[ch]"))
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, "-O2", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast", *_TARGET_FLAGS]
    command.append(f"-DLANES={lanes}")
    key = hashlib.sha256(repr((command, os.uname().machine, [path.read_text() for path in sources])).encode())
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    built = cache_home / "espalier" / "kernels" / f"{key.hexdigest()[:32]}.so"
    try:
        if not built.exists():
            _compile([*command, *(str(path) for path in sources if path.suffix == ".c")], built)
        return ctypes.CDLL(str(built))
    except OSError as error:
        raise BuildFailed(str(error)) from error


def _compile(command: list[str], target: Path) -> None:
    """Run the compiler and move its output to `target`, or raise `BuildFailed`.

    The move is atomic, since another process may be about to load the file.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        output = Path(scratch, "new")
        done = subprocess.run([*command, "-lm", "-o", str(output)], capture_output=True, text=True)
        if done.returncode:
            errors = (line for line in done.stderr.splitlines() if "error" in line)
            raise BuildFailed(f"{command[0]} failed: {next(errors, done.stderr.strip())}")
        output.replace(target)
