"""The kernels in C, at every vector width, against PyTorch."""

import pytest
import torch

from runner.config.sections.hardware import KernelsConfig
from runner.core.errors import Refusal
from runner.models.fusion.applying import apply_kernels
from runner.specs.from_config import kernels_spec
from runner_kernels import native, products
from runner_kernels.attention.backends import tree_attention
from runner_kernels.attention.tree import attention_reference
from runner_kernels.gated import gated, gated_reference
from runner_kernels.rms_norm import rms_norm, rms_norm_reference
from tests.kernels.support import assert_near, assert_same_function, forest, leaf
from tests.support.tiny import make_model

PAIRS = [(150, (41,), (70,)), (17, (1,), (9,))]


@pytest.fixture(params=[4, 8, 16])
def lanes(request, monkeypatch, fresh_state):
    """The compiler splits a vector that is wider than this CPU's."""
    built = native.build(request.param)
    monkeypatch.setattr(native, "LANES", request.param)
    monkeypatch.setattr(native, "library", lambda: built)
    native.set_enabled(True)


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def qkv_of(tree, heads, key_heads, width, value_width, std=1.0):
    shapes = ((heads, width), (key_heads, width), (key_heads, value_width))
    return [leaf(1, len(tree), *shape, std=std).transpose(1, 2) for shape in shapes]


@pytest.mark.parametrize("shape", [(9, 3, 64, 64), (7, 1, 80, 20), (50, 1, 4, 4), (2, 2, 512, 512)], ids=str)
def test_attention(lanes, threads, shape):
    tree = forest(*PAIRS)
    qkv, settings = qkv_of(tree, *shape), {"scale": shape[2] ** -0.5, "window": 100}
    out = tree_attention(*qkv, tree, **settings)
    assert "_Attention" in str([out.grad_fn, *out.grad_fn.next_functions])
    assert_same_function(out, attention_reference(*qkv, tree, **settings), qkv, 2e-6)


def test_attention_repeats_to_the_last_bit_with_and_without_gradients(threads):
    native.set_enabled(True)
    tree = forest(*PAIRS)
    qkv = qkv_of(tree, 4, 2, 16, 16)
    first, second = (tree_attention(*qkv, tree, scale=0.3) for _ in range(2))
    with torch.no_grad():
        assert torch.equal(first, tree_attention(*qkv, tree, scale=0.3))
    assert all(map(torch.equal, *(torch.autograd.grad(out.square().sum(), qkv) for out in (first, second))))


def test_attention_with_scores_in_the_thousands_and_with_nan(lanes):
    tree = forest(*PAIRS)
    qkv = qkv_of(tree, 2, 1, 16, 16, std=20)
    assert_same_function(tree_attention(*qkv, tree, scale=1.0), attention_reference(*qkv, tree, scale=1.0), qkv, 2e-3)
    with torch.no_grad():
        qkv[1][0, 0, 149, 0] = torch.nan
        is_nan = tree_attention(*qkv, tree, scale=1.0).isnan().flatten(2).all(2)[0]
    assert is_nan.nonzero()[:, 0].tolist() == list(range(149, 261))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated(lanes, threads, activation):
    inputs = leaf(131, 2, 301, std=4).unbind(1)
    assert_same_function(gated(*inputs, activation), gated_reference(*inputs, activation), inputs, 1e-6)
    extremes = torch.tensor([[-1e6, -300.0, -20.0, -0.0, 20.0, 300.0, 1e6, torch.inf, torch.nan]])
    expected = gated_reference(extremes.double(), 1.0, activation).float()
    torch.testing.assert_close(gated(extremes, torch.ones(1, 9), activation), expected, equal_nan=True)


@pytest.mark.parametrize("unit_offset", [False, True])
@pytest.mark.parametrize("shape", [(1, 70, 573), (2, 3, 5, 16), (4, 3)], ids=str)
def test_rms_norm(lanes, threads, shape, unit_offset):
    inputs = leaf(*shape, std=0.1).transpose(0, -2), leaf(shape[-1], grad=False)
    ours, plain = (norm(*inputs, 1e-3, unit_offset=unit_offset) for norm in (rms_norm, rms_norm_reference))
    assert_same_function(ours, plain, inputs, 2e-6)
    assert_near(ours, plain, 5e-7)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "cc -fno-such-option"])
def test_without_a_compiler_the_run_says_so_or_is_refused(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(native, "library", lambda: native.build(native.LANES))
    place = {"device": torch.device("cpu"), "dtype": torch.float32}
    summary = apply_kernels(make_model(), kernels_spec(KernelsConfig()), **place).summary
    assert "native (it needs a C compiler" in summary and "no-such" in summary
    assert not native.supports(torch.ones(1))
    assert (
        "native"
        in apply_kernels(make_model(), kernels_spec(KernelsConfig(all="on", lora="off", onednn="off")), **place).off
    )
    with pytest.raises(Refusal, match="native=off"):
        apply_kernels(make_model(), kernels_spec(KernelsConfig(native="on")), **place)


@pytest.mark.parametrize(("rows", "width", "rank"), [(1, 16, 16), (203, 80, 48), (67, 64, 8)])
def test_low_rank(lanes, threads, rows, width, rank):
    x, factor, low = torch.randn(rows, width), torch.randn(rank, width).T, torch.randn(rows, 2 * rank)[:, rank:]
    expected = x @ factor, low.T @ x
    for wanted in ((factor, low), (factor, None), (None, low)):
        for given, ours, plain in zip(wanted, products.low_rank(x, *wanted), expected, strict=True):
            assert ours is None if given is None else assert_near(ours, plain, 1e-6) is None
