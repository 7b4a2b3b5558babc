"""A mixture's experts: their adapter, their 4 bits, and checkpoints that store them in MXFP4 or FP8."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import runner
from runner.check.resolve import resolve
from runner.models.base.loading import CPU, load_base, training_options
from runner.models.start import find_start
from runner.models.trained import TrainedModel
from runner.specs.from_config import policy_spec
from runner_kernels.checks import saved_bytes
from tests.models.test_families import IDS, logits, stored_tensors
from tests.support.cards import run_card
from tests.support.families import FAMILIES
from tests.support.tiny import column, final_weights

WIDE = {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 16}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def base_model(config):
    return load_base(find_start(policy_spec(config)), training_options(policy_spec(config)), CPU)


def test_qlora_takes_a_third_of_the_16_bit_size_as_planned(tiny):
    base = tiny.family("qwen3_moe", **WIDE)
    checked = resolve(tiny.config(f"model.path={base}", "adapter=qlora"), launching=True)
    checked.config.hardware.dtype = "bf16"
    model = base_model(checked.config)
    scales = [weight.quant_state.absmax for weight in model.parameters() if hasattr(weight, "quant_state")]
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *scales))
    assert size <= 0.35 * 2 * sum(map(torch.numel, stored_tensors(base).values()))
    assert checked.memory.shape.weight_bytes(policy_spec(checked.config).quantization, 2, False) == pytest.approx(
        size, rel=1e-6
    )


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4", "nemotron_h"])
def test_gradients_equal_those_of_plain_peft(tiny, name):
    base = tiny.family(name)
    run = tiny.train(f"model.path={base}", "rl_method=sft", "adapter.r=3", "train.warmup=0", "train.max_steps=1")
    plain = PeftModel.from_pretrained(FAMILIES[name].auto_class.from_pretrained(base), run.final)

    def gradients(model):
        adapter = {key: weight.requires_grad_() for key, weight in model.named_parameters() if ".lora_" in key}
        model(input_ids=IDS, use_cache=False).logits.sin().sum().backward()
        return {key: weight.grad for key, weight in adapter.items()}

    ours = TrainedModel.open(run.path, trust_code=False).load()
    torch.testing.assert_close(gradients(ours), gradients(plain), atol=1e-4, rtol=1e-3)


def test_the_backward_pass_keeps_no_copy_of_the_experts(tiny):
    base = tiny.family("qwen3_moe", **WIDE)
    run = tiny.train(f"model.path={base}", "rl_method=sft", "adapter.r=2", "train.max_steps=1")

    def kept(model):
        weights = [weight.requires_grad_(".lora_" in key) for key, weight in model.named_parameters()]
        return saved_bytes(lambda: model(input_ids=IDS[:, :4], use_cache=False), weights)

    experts = sum(weight.nbytes for key, weight in stored_tensors(base).items() if ".experts." in key)
    assert kept(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.final)) > experts
    assert kept(TrainedModel.open(run.path, trust_code=False).load()) < experts / 3


@pytest.mark.parametrize("engine", ["packed", pytest.param("trl", marks=pytest.mark.full)])
def test_a_continued_adapter_is_its_own_reference_beside_shared_experts(tiny, engine):
    common = (f"model.path={tiny.family('glm4_moe')}", "adapter=qlora", "train.warmup=0", "train.max_steps=1")
    earlier = tiny.train(*common, "rl_method=sft", "train.lr=0.05")
    run = tiny.train(*common, "rl_method=dpo", f"engine={engine}", f"init_from={earlier.path}")
    assert column(run, "loss") == pytest.approx([0.693147], abs=1e-5)
    assert final_weights(run).keys() == final_weights(earlier).keys()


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
    stored = dict(weights)
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        scales = 2.0 ** -torch.randint(1, 4, [size // 16 for size in weights[key].shape])
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        stored |= {key: (weights[key] / spread).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        weights[key] = stored[key].float() * spread
    return stored, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}


@pytest.mark.parametrize(
    "adapter", [pytest.param(name, marks=pytest.mark.full) for name in ("lora", "none")] + ["qlora"]
)
@pytest.mark.parametrize(("name", "store"), [("gpt_oss", as_mxfp4), ("qwen3_moe", as_fp8)])
def test_a_serving_format_trains_as_its_dequantized_twin(tiny, tmp_path, name, store, adapter):
    packed, twin = (shutil.copytree(tiny.family(name), tmp_path / folder) for folder in ("packed", "twin"))
    weights = load_file(tiny.family(name) / "model.safetensors")
    torch.manual_seed(0)
    stored, settings = store(weights)
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    save_file(weights, twin / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))

    runs = [tiny.train(f"model.path={base}", f"adapter={adapter}", "rl_method=sft") for base in (packed, twin)]
    assert column(runs[0], "loss") == pytest.approx(column(runs[1], "loss"), abs=1e-5)
    runner.export(runs[0].path, tmp_path / "out", dtype="fp32")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not hasattr(exported.config, "quantization_config")
    expected = logits(TrainedModel.open(runs[1].path, trust_code=False).load())
    for model in (exported, run_card(runs[0].final)["model"]):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["packed", pytest.param("trl", marks=pytest.mark.external)])
def test_a_multimodal_mixture_in_4_bits_shards(tiny, engine):
    common = (f"model.path={tiny.family('qwen3_5_moe')}", "adapter=qlora", "rl_method=dpo", f"engine={engine}")
    common += ("train.warmup=0", "train.gradient_checkpointing=true")
    alone, sharded = tiny.train(*common), tiny.train(*common, "hardware=2xcpu", "hardware.strategy=fsdp")
    for key in ("loss", "grad_norm"):
        assert column(sharded, key) == pytest.approx(column(alone, key), rel=1e-3)
    assert final_weights(sharded).keys() == final_weights(alone).keys()
