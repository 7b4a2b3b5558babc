"""Shared by the kernel tests."""

import torch
from torch.nn.attention import flex_attention

from runner_kernels.attention import flex
from runner_kernels.attention.tree import Tree

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def forest(*trees):
    """A Tree from nested (length, child, child, ...) tuples."""
    end, positions = [], []

    def lay_out(depth, length, *children):
        start = len(end)
        end.extend([0] * length)
        positions.extend(range(depth, depth + length))
        for child in children:
            lay_out(depth + length, *child)
        end[start : start + length] = [len(end)] * length

    for tree in trees:
        lay_out(0, *tree)
    return Tree(torch.tensor(end), torch.tensor(positions))


def leaf(*shape, dtype=torch.float32, std=1.0, grad=True):
    return (torch.randn(*shape) * std).to(dtype).requires_grad_(grad)


def use_flex_with_gradients(monkeypatch):
    """FlexAttention as torch traces it for a GPU, backward pass included, run without Inductor's kernels."""
    traced = torch.compile(flex._attend, dynamic=False, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(flex, "_compiled", lambda: traced)


def assert_near(actual, expected, tolerance, what="result"):
    assert actual.shape == expected.shape, what
    assert actual.dtype == expected.dtype, what
    error = (actual.double() - expected.double()).norm()
    assert error <= tolerance * expected.double().norm(), f"{what}: off by {error / expected.double().norm():.1e}"


def assert_same_function(actual, expected, inputs, tolerance=TOLERANCE[torch.float32]):
    """Two results agree, and so do their gradients for every input that asks for one."""
    assert_near(actual, expected, tolerance)
    inputs = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    upstream = torch.randn_like(expected)
    gradients = (torch.autograd.grad(result, inputs, upstream) for result in (actual, expected))
    for index, (ours, plain) in enumerate(zip(*gradients, strict=True)):
        assert_near(ours, plain, tolerance, f"gradient {index}")
