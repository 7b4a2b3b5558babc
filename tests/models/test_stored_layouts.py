"""MXFP4 and FP8 as real checkpoints lay them out, and quantizing in pieces."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Mxfp4Config

from runner.models.base import pieces
from runner.models.base.dequantizing import dequantized_checkpoint
from runner.models.base.loading import CPU
from tests.models.test_experts import base_model
from tests.support.stored_formats import FP4, as_mxfp4, assert_same_bytes, store_with_twin

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "SMALLEST_PIECE", 200)


def read(stored, block=None):
    state = dequantized_checkpoint(stored, block, torch.float32, CPU, None)
    return {key: weight[...] for key, weight in state.items()}


@pytest.mark.parametrize(
    ("shape", "grid", "block", "declared", "scale_key"),
    [
        pytest.param((32, 48), (2, 3), (16, 16), [16, 16], "w.weight_scale_inv", id="Qwen"),
        pytest.param((3, 32, 48), (3, 2, 3), (16, 16), [16, 16], "w.weight_scale_inv", id="Qwen's stacks"),
        pytest.param((72, 32), (5, 2), (16, 16), [16, 16], "w.weight_scale_inv", id="DeepSeek-V3's short last block"),
        pytest.param((24, 40), (2, 3), (16, 16), [16, 16], "w.weight_scale_inv", id="short blocks that look even"),
        pytest.param((32, 48), (), (32, 48), None, "w.weight_scale_inv", id="Mistral"),
        pytest.param((32, 48), (1,), (32, 48), None, "w.qscale_weight", id="Mistral's own names"),
        pytest.param((3, 32, 48), (3, 1, 1), (32, 48), None, "w.weight_scale_inv", id="Mistral's stacks"),
        pytest.param((32, 48), (32, 1), (1, 48), None, "w.weight_scale", id="by row"),
    ],
)
def test_fp8_layouts(shape, grid, block, declared, scale_key):
    codes, scales = torch.randn(shape).to(FP8), torch.rand(grid).bfloat16()
    rows, columns = (torch.arange(size) // side for size, side in zip(shape[-2:], block, strict=True))
    expected = codes.float() * torch.atleast_2d(scales).float()[..., rows[:, None], columns]
    found = read({"w.weight": codes, scale_key: scales, "w.activation_scale": torch.ones(())}, declared)
    torch.testing.assert_close(found, {"w.weight": expected}, rtol=0, atol=0)


def test_deepseek_v4s_experts_in_fp4():
    codes, exponents = torch.randint(256, (16, 32), dtype=torch.uint8), torch.randint(-3, 3, (16, 2))
    values = FP4[torch.stack([codes & 15, codes >> 4], -1).long()].flatten(1)
    scales = 2.0**exponents
    found = read({"w1.weight": codes.view(torch.int8), "w1.scale": scales.to(torch.float8_e8m0fnu)}, [128, 128])
    torch.testing.assert_close(found, {"w1.weight": values * scales.repeat_interleave(32, 1)}, rtol=0, atol=0)


def test_an_embeddings_shards_share_a_scale():
    shards = {f"table.shard_{index}.weight": torch.randn(4, 8).to(FP8) for index in range(2)}
    found = read(shards | {"table.weight_scale": torch.tensor([0.5])})
    torch.testing.assert_close(found, {key: shard.float() / 2 for key, shard in shards.items()})


def test_nvfp4_experts_are_left_to_their_models_own_conversion():
    stored = {"w2_weight": torch.ones(2, 4, 8, dtype=torch.uint8), "w2_weight_scale": torch.ones(2, 4, 1).to(FP8)}
    assert {key: tensor.dtype for key, tensor in read(stored).items()} == {
        "w2_weight": torch.uint8,
        "w2_weight_scale": FP8,
    }


def test_mxfp4_in_shards_loads_as_transformers_dequantizes_it(tiny, tmp_path):
    """As in gpt-oss, a stack's blocks and its scales may be in different files."""
    packed, _ = store_with_twin(tiny.family("gpt_oss"), tmp_path, as_mxfp4)
    stored = load_file(packed / "model.safetensors")
    files = {key: f"model-0000{int(key.endswith('_scales'))}-of-00001.safetensors" for key in stored}
    for file in set(files.values()):
        save_file({key: stored[key] for key in stored if files[key] == file}, packed / file, {"format": "pt"})
    (packed / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (packed / "model.safetensors").unlink()

    expected = AutoModelForCausalLM.from_pretrained(
        packed, quantization_config=Mxfp4Config(dequantize=True), dtype=torch.float32, use_kernels=False
    )
    assert_same_bytes(base_model(tiny.config(f"model.path={packed}")), expected)


@pytest.mark.parametrize(("family", "kind", "double"), [("llama", "nf4", True), ("gpt2", "fp4", False)])
def test_pieces_quantize_to_the_bytes_of_plain_transformers(tiny, family, kind, double):
    path = tiny.model(family)
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double)
    expected = AutoModelForCausalLM.from_pretrained(path, quantization_config=settings, device_map="cpu")
    overrides = ("adapter=qlora", f"adapter.quantization={kind}", f"adapter.double_quant={double}")
    assert_same_bytes(base_model(tiny.config(f"model.path={path}", *overrides)), expected)
