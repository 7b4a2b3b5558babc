"""Rewrites a tiny model as the hub stores large ones: in bf16, MXFP4 or FP8. Also the bytes of a quantized model."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_mxfp4(weights):
    """Random blocks in place of the experts. Returns the stored tensors, and gives `weights` their values."""
    stored = dict(weights)
    for key in [key for key in weights if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 124, blocks.shape[:-1], dtype=torch.uint8)
        values = FP4[torch.stack([blocks & 15, blocks >> 4], -1).long()].flatten(-2)
        weights[key] = (values * 2.0 ** (scales[..., None] - 127.0)).flatten(-2).mT.contiguous()
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    return stored, {"quant_method": "mxfp4"}


def as_fp8(weights):
    """The same for every projection, with a scale for each block of 16 by 16."""
    stored = dict(weights)
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        scales = 2.0 ** -torch.randint(1, 4, [size // 16 for size in weights[key].shape])
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        stored |= {key: (weights[key] / spread).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        weights[key] = stored[key].float() * spread
    return stored, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}


def as_bf16(weights):
    return dict(weights), None


def store_with_twin(source, folder, store, dtype=torch.float32):
    """Returns two copies of the model in `source`: one as `store` has it, and one with the same values in `dtype`."""
    packed, twin = (shutil.copytree(source, folder / name) for name in ("packed", "twin"))
    weights = {key: weight.to(dtype) for key, weight in load_file(source / "model.safetensors").items()}
    torch.manual_seed(0)
    stored, settings = store(weights)
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    save_file({key: weight.to(dtype) for key, weight in weights.items()}, twin / "model.safetensors", {"format": "pt"})

    config = json.loads((source / "config.json").read_text()) | {"dtype": str(dtype).removeprefix("torch.")}
    (twin / "config.json").write_text(json.dumps(config))
    if settings:
        config["quantization_config"] = settings
    (packed / "config.json").write_text(json.dumps(config))
    return packed, twin


def assert_same_bytes(model, expected):
    """Both models hold the same tensors, bit for bit, with the scales of their quantized layers."""
    found, wanted = model.state_dict(), expected.state_dict()
    assert found.keys() == wanted.keys(), found.keys() ^ wanted.keys()
    for key, tensor in found.items():
        assert (tensor.dtype, tensor.shape) == (wanted[key].dtype, wanted[key].shape), key
        assert torch.equal(*(one.cpu().flatten().view(torch.uint8) for one in (tensor, wanted[key]))), key
