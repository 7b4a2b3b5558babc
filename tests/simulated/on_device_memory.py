"""`plan`'s estimate against the tensors of single layers at the widths of real models, on a GPU's code paths in bf16.

What a layer keeps does not depend on its values, so the large products and the Triton kernels are not computed.
With FLA_FOLDER set to a folder that holds flash-linear-attention, its own code runs in place of a stand-in.
"""

import os
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

from runner.check.memory.activations import padding_bytes, token_bytes
from runner.core.pack import build_pack
from runner.models.experts import self_check
from runner.models.fusion import applying
from runner.scoring import flex_check, mixers
from runner_kernels.attention.backends import tree_attention
from scripts.gpu import memory
from scripts.gpu.check import Setting
from scripts.gpu.memory import LAYERS, LoadedLayer, make_rows, save_layer
from tests.kernels.support import forest
from tests.simulated import device
from tests.support.kept import keeping

CUDA = torch.device("cuda", 0)
SDPA = ("hardware=1xa100", "model.attention=sdpa")
# The lengths of the prompt and the completions. The last row's paths repeat too much for a mixer to keep them.
ROWS = {
    "one completion": (30, [34]),
    "two completions": (40, [24, 22]),
    "many completions": (56, [8] * 8),
}


def fused_sdpa(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Keeps what CUDA's memory-efficient kernel keeps, and like it needs a key head for each query head."""
    assert q.shape[:2] == k.shape[:2] == v.shape[:2] and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    if attn_mask is not None:
        assert attn_mask.stride(-1) == 1 and attn_mask.stride(-2) % 8 == 0 and not attn_mask.storage_offset()
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


@pytest.fixture
def without_arithmetic(monkeypatch):
    compute = device._call

    def call(operator, name, arguments, options):
        if name in ("mm", "addmm") and operator._overloadname == "default":
            return arguments[-1].new_zeros(len(arguments[-2]), arguments[-1].shape[1])
        if name == "bmm" and operator._overloadname == "default":
            return arguments[0].new_zeros(*arguments[0].shape[:2], arguments[1].shape[2])
        if name == "linalg_solve_triangular" and operator._overloadname == "default":
            return torch.zeros_like(arguments[1])
        if name == "quantize_4bit":
            blocks = arguments[0].numel() // arguments[1]
            return torch.zeros(arguments[0].numel() // 2, 1, dtype=torch.uint8).view(arguments[3]), torch.ones(blocks)
        if name == "dequantize_4bit" and operator._overloadname == "default":
            return torch.empty(arguments[4], dtype=arguments[5])
        return compute(operator, name, arguments, options)

    monkeypatch.setattr(device, "_call", call)
    monkeypatch.setattr(F, "scaled_dot_product_attention", fused_sdpa)
    for module in (applying, self_check):
        monkeypatch.setattr(module, "self_check", lambda *_: None)
    with device.triton_kernels(compute=False):
        yield


class DeltaRuleStandIn(torch.autograd.Function):
    """Keeps what flash-linear-attention 0.6.2 does: contiguous inputs, their norms, and a square for each chunk."""

    @staticmethod
    def forward(ctx, q, k, v, g, beta):
        copies = [x.clone(memory_format=torch.contiguous_format) for x in (q, k, v, g, beta, beta)]
        norms = [x.new_empty(x.shape[:-1], dtype=torch.float32) for x in (q, k)]
        ctx.save_for_backward(*copies, *norms, v.new_empty(*v.shape[:-1], 64))
        return torch.zeros_like(copies[2])

    @staticmethod
    def backward(ctx, grad):
        return tuple(map(torch.zeros_like, ctx.saved_tensors[:5]))


def stand_in(q, k, v, g, beta, **_):
    return DeltaRuleStandIn.apply(q, k, v, g, beta), None


def real_delta_rule(monkeypatch):
    """The package's own function, with its launches skipped. Installed, it would replace every test's scan."""
    from triton.runtime.jit import KernelInterface

    monkeypatch.syspath_prepend(os.environ["FLA_FOLDER"])
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    return lambda q, k, v, g, beta, **_: chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)


def install_delta_rule(monkeypatch):
    kernel = real_delta_rule(monkeypatch) if "FLA_FOLDER" in os.environ else stand_in
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel)
    monkeypatch.setattr(mixers, "find_spec", lambda package: package == "fla")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda kind: save_layer(tmp_path_factory.mktemp("layer"), *LAYERS[kind]))


@pytest.fixture
def load(folder_of, monkeypatch, without_arithmetic):
    def load(kind, *overrides):
        monkeypatch.setattr(mixers, "find_spec", lambda package: None)
        if kind.endswith(" with kernels"):
            install_delta_rule(monkeypatch)
        return LoadedLayer.load(folder_of(kind.removesuffix(" with kernels")), CUDA, *overrides)

    return load


def kept_bytes(layer, rows):
    with keeping() as kept:
        logps, _ = layer.scorer(build_pack(rows))
    assert logps.requires_grad
    return kept.bytes


def ratio_for_a_further_row(layer, prompt, completions):
    """The difference between two packs leaves out the weights' casts, which the estimate has in another part."""
    two, three = (make_rows(count, prompt, completions) for count in (2, 3))
    estimated = layer.estimated_bytes(three) - layer.estimated_bytes(two)
    return estimated / (kept_bytes(layer, three) - kept_bytes(layer, two))


@pytest.mark.parametrize("adapter", ["lora", "qlora", "none"])
@pytest.mark.parametrize("kind", [*LAYERS, "hybrid with kernels"])
def test_the_estimate_matches_the_kept_tensors(load, kind, adapter):
    layer = load(kind, *SDPA, f"adapter={adapter}")
    ratios = {name: round(ratio_for_a_further_row(layer, *row), 2) for name, row in ROWS.items()}
    assert all(0.9 <= ratio <= 1.3 for ratio in ratios.values()), ratios


def test_the_estimate_of_flex_attention_includes_its_padding(load, monkeypatch):
    monkeypatch.setattr(flex_check, "_run_trial", lambda *_: None)  # it would find that nothing is computed
    layer, rows = load("dense", "hardware=1xa100"), make_rows(1, 100, [30, 30])
    estimate = layer.estimated_bytes(rows) + padding_bytes(layer.config, layer.shape, 160)
    assert 0.9 <= estimate / kept_bytes(layer, rows) <= 1.3 and layer.scorer.flex.is_used


def test_a_scan_that_zero3_cannot_run_again_is_estimated_in_full(load):
    layer = load("hybrid", "hardware=8xa100", "model.attention=sdpa", "hardware.strategy=zero3")
    layer.scorer.per_module_weights = True
    layer.config.hardware.processes = 1
    assert 0.9 <= ratio_for_a_further_row(layer, *ROWS["two completions"]) <= 1.3


@pytest.mark.parametrize("checkpointing", ["false", "true train.recomputed_layers=all"])
@pytest.mark.parametrize("kind", ["hybrid", "hybrid with kernels", "wide-head"])
def test_the_peak_includes_what_the_backward_pass_computes_again(load, kind, checkpointing):
    layer = load(kind, *SDPA, *f"train.gradient_checkpointing={checkpointing}".split())
    peaks, estimates = [], []
    for count in (1, 2):
        rows = make_rows(count, 80, [48, 48])
        layer.scorer.zero_grad()
        with device.measure_memory() as (_, on_device):
            layer.scorer(build_pack(rows))[0].sum().backward()
        tokens, path_load = layer.workload(rows)
        peaks.append(on_device.peak)
        estimates.append(tokens * token_bytes(layer.config, layer.shape, path_load))
    ratio = (estimates[1] - estimates[0]) / (peaks[1] - peaks[0])
    assert 0.9 <= ratio <= 1.3


@pytest.mark.parametrize("checkpointing", ["false", "true train.recomputed_layers=all"])
def test_a_scan_without_its_kernel_runs_twice_and_never_three_times(load, checkpointing):
    layer, calls = load("hybrid", *SDPA, *f"train.gradient_checkpointing={checkpointing}".split()), []
    layer.scorer.mixers[0].norm.register_forward_pre_hook(lambda *_: calls.append(1))
    layer.scorer(build_pack(make_rows(1, 8, [8])))[0].sum().backward()
    assert len(calls) == 2


@pytest.mark.skipif("FLA_FOLDER" not in os.environ, reason="it needs flash-linear-attention in FLA_FOLDER")
def test_the_stand_in_keeps_what_the_real_kernel_keeps(monkeypatch):
    def kept_by(kernel):
        mixed = torch.zeros(1, 128, 64, 128, dtype=torch.bfloat16, device=CUDA, requires_grad=True)
        g, beta = (torch.zeros(1, 128, 32, dtype=dtype, device=CUDA) for dtype in (torch.float32, torch.bfloat16))
        with keeping() as kept:
            out, _ = kernel(*mixed.split([16, 16, 32], 2), g, beta)
        assert out.requires_grad
        return kept.bytes

    assert kept_by(stand_in) == pytest.approx(kept_by(real_delta_rule(monkeypatch)), rel=0.01)


def test_wide_heads_keep_their_keys_once_and_not_for_each_query_head(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", fused_sdpa)
    tree = forest((40, (40,), (300,)))
    qkv = [torch.randn(1, heads, len(tree), 512).cuda().requires_grad_() for heads in (4, 1, 1)]
    with keeping() as kept:
        out = tree_attention(*qkv, tree, scale=0.04)
    assert kept.bytes <= sum(x.nbytes for x in qkv) + out.nbytes / 4


def test_the_gpu_checks_at_small_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", fused_sdpa)
    checks = {check.name: check for check in memory.checks(Setting(CUDA, torch.bfloat16, True, tmp_path))}
    for name in ("attention with heads of 512", "memory of one hybrid layer"):
        passed, figures = checks[name].run()
        assert passed, figures
