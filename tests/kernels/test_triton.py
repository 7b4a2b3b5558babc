"""What can be known of the Triton kernels without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from runner_kernels.logprob import MAX_TILE_WIDTH  # noqa: E402
from runner_kernels.triton_ops import gated, logprob, rms_norm, rope  # noqa: E402
from runner_kernels.triton_ops.common import row_launch_options  # noqa: E402
from tests.kernels.compiling import spilled_bytes  # noqa: E402

HIDDEN, HEAD_WIDTH = 4096, 128  # Llama 8B's
FP32_POINTERS = ("top_ptr", "total_ptr", "target_score_ptr", "inverse_rms_ptr", "partial_sums_ptr")
BOTH = (False, True)
LAUNCHES = [
    *((gated.forward_kernel, {"gelu": gelu, "block": gated.BLOCK}) for gelu in BOTH),
    *(
        (gated.backward_kernel, {"wants_result": wants, "gelu": gelu, "block": gated.BLOCK})
        for gelu in BOTH
        for wants in BOTH
    ),
    *((logprob.exponentiate_kernel, {"capped": capped, **row_launch_options(MAX_TILE_WIDTH)}) for capped in BOTH),
    (rms_norm.forward_kernel, row_launch_options(HIDDEN)),
    *(
        (rms_norm.backward_kernel, {"wants_weight": wants, "rows_per_program": rows, **row_launch_options(HIDDEN)})
        for wants, rows in ((False, 1), (True, rms_norm.ROWS_PER_PROGRAM))
    ),
    *(
        (rope.rotate_kernel, {"transposed": transposed, "head_block": rope.HEADS_PER_PROGRAM, "block": HEAD_WIDTH // 2})
        for transposed in BOTH
    ),
]


def test_every_kernel_is_among_the_launches():
    modules = (gated, logprob, rms_norm, rope)
    defined = {id(kernel) for module in modules for name, kernel in vars(module).items() if name.endswith("_kernel")}
    assert defined == {id(kernel) for kernel, _ in LAUNCHES}


@pytest.mark.full
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(
    ("kernel", "launch"), LAUNCHES, ids=[f"{k.fn.__module__.split('.')[-1]}-{n}" for n, (k, _) in enumerate(LAUNCHES)]
)
def test_compiles_without_spills(kernel, launch, dtype, architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {name: value for name, value in launch.items() if name != "num_warps"}

    def type_of(name):
        if name in constants:
            return "constexpr"
        if name.endswith("_ptr"):
            return "*i64" if name == "targets_ptr" else "*fp32" if name in FP32_POINTERS else f"*{dtype}"
        return "fp32" if name in ("inner", "cap", "eps", "offset") else "i32"

    signature = {name: type_of(name) for name in kernel.arg_names}
    # What a launch tells the compiler at these sizes; pack lengths and head counts promise nothing.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if kind not in ("constexpr", "fp32") and name not in ("rows", "tokens", "heads")
    }
    source, target = ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", architecture, 32)
    compiled = triton.compile(source, target=target, options={"num_warps": launch.get("num_warps", 4)})
    assert f".target sm_{architecture}" in compiled.asm["ptx"] and spilled_bytes(compiled, tmp_path) == 0


@pytest.mark.full
@pytest.mark.parametrize(
    ("file", "selection"),
    [
        ("test_ops.py", "not onednn and not float16"),
        ("test_ops.py", "not onednn and float16"),
        ("interpreted_grouped.py", ""),
    ],
)
def test_kernels_match_their_references_in_the_interpreter(file, selection):
    # Triton reads the variable as it is imported, so this takes a process of its own.
    tests = str(Path(__file__).with_name(file))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests, "-k", selection]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
