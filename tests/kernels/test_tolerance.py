"""The one limit on rounding that every check at start-up uses."""

import pytest
import torch

from runner_kernels.tolerance import rounding_tolerance

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize("quantity", ["kernel", "logprobs", "scores", "gradients"])
def test_tf32_counts_as_16_bits_on_a_gpu_only(request, quantity):
    exact, rounded = (rounding_tolerance(quantity, CPU, dtype) for dtype in (torch.float32, torch.float16))
    assert exact < rounded
    assert rounding_tolerance(quantity, GPU, torch.float32) == exact
    assert rounding_tolerance(quantity, GPU, torch.float32, always_tf32=True) == rounded
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    assert rounding_tolerance(quantity, GPU, torch.float32) == rounded
    assert rounding_tolerance(quantity, CPU, torch.float32, always_tf32=True) == exact


def test_an_8_bit_base_rounds_in_fp32_too():
    expected = rounding_tolerance("logprobs", CPU, torch.bfloat16)
    assert rounding_tolerance("logprobs", CPU, torch.float32, int8=True) == expected
