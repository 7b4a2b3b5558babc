"""A mixture's experts: their adapter, their 4 bits, and checkpoints that store them in MXFP4 or FP8."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import runner
from runner.check.resolve import resolve
from runner.core.errors import Refusal
from runner.models.base.architecture import empty_model
from runner.models.base.loading import CPU, load_base, training_options
from runner.models.experts import registration
from runner.models.experts.stacks import stack_names
from runner.models.saving.writing import with_towers
from runner.models.shape import preset_config
from runner.models.start import find_start
from runner.models.trained import TrainedModel
from runner.specs.from_config import policy_spec
from runner_kernels.checks import saved_bytes
from tests.models.test_families import IDS, logits, stored_tensors
from tests.support.cards import run_card
from tests.support.families import FAMILIES
from tests.support.stored_formats import as_fp8, as_mxfp4, assert_same_bytes, store_with_twin
from tests.support.tiny import column, final_weights

WIDE = {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 16}


def base_model(config):
    return load_base(find_start(policy_spec(config)), training_options(policy_spec(config)), CPU)


@pytest.mark.parametrize(
    "path", ["Qwen/Qwen3-30B-A3B", "Qwen/Qwen3.5-35B-A3B", "google/gemma-4-26B-A4B-it", "openai/gpt-oss-20b"]
)
def test_each_family_of_the_presets_is_given_the_grouped_products(path):
    model = empty_model(AutoConfig.for_model(**preset_config(path)))
    registration.register_experts_forward(model)
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    assert experts and all(map(stack_names, experts))
    assert {module.config._experts_implementation for module in experts} == {registration.IMPLEMENTATION}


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


@pytest.mark.parametrize(
    "adapter", [pytest.param(name, marks=pytest.mark.full) for name in ("lora", "none")] + ["qlora"]
)
@pytest.mark.parametrize(("name", "store"), [("gpt_oss", as_mxfp4), ("qwen3_moe", as_fp8)])
def test_a_serving_format_trains_as_its_dequantized_twin(tiny, tmp_path, name, store, adapter):
    packed, twin = store_with_twin(tiny.family(name), tmp_path, store)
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


@pytest.mark.full
def test_a_serving_format_shards(tiny, tmp_path):
    """The second process builds the model without reading it, and has to arrive at the same shapes."""
    packed, twin = store_with_twin(tiny.family("gpt_oss"), tmp_path, as_mxfp4)
    common = ("adapter=qlora", "rl_method=sft")
    alone = tiny.train(f"model.path={twin}", *common)
    sharded = tiny.train(f"model.path={packed}", *common, "hardware=2xcpu", "hardware.strategy=fsdp")
    assert column(sharded, "loss") == pytest.approx(column(alone, "loss"), rel=1e-4)


@pytest.mark.parametrize("suffix", ["_scale", "_scale_inv"])
def test_fp8_scales_are_found_under_either_name_and_are_not_optional(tiny, tmp_path, suffix):
    def renamed(weights):
        stored, settings = as_fp8(weights)
        return {key.replace("_scale_inv", suffix): tensor for key, tensor in stored.items()}, settings

    packed, twin = store_with_twin(tiny.family("llama"), tmp_path, renamed)
    assert_same_bytes(*(base_model(tiny.config(f"model.path={path}")) for path in (packed, twin)))

    stored = load_file(packed / "model.safetensors")
    del stored[f"model.layers.1.mlp.up_proj.weight{suffix}"]
    save_file({key: tensor.clone() for key, tensor in stored.items()}, packed / "model.safetensors", {"format": "pt"})
    with pytest.raises(Refusal, match=r"up_proj.weight is quantized, and its scales were not found"):
        base_model(tiny.config(f"model.path={packed}"))


def test_a_multimodal_model_in_fp8_is_saved_with_its_towers(tiny, tmp_path):
    packed, twin = store_with_twin(tiny.family("mistral3"), tmp_path, as_fp8)
    saved = [with_towers(base_model(tiny.config(f"model.path={path}"))) for path in (packed, twin)]
    assert_same_bytes(*saved)
