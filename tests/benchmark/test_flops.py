"""The counter of FLOPs, against counts that are worked out by hand."""

import pytest
import torch
import torch.nn.functional as F

from runner_kernels import native, onednn, products
from runner_kernels.attention.backends import tree_attention
from runner_kernels.attention.tree import Tree
from scripts.benchmark.flops import Flops, Uncountable, count_flops

ROWS, INPUTS, OUTPUTS = 200, 64, 32
PRODUCT = 2 * ROWS * INPUTS * OUTPUTS


def counted(function):
    with count_flops() as flops:
        function()
    return flops


@pytest.fixture
def cpu_kernels(monkeypatch):
    monkeypatch.setattr(native, "_enabled", True)
    monkeypatch.setattr(onednn, "_enabled", onednn.is_available())


def test_each_form_of_a_product_counts_the_same(cpu_kernels):
    x, weight, out = torch.randn(ROWS, INPUTS), torch.randn(OUTPUTS, INPUTS), torch.randn(ROWS, OUTPUTS)
    forms = {
        "linear": lambda: F.linear(x, weight, out[0]),
        "in place": lambda: out.addmm_(x, weight.T),
        "into a buffer": lambda: torch.mm(x, weight.T, out=out),
        "batched, in place": lambda: out[None].baddbmm_(x[None], weight.T[None]),
        "einsum under inference mode": torch.inference_mode()(lambda: torch.einsum("ri,oi->ro", x, weight)),
        "oneDNN forward": lambda: products.linear(x, weight),
        "oneDNN backward": lambda: products.matmul(out, weight),
        "oneDNN weight gradient": lambda: products.weight_gradient(out, x),
        "the adapter's kernel in C": lambda: products.low_rank(x, weight.T, None),
    }
    assert {name: counted(form).products for name, form in forms.items()} == dict.fromkeys(forms, PRODUCT)


def test_a_grouped_product_and_its_two_gradients():
    x = torch.randn(ROWS, INPUTS, requires_grad=True)
    weights = torch.randn(3, INPUTS, OUTPUTS, requires_grad=True)
    ends = torch.tensor([8, 8, ROWS], dtype=torch.int32)
    flops = counted(lambda: F.grouped_mm(x, weights, offs=ends).backward(torch.ones(ROWS, OUTPUTS)))
    assert flops == Flops(products=3 * PRODUCT)


def test_quantized_layers_count_as_dense_ones():
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    x = torch.randn(ROWS, INPUTS, requires_grad=True)
    for layer in (Linear4bit(INPUTS, OUTPUTS, bias=False), Linear8bitLt(INPUTS, OUTPUTS, False, False)):
        layer = layer.requires_grad_(False).to("cpu")
        assert counted(lambda layer=layer: layer(x).sum().backward()) == Flops(products=2 * PRODUCT)


def test_attention_counts_the_keys_that_each_query_sees(cpu_kernels):
    q = torch.randn(1, 4, 7, 16, requires_grad=True)
    k = v = torch.randn(1, 2, 7, 16)
    per_score = 3 * 4 * 4 * 16  # forward and backward, 4 heads, two products of 16 multiply-adds

    def sdpa(**settings):
        return counted(lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **settings).sum().backward())

    assert sdpa() == Flops(attention=49 * per_score)
    assert sdpa(is_causal=True) == sdpa(attn_mask=torch.ones(7, 7).tril().bool()) == Flops(attention=28 * per_score)

    # A prompt of 3 tokens with two answers of 2, forward only.
    tree = Tree(torch.tensor([7, 7, 7, 5, 5, 7, 7]), torch.tensor([0, 1, 2, 3, 4, 3, 4]))
    flops = counted(lambda: tree_attention(q, k, v, tree, scale=1.0))
    assert flops == Flops(attention=(1 + 2 + 3 + 4 + 5 + 4 + 5) * per_score // 3)


def test_a_product_without_a_formula_is_an_error():
    with pytest.raises(Uncountable, match="addbmm"):
        counted(lambda: torch.addbmm(torch.ones(2, 2), torch.ones(3, 2, 2), torch.ones(3, 2, 2)))


def test_a_product_on_another_device_is_an_error():
    """There, others beside it may run in kernels that PyTorch does not see."""
    x = torch.ones(2, 2, device="meta")
    with pytest.raises(Uncountable, match="Count on a CPU"):
        counted(lambda: x @ x)
