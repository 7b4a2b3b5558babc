"""A multimodal checkpoint trains as its text model, and is saved whole."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

import runner
from runner.core.errors import Refusal
from runner.models.trained import TrainedModel
from tests.models.test_experts import base_model
from tests.models.test_families import assert_same_architecture, logits, stored_tensors
from tests.support.families import FAMILIES
from tests.support.tiny import column

MULTIMODAL = [name for name, family in FAMILIES.items() if family.outer]
FSDP = ["hardware=2xcpu", "hardware.strategy=fsdp"]


def is_tower(name):
    return any(word in name for word in ("vis", "audio", "projector"))


def loaded(path):
    return TrainedModel.open(path, trust_code=False).load()


@pytest.mark.parametrize("name", MULTIMODAL)
def test_only_the_text_model_is_loaded(tiny, name):
    model = base_model(tiny.config(f"model.path={tiny.family(name)}", "hardware.dtype=fp32"))
    whole = AutoModelForImageTextToText.from_pretrained(tiny.family(name))
    assert model.state_dict().keys() == {key for key in whole.state_dict() if not is_tower(key)}
    assert torch.equal(logits(model), logits(whole))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("mistral3", []),
        pytest.param("gemma4", ["engine=trl"], marks=pytest.mark.full),
        pytest.param("llama4", [], marks=pytest.mark.full),
        pytest.param("qwen3_5", FSDP, marks=[pytest.mark.full, pytest.mark.external]),
    ],
)
def test_full_tuning_saves_the_towers_as_they_were(tiny, name, overrides):
    base = tiny.family(name)
    run = tiny.train(f"model.path={base}", "adapter=none", "rl_method=sft", *overrides)
    assert_same_architecture(run.final, base)
    before, after = stored_tensors(base), stored_tensors(run.final)
    assert all(torch.equal(before[key], after[key]) for key in before if is_tower(key))
    assert not any(torch.equal(before[key], after[key]) for key in before if "q_proj" in key and not is_tower(key))
    assert torch.equal(logits(loaded(run.path)), logits(AutoModelForImageTextToText.from_pretrained(run.final)))


def test_layers_for_multi_token_prediction_are_kept(tiny, tmp_path):
    base = shutil.copytree(tiny.family("qwen3_5"), tmp_path / "base")
    draft = {"mtp.fc.weight": torch.randn(32, 64)}
    save_file(
        load_file(tiny.family("qwen3_5") / "model.safetensors") | draft, base / "model.safetensors", {"format": "pt"}
    )
    run = tiny.train(f"model.path={base}", "rl_method=sft")
    runner.export(run.path, tmp_path / "out", dtype="fp32")
    assert_same_architecture(tmp_path / "out", base)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert torch.equal(load_file(tmp_path / "out" / index["mtp.fc.weight"])["mtp.fc.weight"], draft["mtp.fc.weight"])
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits(exported), logits(loaded(run.path)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", pytest.param("llama4", marks=pytest.mark.full)])
def test_an_adapter_from_automodelforcausallm_opens_and_continues(tiny, tmp_path, name):
    """That class has other names for Qwen3.5 and Llama 4, and an adapter on the tower for Gemma 3."""
    base, folder = tiny.family(name), tmp_path / "adapter"
    torch.manual_seed(0)
    settings = LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings)
    theirs.save_pretrained(folder)
    runner.export(folder, tmp_path / "out", dtype="fp32")
    continued = tiny.train(f"model.path={base}", f"init_from={folder}", "train.lr=1e-12", "train.max_steps=1")
    for model in (
        loaded(folder),
        AutoModelForImageTextToText.from_pretrained(tmp_path / "out"),
        PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), continued.final),
    ):
        torch.testing.assert_close(logits(model), logits(theirs), atol=1e-4, rtol=0)


@pytest.mark.full
def test_a_run_with_legacy_layers_keeps_the_text_only_names(tiny):
    run = tiny.train(f"model.path={tiny.family('qwen3_5')}", "adapter.legacy_layers=true", "engine=trl")
    plain = AutoModelForCausalLM.from_pretrained(tiny.family("qwen3_5"))
    expected = logits(PeftModel.from_pretrained(plain, run.final, strict_adapter_check="error"))
    torch.testing.assert_close(logits(loaded(run.path)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "has_plain_class"),
    [
        pytest.param("qwen3_5", True, marks=pytest.mark.full),
        ("mistral3", False),
        *(pytest.param(name, name == "gemma3", marks=pytest.mark.full) for name in ("gemma3", "gemma4", "lfm2")),
    ],
)
def test_reward_models(tiny, tmp_path, name, has_plain_class):
    common = (f"model.path={tiny.family(name)}", "rl_method=reward", "train.warmup=0")
    run, theirs = tiny.train(*common), tiny.train(*common, "engine=trl")
    assert column(run, "loss") == pytest.approx(column(theirs, "loss"), abs=1e-4)
    runner.export(run.path, tmp_path / "out", dtype="fp32")
    assert {key for key in stored_tensors(tiny.family(name)) if is_tower(key)} <= stored_tensors(
        tmp_path / "out"
    ).keys()
    reopen = AutoModelForSequenceClassification.from_pretrained if has_plain_class else loaded
    torch.testing.assert_close(logits(reopen(tmp_path / "out")), logits(loaded(run.path)), atol=1e-4, rtol=0)


def test_a_reward_model_that_cannot_be_built_is_refused_by_plan(tiny):
    with pytest.raises(Refusal, match="reward model's head"):
        runner.plan(tiny.config(f"model.path={tiny.family('llama4')}", "rl_method=reward"))
