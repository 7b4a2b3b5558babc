"""An adapter from elsewhere computes here what it does in plain peft, in every verb, or it is refused."""

import json
import pickle
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, TrainableTokensConfig, VeraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import runner
from runner.check.resolve import resolve
from runner.core.errors import Refusal
from runner.models.trained import TrainedModel

IDS = torch.tensor([[3, 10, 25, 40, 2, 4, 12, 31, 7, 2]])
WEIGHTS = "adapter_model.safetensors"
STANDING_STILL = ("train.lr=1e-12", "train.max_steps=1")
Vision = AutoModelForImageTextToText


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def assert_computes(model, expected):
    torch.testing.assert_close(logits(model), expected, atol=2e-4, rtol=0)


@torch.no_grad()
def save_adapter(folder, base, auto=AutoModelForCausalLM, kind=LoraConfig, **settings):
    """Save an adapter with plain peft, as if it had been trained, and return its model."""
    defaults = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    torch.manual_seed(0)
    model = get_peft_model(auto.from_pretrained(base), kind(**defaults | settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return model


def rewrite(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def rename(folder, *replacements):
    def renamed(key):
        for old, new in replacements:
            key = key.replace(old, new)
        return key

    rewrite(folder, lambda weights: {renamed(key): value for key, value in weights.items()})


def change_settings(folder, **settings):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def assert_opens_everywhere(tiny, base, folder, expected, auto=AutoModelForCausalLM, adapters=("lora", "none")):
    """Check the loaded adapter, its export and the runs that continue it. Return those as plain models."""
    assert not torch.allclose(logits(auto.from_pretrained(base)), expected, atol=0.01)
    runner.export(folder, folder.parent / "out", dtype="fp32")
    models = {"export": auto.from_pretrained(folder.parent / "out")}
    for adapter in adapters:
        run = tiny.train(f"model.path={base}", f"init_from={folder}", f"adapter={adapter}", *STANDING_STILL)
        if adapter == "none":
            models[adapter] = auto.from_pretrained(run.final)
        else:
            models[adapter] = PeftModel.from_pretrained(
                auto.from_pretrained(base), run.final, strict_adapter_check="error"
            )
    for model in (TrainedModel.open(folder, trust_code=False).load(), *models.values()):
        assert_computes(model, expected)
    return models


def assert_refused_everywhere(tiny, folder, message):
    for use in (
        lambda: runner.export(folder, folder.parent / "out"),
        lambda: runner.generate(folder, ["waa"], max_new_tokens=1),
        lambda: resolve(tiny.config(f"init_from={folder}"), launching=False),
        lambda: resolve(tiny.config(f"init_from={folder}", "adapter=none"), launching=False),
    ):
        with pytest.raises(Refusal, match=message):
            use()
    assert not (folder.parent / "out").exists()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "adapter"


FIRST_A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
DAMAGES = {
    "another prefix": (lambda weights: {f"module.{key}": value for key, value in weights.items()}, "fit nowhere"),
    "a layer too many": (
        lambda weights: weights | {FIRST_A.replace(".0.", ".7."): weights[FIRST_A].clone()},
        r"1 tensors .* fit nowhere.*layers\.7",
    ),
    "half a pair": (lambda weights: {k: v for k, v in weights.items() if k != FIRST_A}, "lacks 1 of its weights"),
    "another width": (lambda weights: weights | {FIRST_A: torch.ones(8, 5)}, "size mismatch"),
    "nothing": (lambda weights: {}, "holds no tensors"),
}


@pytest.mark.parametrize(
    "damage", ["another prefix", "half a pair", *map(full, ["a layer too many", "another width", "nothing"])]
)
def test_an_adapter_whose_tensors_do_not_all_land_is_refused(tiny, folder, damage):
    change, message = DAMAGES[damage]
    save_adapter(folder, tiny.model())
    rewrite(folder, change)
    assert_refused_everywhere(tiny, folder, message)


@pytest.mark.full
def test_a_teacher_is_checked_too(tiny, folder):
    save_adapter(folder, tiny.model())
    rename(folder, ("layers.", "blocks."))
    with pytest.raises(Refusal, match="fit nowhere"):
        tiny.train("rl_method=distill", f"rl_method.teacher={folder}")


@pytest.mark.parametrize(
    "settings",
    [{"init_lora_weights": init} for init in ("pissa_niter_2", "corda", "lora_ga")]
    + [{"alora_invocation_tokens": [4]}],
    ids=str,
)
def test_an_adapter_that_cannot_be_repeated_is_refused(tiny, folder, settings):
    save_adapter(folder, tiny.model())
    change_settings(folder, **settings)
    assert_refused_everywhere(tiny, folder, next(iter(settings)))


@pytest.mark.full
def test_a_targeted_layer_without_weights_adds_nothing(tiny, folder, caplog):
    expected = logits(save_adapter(folder, tiny.model(), init_lora_weights=False))
    change_settings(folder, target_modules=["q_proj", "v_proj", "up_proj"])
    assert_opens_everywhere(tiny, tiny.model(), folder, expected, adapters=["lora"])
    assert "no weights for 2 layers that it targets" in caplog.text


@pytest.mark.parametrize(
    ("settings", "adapters"),
    [
        full({"init_lora_weights": "olora"}, ["none"]),
        full({"init_lora_weights": "mica"}, ["lora", "none"]),
        full({"kasa_config": {"beta": 0.1}}, ["none"]),
        full({"use_dora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}}, ["lora", "none"]),
        full({"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]}, ["lora", "none"]),
        full({"trainable_token_indices": [10, 25]}, ["lora", "none"]),
        full({"kind": IA3Config, "feedforward_modules": []}, ["none"]),
        full({"kind": VeraConfig, "r": 4}, ["none"]),
        full({"kind": TrainableTokensConfig, "target_modules": ["embed_tokens"], "token_indices": [10]}, ["none"]),
        full({"monteclora_config": {"num_samples": 2}}, ["none"]),
    ],
    ids=str,
)
def test_the_kinds_of_adapter_that_peft_loads(tiny, folder, settings, adapters):
    expected = logits(save_adapter(folder, tiny.model(), **settings))
    assert_opens_everywhere(tiny, tiny.model(), folder, expected, adapters=adapters)


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        full({"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        full({"modules_to_save": ["embed_tokens"]}),
        full({"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
        full({"target_modules": ["q_proj", "lm_head"]}),
    ],
    ids=str,
)
def test_adapters_on_tied_embeddings(tiny, folder, settings):
    base = tiny.model(tie_word_embeddings=True)
    save_adapter(folder, base, **settings)
    expected = logits(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder))
    assert_opens_everywhere(tiny, base, folder, expected)


@pytest.mark.full
@pytest.mark.parametrize(
    ("is_tied", "settings"),
    [
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"target_modules": ["q_proj", "embed_tokens"]}),
        (False, {"trainable_token_indices": [10, 65]}),
    ],
    ids=str,
)
def test_an_adapter_that_was_saved_with_a_resized_embedding(tiny, folder, is_tied, settings):
    class Resized:
        def from_pretrained(path):
            model = AutoModelForCausalLM.from_pretrained(path)
            model.resize_token_embeddings(72, mean_resizing=False)
            return model

    base = tiny.model(tie_word_embeddings=is_tied)
    expected = logits(save_adapter(folder, base, Resized, **settings))
    runner.export(folder, folder.parent / "out", dtype="fp32")
    continued = tiny.train(f"model.path={base}", f"init_from={folder}", "adapter=none", *STANDING_STILL)
    for path in (folder, folder.parent / "out", continued.path):
        assert_computes(TrainedModel.open(path, trust_code=False).load(), expected)


@pytest.mark.parametrize(
    "setting",
    [
        full("engine=packed"),
        full("engine=trl"),
        pytest.param("hardware=2xcpu hardware.strategy=fsdp", marks=[pytest.mark.full, pytest.mark.external]),
    ],
)
def test_a_tied_copy_stays_tied_as_it_trains(tiny, folder, setting):
    base = tiny.model(tie_word_embeddings=True)
    save_adapter(folder, base, modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    run = tiny.train(f"model.path={base}", f"init_from={folder}", *setting.split(), "train.save_every=1")
    before, after = load_file(folder / WEIGHTS), load_file(run.final / WEIGHTS)
    embedding, head = "base_model.model.model.embed_tokens.weight", "base_model.model.lm_head.weight"
    assert torch.equal(after[embedding], after[head]) and not torch.equal(after[head], before[head])
    assert run.read_metrics()[0]["loss"] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-5)
    assert_computes(
        TrainedModel.open(run.checkpoint(2), trust_code=False).load(),
        logits(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.final)),
    )


@pytest.mark.parametrize("name", ["mixtral", full("qwen3_moe"), full("deepseek_v3")])
def test_an_adapter_with_factors_for_each_expert(tiny, folder, tmp_path, name):
    """As transformers 4 had them. The expected model has the products added into the checkpoint's own weights."""
    base = tiny.model(name) if name == "mixtral" else tiny.family(name)
    targets = ["q_proj", "w1", "w2", "w3"] if name == "mixtral" else ["o_proj", "gate_proj", "up_proj", "down_proj"]
    weights, factors = load_file(base / "model.safetensors"), {}
    torch.manual_seed(0)
    for key, weight in weights.items():
        if key.split(".")[-2] in targets:
            a, b = 0.2 * torch.randn(2, weight.shape[1]), 0.2 * torch.randn(len(weight), 2)
            stem = "base_model.model." + key.removesuffix("weight")
            factors |= {f"{stem}lora_A.weight": a, f"{stem}lora_B.weight": b}
            weights[key] = weight + 3 * b @ a
    merged = shutil.copytree(base, tmp_path / "merged")
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    settings = {"r": 2, "lora_alpha": 6, "target_modules": targets, "task_type": "CAUSAL_LM"}
    LoraConfig(base_model_name_or_path=str(base), **settings).save_pretrained(folder)
    save_file(factors, folder / WEIGHTS)
    assert_opens_everywhere(tiny, base, folder, logits(AutoModelForCausalLM.from_pretrained(merged)))


OLD_LLAVA = [
    ("model.model.language_model.", "model.language_model.model."),
    ("model.model.vision_tower.", "model.vision_tower."),
    ("model.model.multi_modal_projector.", "model.multi_modal_projector."),
]


@pytest.mark.parametrize(("name", "layout"), [("mistral3", OLD_LLAVA), full("gemma3", OLD_LLAVA), full("gemma3", [])])
def test_an_adapter_on_the_towers_too_keeps_that_part(tiny, folder, name, layout):
    base = tiny.family(name)
    theirs = save_adapter(folder, base, Vision, modules_to_save=["multi_modal_projector"])
    expected = logits(theirs)
    rename(folder, *layout)
    merged = theirs.merge_and_unload().state_dict()
    for way, model in assert_opens_everywhere(tiny, base, folder, expected, Vision).items():
        ours = (model.merge_and_unload() if way == "lora" else model).state_dict()
        torch.testing.assert_close(ours, merged, atol=1e-5, rtol=0)


def test_a_tensor_for_the_towers_that_fits_nowhere_is_refused_before_training(tiny, folder):
    save_adapter(folder, base := tiny.family("gemma3"), Vision)
    rename(folder, ("encoder.layers", "encoder.blocks"))
    with pytest.raises(Refusal, match="fit nowhere"):
        resolve(tiny.config(f"model.path={base}", f"init_from={folder}", "adapter=none"), launching=False)


@pytest.mark.full
def test_the_settings_of_a_text_only_adapter_are_renamed_with_its_weights(tiny, folder):
    base = tiny.family("qwen3_5")
    settings = {"target_modules": r"model\.layers\.\d\.mlp\.up_proj", "modules_to_save": ["model.norm"]}
    patterns = {"alpha_pattern": {"^model.layers.1.mlp.up_proj": 40}, "rank_pattern": {"model.layers.0.mlp.up_proj": 2}}
    expected = logits(save_adapter(folder, base, **settings, **patterns))
    assert_opens_everywhere(tiny, base, folder, expected, Vision, adapters=["lora"])


@pytest.mark.parametrize("is_zip", [True, full(False)])
def test_a_pickled_adapter_loads(tiny, folder, is_zip):
    expected = logits(save_adapter(folder, tiny.model(), trainable_token_indices=[10]))
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin", _use_new_zipfile_serialization=is_zip)
    (folder / WEIGHTS).unlink()
    assert_opens_everywhere(tiny, tiny.model(), folder, expected, adapters=["lora"])


class Touches:
    """Makes a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("content", ["code", *map(full, ["list", "text", "empty", "absent"])])
def test_a_pickle_that_is_not_named_tensors_is_refused_and_not_run(tiny, folder, tmp_path, content):
    save_adapter(folder, tiny.model())
    (folder / WEIGHTS).unlink()
    file = folder / "adapter_model.bin"
    if content == "list":
        torch.save([torch.ones(2)], file)
    elif content != "absent":
        file.write_bytes({"code": pickle.dumps(Touches(tmp_path / "ran")), "text": b"version 1", "empty": b""}[content])
    assert_refused_everywhere(tiny, folder, "adapter_model.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("settings", [{"layer_replication": [[0, 2], [1, 2]]}, {"lora_bias": True}], ids=str)
def test_an_adapter_that_cannot_be_merged_is_used_as_it_is(tiny, folder, settings):
    theirs = save_adapter(folder, tiny.model(), **settings)
    assert_computes(TrainedModel.open(folder, trust_code=False).load(), logits(theirs))
    with pytest.raises(Refusal, match="Use it as an adapter"):
        runner.export(folder, folder.parent / "out")


@pytest.mark.parametrize("layer", ["model.norm", full("model.embed_tokens")])
def test_a_weight_of_the_base_in_an_adapter_stays_in_every_model_made_from_it(tiny, folder, layer):
    base = tiny.config().model.path
    model = save_adapter(folder, base)
    weight = model.get_base_model().get_submodule(layer).weight.data
    weight.add_(0.3 * torch.randn_like(weight))
    rewrite(folder, lambda weights: weights | {f"base_model.model.{layer}.weight": weight})

    assert_opens_everywhere(tiny, base, folder, logits(model))
