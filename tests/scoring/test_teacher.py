"""Distillation."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from runner.check.resolve import resolve
from runner.core.errors import Refusal
from runner.scoring import head
from tests.engines.trl.support import assert_same, on_both, replay_on_packed_engine, replaying
from tests.models.test_outside_adapters import save_adapter
from tests.support.harness import Opened, assert_same_gradients, gradients_of
from tests.support.tiny import column

DISTILL = ("rl_method=distill", "rl_method.max_completion_length=6")


def taught_by(teacher):
    return (*DISTILL, f"rl_method.teacher={teacher}")


@pytest.mark.parametrize(
    "settings",
    [
        "rl_method.beta=0.3 rl_method.temperature=0.7 rl_method.num_generations=2 rl_method.rewards=[length:3]",
        pytest.param("rl_method.beta=0 adapter=none", marks=pytest.mark.full),
        pytest.param("rl_method.teacher_quantization=nf4", marks=pytest.mark.full),
    ],
)
def test_both_engines_take_the_same_steps(tiny, monkeypatch, settings):
    replay_on_packed_engine(monkeypatch)
    common = (*taught_by(tiny.model("gemma2", hidden_size=48)), "data.eval_fraction=0.2", *settings.split())
    packed, trl = on_both(tiny, *common, trl=[replaying("distill"), "engine.micro_batch=4"])
    assert_same(packed, trl, ["loss", "grad_norm", "eval/loss", "completions/mean_length"])
    assert trl.samples_file.read_text() == packed.samples_file.read_text()
    before, after = column(packed, "eval/loss")
    assert after < 0.98 * before


@pytest.mark.parametrize(("beta", "adapter", "pack_tokens"), [(0, "lora", 40), (1, "none", 2000)])
def test_the_gradient_is_that_of_the_plain_kl(tiny, monkeypatch, beta, adapter, pack_tokens):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 5 * 64)
    keys = (f"rl_method.beta={beta}", "rl_method.num_generations=3", f"train.pack_tokens={pack_tokens}")
    opened = Opened(tiny, *taught_by(tiny.model(seed=1)), *keys, f"adapter={adapter}")
    metrics, gradients = opened.step()
    policy, teacher = opened.plain_models()[0], AutoModelForCausalLM.from_pretrained(tiny.model(seed=1))
    divergences = []
    for row in opened.plan.rows:
        ids = torch.tensor([row.prompt.ids + row.branches[0].ids])
        theirs, ours = (
            torch.distributions.Categorical(logits=model(input_ids=ids).logits[0, len(row.prompt) - 1 : -1])
            for model in (teacher, policy)
        )
        divergences.append(torch.distributions.kl_divergence(*((ours, theirs) if beta else (theirs, ours))))
    loss = torch.cat(divergences).mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradients(gradients, gradients_of({name: policy.get_parameter(name) for name in gradients}))


def test_the_loss_is_zero_for_the_student_itself_and_not_for_its_run_or_a_quantized_copy(tiny):
    def first_loss(teacher, *more):
        return column(tiny.train(*taught_by(teacher), "train.max_steps=1", *more), "loss")[0]

    assert first_loss(tiny.model()) == pytest.approx(0, abs=1e-6)
    assert first_loss(tiny.model(), "rl_method.teacher_quantization=nf4") > 1e-3
    assert first_loss(tiny.train("rl_method=sft").path) > 1e-3


def test_a_teacher_with_another_vocabulary_or_no_files_is_refused(tiny, tmp_path):
    renamed = shutil.copytree(tiny.model(), tmp_path / "renamed")
    file = renamed / "tokenizer.json"
    file.write_text(file.read_text().replace('"waa"', '"other"'))
    for teacher, message in ((renamed, "'other' is 6 there"), ("runs/none", "teacher=runs/none is not a folder")):
        with pytest.raises(Refusal, match=message):
            resolve(tiny.config(*taught_by(teacher)), launching=False)


@pytest.mark.parametrize(("student_size", "teacher_size"), [(72, 96), (96, 72)])
def test_heads_that_are_padded_differently_are_compared_on_the_rows_that_both_have(tiny, student_size, teacher_size):
    teacher = tiny.model(seed=1, vocab_size=teacher_size)
    opened = Opened(tiny, *taught_by(teacher), f"model.path={tiny.model(vocab_size=student_size)}")
    metrics, gradients = opened.step()
    policy, teacher = opened.plain_models()[0], AutoModelForCausalLM.from_pretrained(teacher)
    divergences, largest = [], 0
    for row in opened.plan.rows:
        ids, part = torch.tensor([row.prompt.ids + row.branches[0].ids]), slice(len(row.prompt) - 1, -1)
        largest = max(largest, int(ids[0, :-1].max()))
        ours = torch.distributions.Categorical(logits=policy(input_ids=ids).logits[0, part, :72])
        theirs = torch.distributions.Categorical(logits=teacher(ids.masked_fill(ids >= 72, 0)).logits[0, part, :72])
        divergences.append(torch.distributions.kl_divergence(ours, theirs))
    assert (largest >= 72) == (student_size > 72), "the wider student has to sample a row that the teacher lacks"
    loss = torch.cat(divergences).mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradients(gradients, gradients_of({name: policy.get_parameter(name) for name in gradients}))


@pytest.mark.parametrize("has_adapted_head", [pytest.param(False, marks=pytest.mark.full), True])
def test_trl_takes_the_same_steps_with_a_wider_teacher(tiny, tmp_path, monkeypatch, has_adapted_head):
    replay_on_packed_engine(monkeypatch)
    teacher = tiny.model("phi", seed=1, vocab_size=96)
    if has_adapted_head:
        save_adapter(tmp_path, teacher, target_modules=["lm_head"])
        teacher = tmp_path
    packed, trl = on_both(tiny, *taught_by(teacher), trl=[replaying("distill"), "engine.micro_batch=4"])
    assert_same(packed, trl, ["loss", "grad_norm"])


def test_trl_refuses_a_wider_student(tiny):
    config = tiny.config(*taught_by(tiny.model()), f"model.path={tiny.model(vocab_size=96)}", "engine=trl")
    with pytest.raises(Refusal, match=r"96 rows and the teacher's 64.*engine=packed"):
        resolve(config, launching=False)
