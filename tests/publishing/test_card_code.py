"""The code in a model card gives the trained model, for each kind of run, in final/ and in its exports."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import runner
from runner.data.prepare import prepare
from runner.models.trained import TrainedModel
from runner.rendering.renderer import Renderer
from runner.rendering.tokenizer import load_tokenizer
from runner.specs.from_config import data_spec, tokenizer_spec
from tests.support.cards import run_card
from tests.support.commands import plain_model
from tests.support.tiny import TEMPLATE, make_tokenizer, write_jsonl

IDS = torch.tensor([[3, 10, 25, 40, 2, 4, 12, 31, 7, 18, 22, 9, 51, 2]])
SFT, REWARD = "rl_method=sft", "rl_method=reward"
# By name: the family, the overrides, and whether the default suite runs it.
KINDS = {
    "multimodal": ("qwen3_5", [SFT], True),
    "qlora": ("llama", ["adapter=qlora", "adapter.double_quant=true", "adapter.full_modules=[down_proj]"], True),
    "new-tokens": ("llama", [SFT, "model.chat_template=chatml"], False),
    "reward": ("llama", [REWARD, "train.seed=5"], False),
    "full": ("llama", ["adapter=none"], False),
    "dora": ("qwen3", ["adapter=dora"], False),
    "tied-new-tokens": ("qwen3", [SFT, "model.chat_template=chatml", "adapter=qlora"], False),
    "8bit": ("llama", ["adapter=lora8bit"], False),
    "quantized-experts": ("qwen3_5_moe", ["adapter=qlora", "adapter.double_quant=true"], False),
    "prompt-tuning": ("llama", [SFT, "adapter=prompt_tuning", "engine=trl"], False),
    "full-multimodal": ("qwen3_5", [SFT, "adapter=none"], False),
    "full-reward": ("llama", [REWARD, "adapter=none"], False),
    "reward-without-a-class": ("mistral3", [REWARD], False),
    "text-only-names": ("qwen3_5", ["adapter.legacy_layers=true", "adapter=qlora", "engine=trl"], False),
    "softcap": ("gemma2", [], False),
}


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False).logits


@pytest.mark.parametrize(
    "kind", [kind if is_quick else pytest.param(kind, marks=pytest.mark.full) for kind, (*_, is_quick) in KINDS.items()]
)
def test_it_gives_the_trained_models_logits(tiny, tmp_path, kind):
    family, overrides, _ = KINDS[kind]
    base = tiny.model(family) if family == "gemma2" else tiny.family(family)
    run = tiny.train(f"model.path={base}", "train.lr=0.02", "train.warmup=0", *overrides)
    trained = TrainedModel.open(run.path, trust_code=False)
    ids = torch.cat([IDS, torch.tensor([[len(trained.tokenizer) - 1, 7]])], 1)  # with a new token, if there is one
    expected = logits(trained.load(), ids)
    assert (expected[:, -1] - logits(trained.load_start(), ids)[:, -1]).abs().max() > 0.01

    formats = ["hf"] if "adapter=none" in overrides else ["adapter"] if kind == "prompt-tuning" else ["hf", "adapter"]
    for format in formats:
        runner.export(run.path, tmp_path / format, format=format)
    for folder in (run.final, *(tmp_path / format for format in formats)):
        card = run_card(folder)
        tolerance = 0.3 if (kind, folder.name) == ("8bit", "hf") else 1e-4  # an 8-bit layer rounds its inputs too
        torch.testing.assert_close(logits(card["model"], ids), expected, atol=tolerance, rtol=0, msg=folder.name)
        assert str(tiny.root) not in (folder / "README.md").read_text()


@pytest.mark.parametrize("is_stored_in_4_bits", [False, True])
def test_a_cpu_that_repacks_4_bit_weights_gives_the_same_logits(tiny, tmp_path, monkeypatch, is_stored_in_4_bits):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    overrides = ["adapter=qlora"]
    if is_stored_in_4_bits:
        plain_model(tiny.model(), quantization="nf4").save_pretrained(tmp_path / "base")
        make_tokenizer().save_pretrained(tmp_path / "base")
        overrides = ["adapter=lora", f"model.path={tmp_path / 'base'}"]
    run = tiny.train(SFT, "train.max_steps=1", *overrides)
    runner.export(run.path, tmp_path / "out", format="adapter", check=False)
    expected = logits(TrainedModel.open(run.path, trust_code=False).load())
    for folder in (run.final, tmp_path / "out"):
        torch.testing.assert_close(logits(run_card(folder)["model"]), expected, atol=1e-4, rtol=0)


def test_an_exported_qlora_adapter_still_opens_on_the_quantized_base(tiny, tmp_path):
    run = tiny.train("adapter=qlora", "train.max_steps=1")
    runner.export(run.path, tmp_path / "out", format="adapter", check=False)
    expected, actual = (TrainedModel.open(path, trust_code=False).load() for path in (run.path, tmp_path / "out"))
    assert torch.equal(logits(actual), logits(expected))


@pytest.mark.full
def test_an_outside_adapter_without_a_tokenizer_and_with_text_only_names(tiny, tmp_path):
    settings = LoraConfig(target_modules=["up_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny.family("qwen3_5")), settings)
    theirs.save_pretrained(tmp_path / "theirs")
    runner.export(tmp_path / "theirs", tmp_path / "out", format="adapter")
    torch.testing.assert_close(logits(run_card(tmp_path / "out")["model"]), logits(theirs), atol=1e-4, rtol=0)


def with_template(tiny, folder, template):
    shutil.copytree(tiny.model(), folder, ignore=shutil.ignore_patterns("chat_template*"))
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("has_template", [False, True])
def test_a_run_on_plain_text_is_prompted_with_plain_text(tiny, tmp_path, has_template):
    base = tiny.model() if has_template else with_template(tiny, tmp_path / "base", None)
    rows = write_jsonl(tmp_path / "plain.jsonl", [{"prompt": f"waa {n}", "completion": " wab"} for n in range(6)])
    run = tiny.train(f"model.path={base}", SFT, f"data.path={rows}", "train.max_steps=1")
    assert run_card(run.final)["ids"] == make_tokenizer()("Once upon a time")["input_ids"]


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reward_model_is_given_the_tokens_that_training_would_give_it(tiny, tmp_path, is_chat):
    """This template opens the next answer even after a finished chat, and plain text lacks its terminator."""
    template = "{% for m in messages %}<{{ m.role }}> {{ m.content }} <eos> {% endfor %}<assistant> "
    row = {"prompt": "Once upon", "chosen": " a time", "rejected": " wab"}
    if is_chat:
        texts = {"prompt": ("user", "Hello!"), "chosen": ("assistant", "Hi."), "rejected": ("assistant", "wab")}
        row = {key: [{"role": role, "content": content}] for key, (role, content) in texts.items()}
    base, rows = with_template(tiny, tmp_path / "base", template), write_jsonl(tmp_path / "rows.jsonl", [row])
    run = tiny.train(f"model.path={base}", REWARD, f"data.path={rows}", "train.batch_size=1", "train.max_steps=1")
    config = run.read_config()
    (group,) = prepare(data_spec(config), load_tokenizer(tokenizer_spec(config.model))).rows()
    card = run_card(run.final)
    assert card["ids"] == group.prompt.ids + group.completions[0].ids
    expected = logits(TrainedModel.open(run.path, trust_code=False).load(), torch.tensor([card["ids"]]))
    assert float(card["printed"]) == pytest.approx(expected.item(), abs=1e-4)


def test_a_template_that_prints_the_date_is_given_the_date_of_training(tiny, tmp_path):
    base = with_template(tiny, tmp_path / "base", "{{ strftime_now('%Y') | list | join(' ') }} " + TEMPLATE)
    run = tiny.train(f"model.path={base}", "train.max_steps=1")
    expected = (
        Renderer(load_tokenizer(tokenizer_spec(run.read_config().model)))
        .render_prompt([{"role": "user", "content": "Hello!"}])
        .ids
    )
    assert run_card(run.final)["ids"] == expected
