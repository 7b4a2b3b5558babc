"""Today's families train, are counted, quantize and are saved as the architecture that came in."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import runner
from runner.check.memory.estimate import trained_parameters
from runner.check.resolve import resolve
from runner.models.trained import TrainedModel
from tests.support.cards import kl, run_card
from tests.support.families import FAMILIES
from tests.support.tiny import column, final_weights

IDS = torch.tensor([[3, 10, 25, 40, 2, 4, 12, 31, 7, 18, 22, 9, 51, 2]])
QUICK = ("qwen3_5_moe",)
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in FAMILIES]


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS, use_cache=False).logits


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_architecture(folder, base):
    def layout(folder):
        config = json.loads((folder / "config.json").read_text())
        shapes = {name: tensor.shape for name, tensor in stored_tensors(folder).items()}
        processor = {file.name: file.read_text() for file in folder.glob("*processor_config.json")}
        return config["architectures"], config["model_type"], shapes, processor

    assert layout(folder) == layout(base)


@pytest.mark.parametrize("name", NAMES)
def test_default_lora_trains_and_exports_as_the_original_architecture(tiny, tmp_path, name):
    base, auto = tiny.hub_family(name), FAMILIES[name].auto_class
    overrides = (f"model.path={base}", "rl_method=dpo", "engine=trl", "train.lr=0.01", "train.warmup=0")
    checked = resolve(tiny.config(*overrides), launching=True)
    run = tiny.train(*overrides)
    assert column(run, "loss")[0] == pytest.approx(0.6931, abs=1e-4)

    weights = final_weights(run)
    assert trained_parameters(checked.config, checked.memory.shape) == sum(map(torch.numel, weights.values()))
    assert all(weight.any() for weight in weights.values())
    assert not [key for key in weights if any(word in key for word in (".gate.", "router", "vis", "audio"))]
    assert any(".experts." in key for key in weights) == FAMILIES[name].has_experts

    plain = auto.from_pretrained(base, dtype=torch.float32)
    at_start = logits(plain)
    expected = logits(PeftModel.from_pretrained(plain, run.final, strict_adapter_check="error"))
    assert not torch.allclose(expected, at_start, atol=0.05)
    torch.testing.assert_close(logits(run_card(run.final)["model"]), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        logits(TrainedModel.open(run.path, trust_code=False).load()), expected, atol=1e-4, rtol=0
    )

    runner.export(run.path, tmp_path / "default")
    assert_same_architecture(tmp_path / "default", base)
    exported = stored_tensors(tmp_path / "default")
    for key, tensor in stored_tensors(base).items():
        assert exported[key].dtype in (tensor.dtype, torch.float32), key
        assert tensor.dtype != torch.float32 or torch.equal(exported[key], tensor), key
    assert kl(expected, logits(run_card(tmp_path / "default")["model"])) < 0.01 * kl(expected, at_start)

    runner.export(run.path, tmp_path / "out", dtype="fp32", check=False)
    torch.testing.assert_close(logits(auto.from_pretrained(tmp_path / "out")), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_qlora_trains_and_exports_what_it_computed_with(tiny, tmp_path, name):
    base = tiny.family(name)
    run = tiny.train(
        f"model.path={base}", "adapter=qlora", "rl_method=sft", "engine=trl", "train.max_steps=1", "train.warmup=0"
    )
    runner.export(run.path, tmp_path / "out", dtype="fp32")
    exported = FAMILIES[name].auto_class.from_pretrained(tmp_path / "out")
    trained = TrainedModel.open(run.path, trust_code=False).load()
    for model in (exported, run_card(run.final)["model"]):
        torch.testing.assert_close(logits(model), logits(trained), atol=1e-4, rtol=0)
