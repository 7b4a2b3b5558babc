"""The experts' Triton kernels as a GPU would compile them, at the sizes of the presets."""

import pytest
import torch

pytest.importorskip("triton")

from runner_kernels.grouped import Stack, StackQuantization, grouped_project
from runner_kernels.triton_ops import grouped
from tests.kernels.compiling import SHARED_BYTES, compiled_launches, spilled_bytes

pytestmark = pytest.mark.full

# The experts, a stack's inputs and outputs, and whether it has its inputs first and a bias.
QWEN3_30B = (128, 2048, 1536, False)
GPT_OSS_20B = (32, 2880, 5760, True)
GPT_OSS_120B = (128, 2880, 5760, True)
TRAINING_ROWS, DECODING_ROWS = 32768, 64


@pytest.fixture(autouse=True, scope="module")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


def empty(*shape, dtype, grad=True):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def kernels_of_a_pass(architecture, preset, dtype, *, rows=TRAINING_ROWS, rank=None, is_4bit=False):
    """Without a rank the stack is trained. Few rows are decoded, and have no backward pass."""
    experts, inputs, outputs, is_gpt_oss = preset
    shape = (experts, inputs, outputs) if is_gpt_oss else (experts, outputs, inputs)
    weight, bias = empty(*shape, dtype=torch.float32), empty(experts, outputs, dtype=torch.float32)
    quantization, adapters = None, []
    if rank:
        weight, bias = weight.detach().to(dtype), bias.detach().to(dtype)
        adapters = [(empty(experts, inputs, rank, dtype=dtype), empty(experts, rank, outputs, dtype=dtype))]
    if is_4bit:
        quantization = StackQuantization(shape, dtype, "nf4")
        weight = empty(experts, inputs * outputs * 9 // 16, dtype=torch.uint8, grad=False)
    stack = Stack(weight, is_gpt_oss, quantization, bias if is_gpt_oss else None)
    ends = empty(experts, dtype=torch.int32, grad=False)
    with compiled_launches(architecture) as kernels:
        out = grouped_project(empty(rows, inputs, dtype=dtype), ends, stack, adapters, use_triton=True)
        if rows > DECODING_ROWS:
            out.sum().backward()
    return set(kernels)


def assert_fit(kernels, architecture, folder):
    assert kernels
    for kernel in kernels:
        what = (kernel.name, kernel.src.constants)
        assert kernel.metadata.shared <= SHARED_BYTES[architecture], what
        assert spilled_bytes(kernel, folder) == 0, what
        assert "tt.atomic" not in kernel.asm["ttgir"], what
        # Both operands of a product arrive 16 bytes at a time, and ahead of their use.
        assert "tt.load" not in kernel.asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0], what


@pytest.mark.parametrize(
    ("architecture", "preset", "dtype", "options"),
    [
        (80, QWEN3_30B, torch.bfloat16, {"rank": 16}),
        (80, GPT_OSS_120B, torch.bfloat16, {"rank": 100, "is_4bit": True}),
        (89, QWEN3_30B, torch.bfloat16, {"rank": 1, "is_4bit": True, "rows": DECODING_ROWS}),
        (89, GPT_OSS_20B, torch.float16, {}),
        (89, QWEN3_30B, torch.float32, {}),
        (90, GPT_OSS_20B, torch.float16, {"rank": 256}),
    ],
)
def test_the_kernels_fit_and_use_tensor_cores(architecture, preset, dtype, options, tmp_path):
    kernels = kernels_of_a_pass(architecture, preset, dtype, **options)
    assert_fit(kernels, architecture, tmp_path)
    products = [kernel for kernel in kernels if "product" in kernel.name]
    assert {"mma" in kernel.asm["ptx"] for kernel in products} == {dtype != torch.float32}


def test_fp32_is_rounded_to_tf32_when_pytorch_does_so(tmp_path):
    torch.backends.cuda.matmul.allow_tf32 = True  # as train.tf32 sets it
    try:
        kernels = kernels_of_a_pass(80, QWEN3_30B, torch.float32)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert_fit(kernels, 80, tmp_path)
    assert all(".tf32.tf32" in kernel.asm["ptx"] for kernel in kernels)


def test_a_new_number_of_tokens_compiles_nothing():
    def kernels(architecture, *counts):
        passes = (kernels_of_a_pass(architecture, QWEN3_30B, torch.bfloat16, rows=rows, rank=16) for rows in counts)
        return set().union(*passes)

    # For these architectures the tests above have compiled the same kernels.
    assert kernels(80, 4099, 4112, 100_003, 2**21) == kernels(80, TRAINING_ROWS)
    assert kernels(89, 1, 7, 16) == kernels(89, DECODING_ROWS)


def test_a_spill_is_seen(tmp_path):
    rows, ends = empty(128, 128, dtype=torch.float16), empty(1, dtype=torch.int32, grad=False)
    tile = {"left_block": 128, "right_block": 64, "step": 16, "precision": "ieee"}
    with compiled_launches(80) as kernels:
        grouped.outer_product_kernel[(1,)](rows, rows, rows, ends, *[128] * 4, **tile, maxnreg=32)
    assert spilled_bytes(kernels[0], tmp_path) > 0


def test_triton_has_no_tensor_cores_before_ampere():
    """This is why `suits_triton` leaves those GPUs to cuBLAS."""
    rows, weights = empty(16, 16, dtype=torch.float16), empty(1, 16, 16, dtype=torch.float16)
    with compiled_launches(75) as kernels:
        grouped.product(rows, weights, empty(1, dtype=torch.int32, grad=False), None)
    assert "mma" not in kernels[0].asm["ptx"]
