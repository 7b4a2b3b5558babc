"""An export takes the narrowest dtype that keeps the training, and narrows nothing that came in fp32."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import runner
from runner.core.errors import RunFailed
from runner.core.machine import Machine
from runner.models.base.precision import compute_in_fp32, stored_dtype
from tests.support.cards import kl, run_card
from tests.support.commands import command, plain_model
from tests.support.families import FAMILIES

IDS = torch.tensor([[3, 10, 25, 40, 2, 4, 12, 31, 7, 18, 22, 9, 51, 2]])
SFT, FULL = ("rl_method=sft", "train.warmup=0"), "adapter=none"


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS, use_cache=False).logits


def weights(folder):
    return load_file(folder / "model.safetensors")


def dtypes(folder):
    return {tensor.dtype for tensor in weights(folder).values()}


@pytest.fixture(scope="module")
def short(tiny):
    """A full tuning whose updates are far smaller than the gap between two bf16 numbers."""
    return tiny.train(f"model.path={tiny.hub_family('llama')}", *SFT, FULL, "train.lr=2e-5")


def test_a_short_full_tuning_is_kept_in_fp32_and_says_how_to_serve_it(tiny, short, tmp_path, capsys):
    status, out, _ = command(capsys, "export", short.path, tmp_path)
    assert status == 0 and "Warning" not in out and "bf16 would lose" in out
    assert "--dtype float32" in out and "--dtype float32" in (tmp_path / "README.md").read_text()
    assert torch.equal(logits(run_card(tmp_path)["model"]), logits(AutoModelForCausalLM.from_pretrained(short.final)))


def test_a_narrow_dtype_that_was_asked_for_warns_of_a_real_loss(tiny, short, tmp_path, capsys):
    status, out, _ = command(capsys, "export", short.path, tmp_path, "--dtype=bf16")
    assert status == 0 and "lost part of the training" in out and dtypes(tmp_path) == {torch.bfloat16}
    trained, start, exported = (logits(plain_model(each)) for each in (short.final, tiny.hub_family("llama"), tmp_path))
    assert kl(trained, exported) > 0.5 * kl(trained, start)


@pytest.mark.parametrize("overrides", [[], [FULL]], ids=["lora", "full"])
def test_a_training_that_survives_rounding_stays_narrow(tiny, tmp_path, capsys, overrides):
    base = tiny.hub_family("llama")
    run = tiny.train(f"model.path={base}", *SFT, "train.lr=0.01", *overrides)
    status, out, _ = command(capsys, "export", run.path, tmp_path)
    assert status == 0 and "Warning" not in out and "--dtype bfloat16" in out and dtypes(tmp_path) == {torch.bfloat16}
    trained = logits(plain_model(run.final) if overrides else plain_model(base, run.final))
    assert kl(trained, logits(plain_model(tmp_path))) < 0.01 * kl(trained, logits(plain_model(base)))


@pytest.mark.full
def test_a_reward_model_is_judged_by_its_scores(tiny, tmp_path):
    base = tiny.hub_family("llama")
    run = tiny.train(f"model.path={base}", "rl_method=reward", "train.lr=1e-5", "train.warmup=0", "train.seed=3")
    runner.export(run.path, tmp_path)
    assert dtypes(tmp_path) == {torch.float32}
    expected = logits(plain_model(base, run.final, classifier=True))
    torch.testing.assert_close(logits(plain_model(tmp_path, classifier=True)), expected, atol=1e-5, rtol=0)


@pytest.mark.full
def test_without_its_start_a_full_tuning_is_exported_exactly(tiny, tmp_path):
    base = shutil.copytree(tiny.hub_family("llama"), tmp_path / "base")
    run = tiny.train(f"model.path={base}", *SFT, FULL, "train.max_steps=1")
    shutil.rmtree(base)
    runner.export(run.path, tmp_path / "out")
    assert all(torch.equal(tensor, weights(run.final)[name]) for name, tensor in weights(tmp_path / "out").items())


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("glm4_moe", []),
        pytest.param("qwen3_5", [FULL], marks=pytest.mark.full),
        pytest.param("qwen3_5", ["adapter=qlora"], marks=pytest.mark.full),
        pytest.param("nemotron_h", [FULL, "train.save_every=1"], marks=pytest.mark.full),
    ],
)
def test_tensors_that_came_in_fp32_keep_every_bit(tiny, tmp_path, name, overrides):
    base = tiny.hub_family(name)
    run = tiny.train(f"model.path={base}", *SFT, "train.max_steps=2", *overrides)
    saved = run.checkpoint(1) if "train.save_every=1" in overrides else run.path
    runner.export(saved, tmp_path, dtype="bf16")
    wide = [key for key, tensor in weights(base).items() if tensor.dtype == torch.float32]
    trained = weights(base)
    if FULL in overrides:
        trained = weights(run.final if saved == run.path else saved / "model")
        untrained = [key for key in wide if "visual" in key or "e_score" in key]
        assert untrained and all(torch.equal(trained[key], weights(base)[key]) for key in untrained)
    exported = weights(tmp_path)
    assert wide and all(
        exported[key].dtype == torch.float32 and torch.equal(exported[key], trained[key]) for key in wide
    )
    assert stored_dtype(str(tmp_path), None) == "bf16"
    assert FAMILIES[name].auto_class.from_pretrained(tmp_path).dtype == torch.bfloat16


@pytest.mark.full
def test_a_model_too_large_for_fp32_is_checked_a_block_at_a_time(tiny, tmp_path, capsys, monkeypatch):
    base = tiny.hub_family("qwen3_5_moe")
    run = tiny.train(f"model.path={base}", *SFT, "train.lr=0.02")
    whole = command(capsys, "export", run.path, tmp_path / "whole")[1]
    monkeypatch.setattr("runner.publishing.export_check.detect_machine", lambda: Machine(memory_gib=0))
    in_blocks = command(capsys, "export", run.path, tmp_path / "blocks")[1]
    assert "at a KL of" in whole and in_blocks.replace("/blocks", "/whole") == whole

    model = AutoModelForCausalLM.from_pretrained(tiny.hub_family("llama"))
    compute_in_fp32(model)
    assert torch.equal(logits(model), logits(AutoModelForCausalLM.from_pretrained(model.name_or_path, dtype="float32")))
    assert {weight.dtype for weight in model.model.layers.parameters()} == {torch.bfloat16}


def test_an_export_that_is_not_the_trained_model_fails_the_check(tiny, tmp_path):
    """The plugin changes the model in a way that no weight holds."""
    (tmp_path / "doubles.py").write_text(
        "from runner import Plugin\n"
        "class Doubles(Plugin):\n"
        "    def model_loaded(self, model):\n"
        "        model.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)\n"
    )
    run = tiny.train(f"plugins=['{tmp_path / 'doubles.py'}:Doubles']", "train.max_steps=1")
    for format in ("hf", "adapter"):
        with pytest.raises(RunFailed, match="at a KL of"):
            runner.export(run.path, tmp_path / format, format=format, trust_code=True)
        assert "at a KL of" in (tmp_path / format / "README.md").read_text()


def test_without_the_check_the_dtype_has_to_be_named(short, tmp_path, capsys):
    status, _, error = command(capsys, "export", short.path, tmp_path, "--no-check")
    assert status == 2 and "--dtype fp32" in error
    status, out, _ = command(capsys, "export", short.path, tmp_path, "--no-check", "--dtype=fp32")
    assert status == 0 and "KL" not in out and "passed" not in out


@pytest.mark.full
def test_a_head_that_was_trained_whole_under_bf16_is_exported_and_checked_unrounded(tiny, tmp_path):
    overrides = ("adapter=qlora", "adapter.full_modules=[lm_head]", "hardware.dtypes=[bf16]", "train.lr=2e-5")
    run = tiny.train(f"model.path={tiny.hub_family('llama')}", *SFT, *overrides)
    runner.export(run.path, tmp_path)
    trained = load_file(run.final / "adapter_model.safetensors")["base_model.model.lm_head.weight"]
    assert torch.equal(weights(tmp_path)["lm_head.weight"], trained)
    last = re.findall(r"at a KL of (\S+)", (tmp_path / "README.md").read_text())[-1]
    assert float(last) < 1e-10
