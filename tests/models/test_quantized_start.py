"""A run on a quantized base is continued and exported as the model that it trained."""

import shutil

import pytest
import torch
import transformers
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import runner
from runner.check.resolve import resolve
from runner.core.errors import Refusal
from runner.models.base.quantization import disable_eval_shortcuts
from runner.models.trained import TrainedModel
from tests.models.test_outside_adapters import STANDING_STILL, assert_computes, full, logits
from tests.support.tiny import column, final_weights

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
INT8 = {"load_in_8bit": True, "llm_int8_threshold": 0.0}


def quantized(base, settings):
    model = AutoModelForCausalLM.from_pretrained(
        base, device_map="cpu", quantization_config=BitsAndBytesConfig(**settings)
    )
    disable_eval_shortcuts(model)
    return model


def opened(path):
    return TrainedModel.open(path, trust_code=False)


@pytest.fixture(scope="module")
def qlora(tiny):
    return tiny.train("rl_method=sft", "adapter=qlora", "train.lr=0.02")


@pytest.mark.parametrize(
    ("earlier", "settings", "later"),
    [
        ("adapter=qlora", NF4, "adapter=none"),
        ("adapter=qlora adapter.double_quant=true", NF4 | {"bnb_4bit_use_double_quant": True}, "adapter=lora"),
        full("adapter=qlora adapter.quantization=fp4", {"load_in_4bit": True}, "adapter=qlora"),
        full("adapter=qlora", NF4, "adapter=none engine=trl"),
        pytest.param(
            *("adapter=qlora", NF4, "adapter=none hardware=2xcpu hardware.strategy=fsdp"),
            marks=[pytest.mark.full, pytest.mark.external],
        ),
        full("adapter=lora8bit", INT8, "adapter=none"),
        full("adapter=lora8bit", INT8, "adapter=lora engine=trl"),
    ],
    ids=str,
)
def test_a_continued_run_starts_at_the_trained_model(tiny, earlier, settings, later):
    first = tiny.train("rl_method=sft", "train.lr=0.02", *earlier.split())
    expected = logits(PeftModel.from_pretrained(quantized(tiny.model(), settings), first.final))
    unquantized = logits(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny.model()), first.final))
    assert not torch.allclose(expected, unquantized, atol=0.005)
    second = tiny.train(f"init_from={first.path}", *later.split(), *STANDING_STILL)
    assert column(second, "loss") == pytest.approx([torch.tensor(2.0).log().item()], abs=1e-5)
    assert_computes(opened(second.path).load(), expected)
    assert_computes(opened(second.path).load_start(), expected)


@pytest.mark.full
def test_experts_in_4_bits_are_continued_as_they_were_trained(tiny):
    base = f"model.path={tiny.family('qwen3_moe')}"
    first = tiny.train(base, "rl_method=sft", "adapter=qlora")
    second = tiny.train(base, f"init_from={first.path}", "adapter=none", *STANDING_STILL)
    assert_computes(AutoModelForCausalLM.from_pretrained(second.final), logits(opened(first.path).load()))


@pytest.mark.full
def test_an_adapter_that_is_copied_away_from_its_run_keeps_its_base_quantized(tiny, tmp_path):
    run = tiny.train("rl_method=sft", "adapter=qlora", "adapter.targets=[q_proj]", "adapter.full_modules=[up_proj]")
    expected, copy = logits(opened(run.path).load()), shutil.copytree(run.final, tmp_path / "copy")
    assert_computes(opened(copy).load(), expected)
    for adapter in ("lora", "none"):
        continued = tiny.train(f"init_from={copy}", f"adapter={adapter}", *STANDING_STILL)
        assert_computes(opened(continued.path).load(), expected)
    (copy / "espalier-adapter.json").write_text('{"quantization": "nf3"}')
    with pytest.raises(Refusal, match=r"espalier-adapter\.json is not valid"):
        opened(copy)


def test_another_width_has_to_be_asked_for(tiny, qlora):
    with pytest.raises(Refusal, match=r"Set adapter=qlora .* adapter\.quantization=int8"):
        resolve(tiny.config(f"init_from={qlora.path}", "adapter=lora8bit"), launching=False)
    for adapter, width in (("lora8bit", "int8"), ("lora", "none")):
        config = tiny.config(f"init_from={qlora.path}", f"adapter={adapter}", f"adapter.quantization={width}")
        assert resolve(config, launching=False).config.adapter.base_quantization == width


@pytest.mark.parametrize("adapter", ["lora", full("none")])
def test_a_run_that_was_stored_without_the_key_resumes_on_the_unquantized_base(tiny, qlora, adapter):
    overrides = (f"init_from={qlora.path}", f"adapter={adapter}", "train.save_every=1")
    run = tiny.train(*overrides, "compat.unchecked_start=true")
    unquantized = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny.model()), qlora.final)
    expected = {key: value.clone() for key, value in final_weights(run).items()}
    stored = yaml.safe_load(run.config_file.read_text())
    del stored["compat"]
    run.config_file.write_text(yaml.safe_dump(stored))
    assert_computes(opened(run.path).load_start(), logits(unquantized))

    for folder in (run.final, run.checkpoint(2)):
        folder.rename(run.path.parent / f"{run.path.name}-{folder.name}")
    (run.path / "result.json").unlink()
    torch.testing.assert_close(final_weights(tiny.train(*overrides, f"output_dir={run.path}")), expected)


@pytest.mark.parametrize(
    ("architecture", "settings"), [("llama", NF4), full("llama", INT8), full("gpt2", NF4), full("gemma2", NF4)], ids=str
)
def test_an_adapter_on_a_base_that_is_stored_quantized_is_merged_into_its_dequantized_weights(
    tiny, tmp_path, architecture, settings
):
    source, base = tiny.model(architecture), tmp_path / "base"
    quantized(source, settings).save_pretrained(base)
    AutoTokenizer.from_pretrained(source).save_pretrained(base)
    run = tiny.train(f"model.path={base}", "rl_method=sft", "train.lr=0.02")
    stored = AutoModelForCausalLM.from_pretrained(base, device_map="cpu", attn_implementation="eager")
    disable_eval_shortcuts(stored)
    expected = logits(PeftModel.from_pretrained(stored, run.final))

    runner.export(run.path, tmp_path / "out", dtype="fp32")
    continued = tiny.train(f"model.path={base}", f"init_from={run.path}", "adapter=none", *STANDING_STILL)
    for folder in (tmp_path / "out", continued.final):
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        assert not hasattr(model.config, "quantization_config")
        assert_computes(model, expected)


@pytest.mark.parametrize("family", ["gemma3", full("mistral3"), full("qwen3_5"), full("qwen3_moe"), full("nemotron_h")])
def test_a_base_that_is_stored_quantized_is_exported_under_the_keys_of_its_16_bit_release(tiny, tmp_path, family):
    source = tiny.family(family)
    base = shutil.copytree(source, tmp_path / "base")
    cls = getattr(transformers, AutoConfig.from_pretrained(source).architectures[0])
    cls.from_pretrained(source, device_map="cpu", quantization_config=BitsAndBytesConfig(**NF4)).save_pretrained(base)
    run = tiny.train(f"model.path={base}", "rl_method=sft", "train.lr=0.02")

    runner.export(run.path, tmp_path / "out", dtype="fp32")
    assert load_file(tmp_path / "out" / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    assert_computes(cls.from_pretrained(tmp_path / "out"), logits(opened(run.path).load()))
