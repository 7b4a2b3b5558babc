"""Stacks of experts against one dense `W + BA` for each expert."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from runner_kernels import grouped
from runner_kernels.checks import saved_bytes
from runner_kernels.grouped import Stack, StackQuantization, grouped_project
from scripts.gpu import experts
from scripts.gpu.check import Setting
from tests.kernels.support import assert_same_function

OWNERS = torch.tensor([0, 0, 0, 2, 2, 3, 3, 3, 3])  # expert 1 gets no row
ENDS = torch.tensor([3, 3, 5, 9], dtype=torch.int32)


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(16, 24), (6, 10)], ids=["aligned", "unaligned"])
def test_outputs_and_gradients(inputs, outputs, inputs_first):
    torch.manual_seed(0)
    weight = torch.randn(4, inputs, outputs)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(9, inputs), (4, inputs, 3), (4, 3, outputs)]]
    rows, first, second = leaves
    stack = Stack(weight if inputs_first else weight.mT.contiguous(), inputs_first)
    ours = grouped_project(rows, ENDS, stack, [(first, second)])
    expected = torch.einsum("ti,tio->to", rows, (weight + first @ second)[OWNERS])
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(out.sin().sum(), leaves) for out in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_packing_rounds_each_expert_as_bitsandbytes_rounds_a_layer(monkeypatch, kind, storage):
    monkeypatch.setattr(grouped, "MAX_WEIGHTS_PER_CALL", 3 * 16 * 64)
    weight = torch.randn(4, 16, 64)
    quantization = StackQuantization(tuple(weight.shape), weight.dtype, kind)
    expected = [dequantize_4bit(*quantize_4bit(expert, blocksize=64, quant_type=kind)) for expert in weight]
    assert torch.equal(quantization.dequantize(quantization.quantize(weight, storage)), torch.stack(expected))


@pytest.mark.parametrize("count", [1, 4])
def test_the_gradient_of_a_plain_sum(count):
    weight = torch.randn(1, 16, 24)
    rows, first, second = (torch.randn(shape, requires_grad=True) for shape in [(count, 16), (1, 16, 8), (1, 8, 24)])
    ends = torch.tensor([count], dtype=torch.int32)
    grouped_project(rows, ends, Stack(weight, True), [(first, second)]).sum().backward()
    torch.testing.assert_close(rows.grad, (weight + first @ second).sum(-1).expand(count, -1), atol=1e-4, rtol=1e-4)


def test_16_bit_scales_change_a_weight_by_their_rounding_only():
    weight = torch.randn(4, 16, 64)
    exact, short = (
        StackQuantization((4, 16, 64), weight.dtype, "nf4", scales) for scales in (torch.float32, torch.bfloat16)
    )
    ours, expected = (
        quantization.dequantize(quantization.quantize(weight, torch.uint8)) for quantization in (short, exact)
    )
    torch.testing.assert_close(ours, expected, atol=0, rtol=2**-8)


def test_no_dense_weight_is_kept_for_the_backward_pass():
    weight = torch.randn(4, 256, 256)
    quantization = StackQuantization(tuple(weight.shape), weight.dtype, "nf4")
    stack = Stack(quantization.quantize(weight, torch.uint8), quantization=quantization)
    rows, first, second = (torch.randn(shape, requires_grad=True) for shape in [(9, 256), (4, 256, 8), (4, 8, 256)])
    kept = saved_bytes(lambda: grouped_project(rows, ENDS, stack, [(first, second)]), [stack.weight])
    assert kept < weight[0].nbytes / 2


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(16, 24), (6, 10)], ids=["aligned", "unaligned"])
def test_a_trained_stack_with_a_bias(inputs, outputs, inputs_first):
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(9, inputs), (4, inputs, outputs), (4, outputs)]]
    rows, weight, bias = leaves
    stack = Stack(weight if inputs_first else weight.mT.contiguous(), inputs_first, bias=bias)
    expected = torch.einsum("ti,tio->to", rows, weight[OWNERS]) + bias[OWNERS]
    assert_same_function(grouped_project(rows, ENDS, stack, []), expected, leaves)


def test_a_trained_stack_keeps_its_rows_and_no_copy_in_16_bits():
    rows, weight = torch.randn(9, 64, dtype=torch.bfloat16), torch.randn(4, 64, 64, requires_grad=True)
    assert saved_bytes(lambda: grouped_project(rows, ENDS, Stack(weight), []), [weight, ENDS]) == rows.nbytes


def test_the_gpu_checks_pass_at_small_sizes_and_notice_a_wrong_product(tmp_path, monkeypatch):
    setting = Setting(torch.device("cpu"), torch.float32, is_small=True, scratch=tmp_path)
    assert [check.run()[0] for check in experts.checks(setting)] == [True] * 6
    product = grouped.grouped_matmul
    monkeypatch.setattr(grouped, "grouped_matmul", lambda *given, **options: 1.1 * product(*given, **options))
    assert not any(check.run()[0] for check in experts.checks(setting))
