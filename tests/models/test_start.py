"""A run, a checkpoint, an export and a peft adapter each open as a model, and each can be continued."""

import math
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedModel

import runner
from runner.check.resolve import resolve
from runner.config.composition.compose import compose
from runner.core.errors import Refusal
from runner.launch.conversion import check_and_convert
from runner.models.trained import TrainedModel
from tests.support.commands import command, plain_model
from tests.support.tiny import column, folder_of

IDS = torch.tensor([[3, 10, 25, 40, 2, 4, 12, 31, 7, 2]])
STEADY = ("rl_method=sft", "train.lr=0.02", "train.schedule=constant", "train.warmup=0")


def logits(folder):
    return TrainedModel.open(folder, trust_code=False).load()(IDS).logits


def without_model_path(tiny, *overrides):
    return compose([text for text in tiny.overrides(*overrides) if not text.startswith("model.path=")])


@pytest.fixture(scope="module")
def run(tiny):
    return tiny.train(*STEADY, "adapter=dora", "adapter.r=4", "adapter.alpha=6", "adapter.targets=[q_proj,up_proj]")


@pytest.mark.parametrize(
    "overrides",
    [
        "model.new_tokens=[kiwi]",
        "adapter=none",
        *(
            pytest.param(each, marks=pytest.mark.full)
            for each in (
                "adapter=qlora",
                "adapter=dora engine=trl",
                "rl_method=reward",
                "adapter=none model.new_tokens=[kiwi]",
            )
        ),
        pytest.param("adapter=prompt_tuning engine=trl", marks=pytest.mark.full),
    ],
)
def test_a_checkpoint_is_the_model_of_a_run_that_ends_there(tiny, overrides):
    settings = (*STEADY, f"model.path={tiny.model(tie_word_embeddings=True)}", *overrides.split())
    short, long = tiny.train(*settings, "train.max_steps=1"), tiny.train(*settings, "train.save_every=1")
    assert not torch.allclose(logits(long.path), logits(short.path), atol=1e-3)
    shutil.rmtree(long.final)
    torch.testing.assert_close(logits(long.checkpoint(1)), logits(short.path), atol=1e-6, rtol=0)
    with pytest.raises(Refusal, match=r"did not finish.*its checkpoint .*step-2"):
        logits(long.path)
    with pytest.raises(Refusal, match="kept these checkpoints: step-1, step-2"):
        logits(long.checkpoint(7))


@pytest.mark.parametrize("adapter", ["lora", pytest.param("none", marks=pytest.mark.full)])
def test_the_verbs_and_init_from_take_a_checkpoint(tiny, tmp_path, adapter):
    checkpoint = tiny.train(*STEADY, f"adapter={adapter}", "train.save_every=1").checkpoint(1)
    chained = tiny.train(f"init_from={checkpoint}", "train.lr=1e-12", "train.max_steps=1")
    assert column(chained, "loss") == pytest.approx([math.log(2)], abs=1e-6)
    runner.export(checkpoint, tmp_path / "out", dtype="fp32")
    for model in (AutoPeftModelForCausalLM.from_pretrained(chained.final), plain_model(tmp_path / "out")):
        torch.testing.assert_close(model(IDS).logits, logits(checkpoint), atol=1e-4, rtol=0)
    answers = [runner.generate(each, ["waa"], max_new_tokens=4) for each in (checkpoint, tmp_path / "out")]
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    "overrides",
    [
        "adapter.r=4 model.eos_token=waa",
        "adapter=none model.new_tokens=[kiwi]",
        "adapter=qlora model.new_tokens=[kiwi]",
    ],
)
@pytest.mark.full
def test_checking_a_run_that_loads_a_checkpoint_builds_no_model_and_writes_nothing(
    tiny, capsys, monkeypatch, overrides
):
    earlier = tiny.train(*STEADY, *overrides.split(), "train.save_every=1")
    shutil.rmtree(earlier.final)
    continued = tiny.overrides(f"init_from={earlier.checkpoint(1)}")
    taught = tiny.overrides("rl_method=distill", f"rl_method.teacher={earlier.checkpoint(1)}", *overrides.split())
    files = sorted(earlier.path.rglob("*"))

    with monkeypatch.context() as patch:
        patch.setattr(PreTrainedModel, "from_pretrained", classmethod(lambda *_, **__: pytest.fail("it loads weights")))
        for arguments in (["plan", *continued], ["data", *continued], ["plan", *taught]):
            status, _, errors = command(capsys, *arguments)
            assert status == 0, errors
        described = resolve(compose(continued), launching=True)
    assert sorted(earlier.path.rglob("*")) == files

    converted = check_and_convert(compose(continued), launching=True)
    assert (earlier.checkpoint(1) / "model").is_dir()
    assert described.config.adapter == converted.config.adapter
    assert next(described.data.batches()) == next(converted.data.batches())


@pytest.mark.full
def test_a_checkpoint_is_converted_when_its_model_folder_is_named(tiny):
    model = tiny.train(*STEADY, "train.save_every=2").checkpoint(2) / "model"
    assert not model.exists()
    assert check_and_convert(tiny.config(f"init_from={model}"), launching=True).fingerprints
    assert model.is_dir()


def test_a_checkpoint_that_is_damaged_or_needs_untrusted_code_is_refused(tiny):
    checkpoint = tiny.train(*STEADY, "train.save_every=2", "model.trust_remote_code=true").checkpoint(2)
    with pytest.raises(Refusal, match="runs the model's own code"):
        resolve(tiny.config(f"init_from={checkpoint}"), launching=False)
    next(checkpoint.glob("*.safetensors")).write_bytes(b"cut")
    with pytest.raises(Refusal, match="is damaged"):
        TrainedModel.open(checkpoint, trust_code=True)


def test_init_from_supplies_the_model_and_the_adapters_shape(tiny, run):
    config = without_model_path(tiny, f"init_from={run.path}", "train.lr=1e-12")
    runner.run(config)
    stored = folder_of(config).read_config()
    assert stored.model.path == str(tiny.model()) and stored.adapter == run.read_config().adapter
    torch.testing.assert_close(logits(folder_of(config).path), logits(run.path))
    with pytest.raises(Refusal, match=r"adapter\.r=4"):
        resolve(tiny.config(f"init_from={run.path}", "adapter.r=8"), launching=True)


@pytest.mark.parametrize("names_the_base", [False, True])
def test_init_from_takes_an_export(tiny, run, tmp_path, names_the_base):
    runner.export(run.path, tmp_path / "out", dtype="fp32")
    overrides = (f"init_from={tmp_path / 'out'}", "train.lr=1e-12", "train.max_steps=1")
    config = tiny.config(*overrides) if names_the_base else without_model_path(tiny, *overrides)
    runner.run(config)
    torch.testing.assert_close(logits(folder_of(config).path), logits(run.path), atol=1e-4, rtol=0)


def test_a_bare_peft_adapter_opens_and_is_continued_in_its_own_shape(tiny, tmp_path):
    shape = {"r": 2, "lora_alpha": 3, "target_modules": r".*\.1\..*(q|v)_proj", "init_lora_weights": False}
    theirs = get_peft_model(
        AutoModelForCausalLM.from_pretrained(tiny.model()), LoraConfig(task_type="CAUSAL_LM", **shape)
    )
    theirs.save_pretrained(adapter := tmp_path / "adapter")
    config = without_model_path(tiny, f"init_from={adapter}", "train.lr=1e-12", "train.max_steps=1")
    runner.run(config)
    runner.export(adapter, tmp_path / "out", dtype="fp32")
    for folder in (adapter, folder_of(config).path, tmp_path / "out"):
        torch.testing.assert_close(logits(folder), theirs(IDS).logits, atol=1e-4, rtol=0)
    assert len(runner.generate(adapter, ["waa"], max_new_tokens=2)) == 1
