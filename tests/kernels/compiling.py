"""Compiles the Triton kernels that some code launches, for a GPU that is not there, and reads what they need."""

import re
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}  # the most for a block


@contextmanager
def compiled_launches(architecture):
    """Yield a list that gets each launch's kernel, specialized on its arguments as on that GPU. Nothing runs."""
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    kernels, run = [], jit.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        kernels.append(run(kernel, *arguments, **options | {"warmup": True}))

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield kernels


def spilled_bytes(kernel, folder):
    """Return the bytes of a thread's stack, where the assembler keeps what does not fit in registers."""
    binary = folder / "kernel.cubin"
    binary.write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])
