"""The experts' Triton kernels against a loop in fp64. test_triton.py runs these in the interpreter."""

import mmap

import pytest
import torch

from runner_kernels.checks import self_check
from runner_kernels.grouped import Stack, StackQuantization, grouped_project
from runner_kernels.triton_ops import grouped
from tests.kernels.support import TOLERANCE, assert_near, leaf

COUNTS = {
    "ragged": [3, 0, 70, 1, 0],
    "whole tiles": [64, 128, 0, 64],
    "one takes all": [0, 0, 150, 0],
    "one row": [0, 0, 1],
    "one expert": [37],
    "straddling": [31, 2, 31, 2, 31, 33],
    "no rows": [0, 0],
}
# Each makes the view [experts, inputs, outputs] of a tensor that lies in memory in another way.
LAYOUTS = {
    "inputs first": lambda weight: weight,
    "outputs first": lambda weight: weight.mT.contiguous().mT,
    "every other column": lambda weight: weight.repeat_interleave(2, 2)[..., ::2],
    "experts last": lambda weight: weight.permute(1, 2, 0).contiguous().permute(2, 0, 1),
}


@pytest.fixture(autouse=True)
def poisoned_allocations(monkeypatch):
    """An element that a kernel does not write, or reads without need, shows as NaN."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def ends_of(counts):
    return torch.tensor(counts).cumsum(0).int()


def assert_matches_loop(counts, inputs=40, outputs=72, rank=3, dtype=torch.float32, layout="inputs first"):
    experts = len(counts)
    rows = leaf(sum(counts), inputs, dtype=dtype)
    weight, bias = leaf(experts, inputs, outputs, std=inputs**-0.5), leaf(experts, outputs)  # fp32, as in full tuning
    down, up = leaf(experts, inputs, rank, std=inputs**-0.5), leaf(experts, rank, outputs, std=rank**-0.5)
    stack = Stack(LAYOUTS[layout](weight), inputs_first=True, bias=bias)
    if layout == "outputs first":
        stack = Stack(stack.weight.mT, bias=bias)
    actual = grouped_project(rows, ends_of(counts), stack, [(down, up)], use_triton=True)

    merged = weight.double() + down.double() @ up.double()
    parts = enumerate(rows.double().split(counts))
    expected = torch.cat([part @ merged[expert] + bias[expert] for expert, part in parts]).to(dtype)
    assert_near(actual, expected, TOLERANCE[dtype])
    upstream, leaves = torch.randn_like(expected), (rows, weight, bias, down, up)
    gradients = (torch.autograd.grad(out, leaves, upstream) for out in (actual, expected))
    for name, ours, plain in zip(("rows", "weight", "bias", "down", "up"), *gradients, strict=True):
        assert_near(ours, plain, TOLERANCE[dtype], name)


@pytest.mark.parametrize("counts", COUNTS.values(), ids=COUNTS)
def test_any_share_of_rows(counts):
    assert_matches_loop(counts)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_weights(layout):
    assert_matches_loop([5, 0, 9], inputs=67, outputs=33, layout=layout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("counts", [[5, 0, 40], [130, 0, 7]])
def test_16_bits(counts, dtype):
    assert_matches_loop(counts, outputs=136, dtype=dtype)


@pytest.mark.parametrize("rank", [1, 8, 100, 256])
def test_any_rank(rank):
    assert_matches_loop([5, 9], inputs=16, outputs=1, rank=rank)


@pytest.mark.parametrize("scales", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "dtype", "storage"), [("nf4", torch.float32, torch.uint8), ("fp4", torch.float16, torch.bfloat16)]
)
def test_dequantizing_equals_bitsandbytes_and_skips_experts_without_rows(kind, dtype, storage, scales):
    weight = torch.randn(3, 66, 64).to(dtype)
    quantization = StackQuantization(tuple(weight.shape), dtype, kind, scales)
    stored = quantization.quantize(weight, storage)
    ours = quantization.dequantize_routed(stored, ends_of([2, 0, 1]))
    assert torch.equal(ours[::2], quantization.dequantize(stored)[::2])
    assert ours[1].isnan().all()


def sparse_zeros(*shape):
    """A tensor in fp16 of any size, which takes memory only where it is written."""
    pages = mmap.mmap(-1, 2 * torch.Size(shape).numel(), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=torch.float16).view(shape)


def test_weights_past_32_bit_offsets():
    weights, rows = sparse_zeros(3, 2**30)[:, :256].unflatten(1, (16, 16)), torch.randn(3, 16).half()
    weights.normal_()
    expected = torch.cat([rows[:1].float() @ weights[0].float(), rows[1:].float() @ weights[2].float()])
    assert_near(grouped.product(rows, weights, ends_of([1, 0, 2]), None), expected.half(), TOLERANCE[torch.float16])


def test_rows_past_32_bit_offsets():
    rows, weights, ends = sparse_zeros(520, 2**22)[:, :16], torch.randn(2, 16, 16).half(), ends_of([513, 7])
    last = rows[513:].normal_().float()
    product = grouped.product(rows, weights, ends, None)[513:]
    assert_near(product, (last @ weights[1].float()).half(), TOLERANCE[torch.float16])
    assert_near(grouped.outer_product(rows, rows, ends, torch.float32)[1], last.T @ last, TOLERANCE[torch.float32])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_passes_and_notices_a_lost_row(dtype, monkeypatch):
    cpu, product = torch.device("cpu"), grouped.product
    assert self_check("experts", cpu, dtype) is None
    monkeypatch.setattr(grouped, "product", lambda *given: product(*given).index_fill(0, torch.tensor(0), 0))
    assert "differs" in self_check("experts", cpu, dtype)
