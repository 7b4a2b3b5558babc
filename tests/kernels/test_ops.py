"""Each kernel against plain PyTorch. test_triton.py runs this file again in Triton's interpreter."""

import os

import pytest
import torch
import torch.nn.functional as F

from runner_kernels import logprob, products
from runner_kernels.checks import saved_bytes, self_check
from runner_kernels.dispatch import decoding
from runner_kernels.gated import gated, gated_reference
from runner_kernels.logprob import linear_logprob
from runner_kernels.projection import Projection, gated_project, project, project_reference
from runner_kernels.rms_norm import rms_norm, rms_norm_reference
from runner_kernels.rope import rope, rope_reference
from tests.kernels.support import TOLERANCE, assert_near, assert_same_function, leaf

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
every_dtype = pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)


def plain_logprob(hidden, weight, bias, targets, scale=1.0, softcap=None, temperature=1.0):
    logits = F.linear(hidden, weight, bias).float() * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return -F.cross_entropy(logits / temperature, targets, reduction="none")


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(logprob, "CPU_TILE", 1)
    monkeypatch.setattr(logprob, "REFERENCE_ROWS", 7)


def head(trains, dtype=FP32, rows=19):
    targets = torch.cat([torch.tensor([0, 255, 256, 600]), torch.randint(601, (rows,))])[:rows]
    weight, bias = (
        leaf(601, 23, dtype=dtype, std=0.3, grad="weight" in trains),
        leaf(601, dtype=dtype, grad="bias" in trains),
    )
    return leaf(rows, 23, dtype=dtype, grad="hidden" in trains), weight, bias, targets


@pytest.mark.parametrize("trains", ["hidden", "hidden weight bias", "bias"])
@pytest.mark.parametrize(
    "settings", [{}, {"scale": 0.5, "temperature": 0.7}, {"scale": 2, "softcap": 3, "temperature": 2}]
)
def test_logprob(either_matmul, small_tiles, trains, settings):
    inputs = head(trains)
    for fused in (True, False):
        assert_same_function(
            linear_logprob(*inputs, fused=fused, **settings), plain_logprob(*inputs, **settings), inputs
        )


@pytest.mark.parametrize("trains", ["hidden", "hidden weight"])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_logprob_under_autocast(small_tiles, trains, dtype):
    hidden, weight, _, targets = inputs = head(trains)
    with torch.autocast("cpu", dtype):
        ours, plain = linear_logprob(hidden, weight, None, targets), plain_logprob(hidden, weight, None, targets)
    assert_near(ours, plain, 1e-5)
    assert_same_function(ours, plain, inputs, TOLERANCE[dtype])


def test_logprob_gradient_survives_a_confident_prediction_in_bf16():
    weight, targets = F.normalize(torch.randn(300, 64)).to(BF16), torch.arange(5)
    hidden = (weight[targets] * 14).requires_grad_()
    ours, plain = linear_logprob(hidden, weight, None, targets), plain_logprob(hidden, weight, None, targets)
    assert plain.min() > -0.005
    assert_near(*(torch.autograd.grad(result.sum(), hidden)[0] for result in (ours, plain)), 0.03)


def test_logprob_with_huge_logits_and_a_banned_tile(small_tiles):
    hidden, weight, bias, targets = head("hidden")
    bias[256:512] = -torch.inf
    inputs = (hidden * 100, weight, bias, targets % 256)
    assert_near(linear_logprob(*inputs), plain_logprob(*inputs), 1e-5)


def test_logprob_of_no_rows_still_reaches_the_weights():
    hidden, weight, bias, targets = head("hidden weight", rows=0)
    result = linear_logprob(hidden, weight, bias, targets)
    result.sum().backward()
    assert result.shape == (0,) and result.dtype == FP32 and not weight.grad.any()


def test_a_frozen_head_keeps_one_hidden_state_and_does_no_product_in_backward(monkeypatch):
    inputs = head("hidden")
    assert saved_bytes(lambda: linear_logprob(*inputs)) == inputs[0].nbytes
    result = linear_logprob(*inputs)
    for product in ("matmul", "weight_gradient"):
        monkeypatch.delattr(products, product)
    with torch.no_grad():
        assert torch.equal(linear_logprob(*inputs), result)
    monkeypatch.delattr(products, "linear")
    result.sum().backward()


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(FP32, FP32), (FP16, FP16), (BF16, BF16), (BF16, FP32)], ids=str)
@pytest.mark.parametrize("unit_offset", [False, True])
@pytest.mark.parametrize(("shape", "trains"), [((1, 37, 53), True), ((2, 3, 5, 16), False), ((3, 1100), True)])
def test_rms_norm(dtype, weight_dtype, unit_offset, shape, trains):
    inputs = leaf(*shape, dtype=dtype, std=0.1).transpose(0, -2), leaf(shape[-1], dtype=weight_dtype, grad=trains)
    ours, plain = (norm(*inputs, 1e-3, unit_offset=unit_offset) for norm in (rms_norm, rms_norm_reference))
    assert_same_function(ours, plain, inputs, TOLERANCE[dtype])


def test_rms_norm_with_a_zero_gain():
    x, weight = leaf(4, 9), torch.arange(9.0).requires_grad_()
    assert_same_function(rms_norm(x, weight, 1e-6), F.rms_norm(x, [9], weight, 1e-6), (x, weight))


@pytest.mark.parametrize(("dtype", "table_dtype"), [(FP32, FP32), (FP16, FP16), (BF16, BF16), (BF16, FP32)], ids=str)
@pytest.mark.parametrize(("batch", "table_batch", "heads", "width"), [(1, 1, 3, 14), (2, 1, 19, 14), (2, 2, 1, 6)])
def test_rope(dtype, table_dtype, batch, table_batch, heads, width):
    x = leaf(batch, 5, heads + 1, 14, dtype=dtype).transpose(1, 2)[:, 1:]
    cos, sin = leaf(2, table_batch, 5, width, dtype=table_dtype, grad=False)
    assert_same_function(rope(x, cos, sin), rope_reference(x, cos, sin), [x], TOLERANCE[dtype])


def test_only_decoding_may_round_differently_from_training():
    x, weight, angles = leaf(2, 3, 5, 16), leaf(16), torch.randn(2, 5, 16)

    def both():
        return torch.stack([rms_norm(x, weight, 1e-6), rope(x, angles.cos(), angles.sin())]).detach()

    trained = both()
    with torch.no_grad():
        assert torch.equal(both(), trained)
    with decoding():
        torch.testing.assert_close(both(), trained)


def test_rope_with_learned_frequencies():
    inputs = leaf(1, 2, 5, 8), leaf(1, 5, 8), leaf(1, 5, 8)
    assert_same_function(rope(*inputs), rope_reference(*inputs), inputs)


@every_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated(dtype, activation):
    inputs = leaf(2, 3, 77, dtype=dtype, std=8), leaf(2, 3, 77, dtype=dtype)
    assert_same_function(gated(*inputs, activation), gated_reference(*inputs, activation), inputs, TOLERANCE[dtype])


def layer(inputs, outputs, rank=0, dtype=FP32, trains_base=False, bias=False):
    weight = leaf(outputs, inputs, dtype=dtype, std=0.2, grad=trains_base)
    lora = (leaf(rank, inputs, std=0.2), leaf(outputs, rank, std=0.2)) if rank else (None, None)
    return Projection(weight, leaf(outputs, dtype=dtype, grad=trains_base) if bias else None, None, *lora, scaling=1.5)


def tensors(*layers):
    return [tensor for one in layers for tensor in (one.weight, one.bias, one.lora_a, one.lora_b)]


@every_dtype
@pytest.mark.parametrize(("shape", "input_trains"), [((1, 37), True), ((3, 1), True), ((18,), False)])
def test_projections_that_share_an_input(either_matmul, dtype, shape, input_trains):
    x = leaf(*shape, 29, dtype=dtype, grad=input_trains)
    layers = [layer(29, 17, 3, dtype, bias=True), layer(29, 5, 0, dtype, True, True), layer(29, 40, 1, dtype)]
    ours, plain = torch.cat(project(x, layers), -1), torch.cat([project_reference(x, one) for one in layers], -1)
    assert_same_function(ours, plain, [x, *tensors(*layers)], TOLERANCE[dtype])


def test_projection_under_autocast_with_an_unused_and_an_edited_output():
    x, layers = leaf(1, 20, 29), [layer(29, 17, 3), layer(29, 17, 3)]
    with torch.autocast("cpu", BF16):
        ours, plain = project(x, layers)[0].mul_(2), project_reference(x, layers[0]) * 2
    assert_same_function(ours, plain, [x, *tensors(layers[0])], TOLERANCE[BF16])


@every_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize(("rows", "width", "rank"), [(17, 45, 4), (2, 1031, 0)])
def test_gated_projection(either_matmul, dtype, activation, rows, width, rank):
    both, down = leaf(1, rows, 2 * width, dtype=dtype, std=3), layer(width, 11, rank, dtype, trains_base=not rank)
    ours = gated_project(*both.chunk(2, -1), activation, down)
    plain = project_reference(gated_reference(*both.chunk(2, -1), activation), down)
    assert_same_function(ours, plain, [both, *tensors(down)], TOLERANCE[dtype])


def test_projections_keep_only_their_input_its_low_rank_image_and_the_scaled_adapter():
    gate, up, frozen, adapted = leaf(20, 32), leaf(20, 32), layer(32, 8), layer(32, 8, 2)
    weights = [tensor for tensor in tensors(frozen, adapted) if tensor is not None]
    scaled_a = adapted.lora_a.numel()
    assert saved_bytes(lambda: project(gate, [frozen]), weights) == 0
    assert saved_bytes(lambda: project(gate, [adapted, adapted]), weights) == (20 * (32 + 2 + 2) + 2 * scaled_a) * 4
    assert saved_bytes(lambda: gated_project(gate, up, "silu", adapted), weights) == (20 * (32 + 32 + 2) + scaled_a) * 4


def test_projections_of_no_rows(either_matmul):
    x, down = leaf(1, 0, 8), layer(8, 4, 2)
    out = gated_project(rms_norm(x, leaf(8), 1e-6), x, "silu", down)
    out.sum().backward()
    assert out.shape == (1, 0, 4) and not down.lora_a.grad.any()


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="only the interpreter runs Triton on a CPU")
@pytest.mark.parametrize(
    ("kernel", "module", "name"),
    [
        ("head", "logprob", "exponentiate_kernel"),
        ("swiglu", "gated", "forward_kernel"),
        ("swiglu", "gated", "backward_kernel"),
        ("rms_norm", "rms_norm", "forward_kernel"),
        ("rms_norm", "rms_norm", "backward_kernel"),
        ("rope", "rope", "rotate_kernel"),
    ],
)
def test_the_interpreter_reaches_each_triton_kernel(monkeypatch, kernel, module, name):
    monkeypatch.delattr(f"runner_kernels.triton_ops.{module}.{name}")
    assert name in self_check(kernel, torch.device("cpu"), FP32)


@pytest.mark.parametrize("rows", [3, 8, 191, 192])
def test_a_product_on_onednn_is_the_same_for_few_and_many_rows(monkeypatch, rows):
    monkeypatch.setattr("runner_kernels.onednn._enabled", True)
    x, weight, bias = torch.randn(rows, 37), torch.randn(53, 37), torch.randn(53)
    torch.testing.assert_close(products.linear(x, weight, bias), x @ weight.T + bias)
