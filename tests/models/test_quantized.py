"""Quantization-aware training, and LoRA on a GPTQ checkpoint."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from runner.core.errors import Refusal
from runner.data.prepare import prepare
from runner.launch.run import run
from runner.specs.from_config import data_spec
from tests.support.plain import plain_loss
from tests.support.tiny import column, folder_of

QAT = ["qat.enabled=true", "qat.group_size=16"]


def test_fake_quantization_starts_at_the_chosen_step(tiny):
    common = ["rl_method=sft", "adapter=none", "train.max_steps=3"]
    plain, rounded = column(tiny.train(*common), "loss"), column(tiny.train(*common, *QAT, "qat.start_step=3"), "loss")
    assert rounded[:2] == pytest.approx(plain[:2], rel=1e-5)
    assert rounded[2] != pytest.approx(plain[2], rel=1e-4)


def test_the_reference_is_not_rounded(tiny, tmp_path):
    first = [
        column(tiny.train(*QAT, f"adapter={adapter}", f"cache_dir={tmp_path / adapter}"), "loss")[0]
        for adapter in ("lora", "none")
    ]
    assert first[0] == pytest.approx(first[1], rel=1e-4)
    assert first[0] != pytest.approx(math.log(2), rel=1e-4)


@pytest.mark.parametrize(("adapter", "activations"), [("none", "int8"), ("none", "none"), ("lora", "int8")])
def test_the_converted_model_scores_as_the_fake_quantized_one(tiny, adapter, activations):
    overrides = [f"adapter={adapter}", f"qat.activations={activations}", "data.eval_fraction=0.3"]
    folder = tiny.train("rl_method=sft", *QAT, *overrides)
    config = folder.read_config()
    model = AutoModelForCausalLM.from_pretrained(folder.path / "quantized")
    assert model.model.layers[0].mlp.up_proj.weight.qdata.abs().max() <= 8
    model = PeftModel.from_pretrained(model, folder.final) if adapter == "lora" else model
    groups = list(prepare(data_spec(config), AutoTokenizer.from_pretrained(folder.path / "quantized")).eval)
    loss = plain_loss(config.rl_method, model, None, groups).item()
    assert loss == pytest.approx(column(folder, "eval/loss")[-1], rel=1e-4)


def test_a_group_size_that_does_not_divide_is_refused(tiny):
    with pytest.raises(Refusal, match="does not divide the 32 inputs"):
        tiny.train("qat.enabled=true", "qat.group_size=24")


# In processes of their own, because importing gptqmodel changes transformers for the whole process.
QUANTIZE = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPTQConfig
source, target, text = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(source)
settings = GPTQConfig(bits=4, group_size=32, dataset=[text] * 4, tokenizer=tokenizer)
model = AutoModelForCausalLM.from_pretrained(source, quantization_config=settings, device_map="cpu")
model.save_pretrained(target), tokenizer.save_pretrained(target)
"""
GENERATE = """
import json, sys, torch
from peft import AutoPeftModelForCausalLM
model, ids = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], device_map="cpu"), torch.tensor([[3, 9, 10, 2, 4]])
with model.disable_adapter():
    before = model(input_ids=ids).logits.float()
moved = (model(input_ids=ids).logits.float() - before).abs().max().item()
tokens = model.generate(input_ids=ids, min_new_tokens=4, max_new_tokens=4).shape[1]
open(sys.argv[2], "w").write(json.dumps([moved, tokens]))
"""
MERGE = """
import json, sys, torch, runner
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM
runner.export(sys.argv[1], "export", dtype="fp32")
merged, ids = AutoModelForCausalLM.from_pretrained("export"), torch.tensor([[3, 9, 10, 2, 4]])
assert not hasattr(merged.config, "quantization_config")
trained = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1] + "/final", device_map="cpu")
gap = (merged(input_ids=ids).logits - trained(input_ids=ids).logits.float()).abs().max().item()
open(sys.argv[2], "w").write(json.dumps(gap))
"""
QUANTIZE_BESIDE_TOWERS = """
import sys
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, GPTQConfig
source, target, text = sys.argv[1:]
settings = GPTQConfig(
    bits=4,
    group_size=32,
    dataset=[text] * 4,
    tokenizer=AutoTokenizer.from_pretrained(source),
    block_name_to_quantize="model.language_model.layers",
)
config = AutoConfig.from_pretrained(source)
config.use_cache = config.text_config.use_cache = False  # optimum turns the cache off only in the outer config
AutoModelForImageTextToText.from_pretrained(
    source, config=config, quantization_config=settings, device_map="cpu"
).save_pretrained(target)
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    def run_code(code, *arguments):
        done = subprocess.run(
            [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr[-3000:]

    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")
    return run_code


@pytest.mark.full
def test_lora_trains_on_a_gptq_checkpoint_reloads_and_generates(tiny, tmp_path, python):
    text = " ".join(json.loads(line)["prompt"][-1]["content"] for line in tiny.pairs.read_text().splitlines())
    python(QUANTIZE, tiny.model(hidden_size=64, intermediate_size=128), tmp_path / "gptq", text)
    on_gptq = [f"model.path={tmp_path / 'gptq'}", "train.max_steps=8", "data.eval_fraction=0.2"]
    with pytest.raises(Refusal, match="adapter=gptq_lora"):
        tiny.train(*on_gptq, "adapter=qlora")

    config = tiny.config(*on_gptq, "adapter=gptq_lora")
    result = run(config, isolated=True)
    assert column(folder_of(config), "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert result["eval"]["eval/loss"] < 0.68
    python(GENERATE, folder_of(config).final, tmp_path / "out.json")
    moved, tokens = json.loads((tmp_path / "out.json").read_text())
    assert moved > 0.05
    assert tokens == 9

    python(MERGE, folder_of(config).path, tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) < moved / 10


@pytest.mark.full
def test_a_merged_export_of_a_multimodal_gptq_checkpoint_keeps_its_towers(tiny, tmp_path, python):
    source = tiny.family("gemma3", hidden_size=64, intermediate_size=128, head_dim=16)
    packed = shutil.copytree(source, tmp_path / "gptq")
    text = " ".join(json.loads(line)["prompt"][-1]["content"] for line in tiny.pairs.read_text().splitlines())
    python(QUANTIZE_BESIDE_TOWERS, source, packed, text)
    assert any(key.endswith(".qweight") for key in load_file(packed / "model.safetensors"))

    config = tiny.config(f"model.path={packed}", "adapter=gptq_lora", "train.max_steps=2")
    run(config, isolated=True)
    python("import sys, runner; runner.export(sys.argv[1], 'export', dtype='fp32')", folder_of(config).path)

    original, exported = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "export"))
    assert exported.keys() == original.keys()
    towers = [key for key in original if "vision_tower" in key or "multi_modal_projector" in key]
    assert towers
    for key in towers:
        torch.testing.assert_close(exported[key], original[key])
