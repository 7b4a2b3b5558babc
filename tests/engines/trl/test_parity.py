"""Five steps give the same losses and gradient norms on both engines."""

import pytest

from runner.check.resolve import resolve
from runner.core.errors import Refusal
from runner.data.prepare import prepare
from runner.methods import dpo, pairs
from runner.methods.dpo_losses import LOSSES
from runner.methods.registry import METHODS, has_trl_trainer
from runner.specs.from_config import data_spec
from tests.engines.trl.support import FIVE_STEPS, ONLINE, assert_same, on_both, shared_metrics
from tests.methods.support import methods_of, with_trl_trainer
from tests.support.tiny import WORDS, column, final_weights, make_tokenizer, pair_rows, write_jsonl

ON_PAIRS = with_trl_trainer(methods_of(but=("text", "prompts")))
WEIGHTS = ",".join(str(1 + index / 4) for index in range(len(LOSSES) + 2))
EVALUATED = "data.eval_fraction=0.2"


@pytest.mark.parametrize(
    ("method", "adapter"),
    [(method, adapter) for method in ON_PAIRS for adapter in ("lora", "none")] + [("dpo", "qlora"), ("kto", "qlora")],
)
def test_every_method(tiny, method, adapter):
    packed, trl = on_both(tiny, f"rl_method={method}", f"adapter={adapter}", EVALUATED)
    assert_same(packed, trl)
    assert_same(packed, trl, [key for key in shared_metrics(packed, trl) if key != "eval/nll_loss"])
    before, after = column(packed, "eval/loss")
    assert after != pytest.approx(before, rel=3e-3)  # or equal curves would not mean equal updates
    assert final_weights(packed).keys() == final_weights(trl).keys()


@pytest.mark.parametrize("name", METHODS)
def test_a_method_is_refused_unless_trl_has_its_trainer(tiny, tmp_path, name):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": " ".join(WORDS[start:])} for start in range(12)])
    needed = {"prompts": ONLINE, "text": [f"data.path={text}"]}.get(METHODS[name].row_kind, [])
    needed = [*needed, *([f"rl_method.teacher={tiny.model()}"] if hasattr(METHODS[name], "teacher") else [])]

    def planned():
        return resolve(tiny.config("engine=trl", f"rl_method={name}", *needed), launching=False).config

    if has_trl_trainer(METHODS[name]):
        assert planned().rl_method.name == name
    else:
        with pytest.raises(Refusal, match=rf"(?s){name}.*engine=packed"):
            planned()


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        "rl_method=simpo rl_method.label_smoothing=0.1 rl_method.cpo_alpha=0.3 rl_method.gamma=1.5 adapter=dora",
        "rl_method=kto rl_method.desirable_weight=1.5 rl_method.undesirable_weight=0.7 train.batch_size=47",
        "rl_method=reward rl_method.margin=0.4 rl_method.center_rewards_coefficient=0.1 adapter=qlora",
        "adapter=none train.weight_decay=0.5 train.warmup=2 train.schedule=linear train.max_grad_norm=0",
        "train.optimizer=sgd train.lr=0.3 train.gradient_checkpointing=true train.use_reentrant=true",
    ],
)
def test_settings_carry_over(tiny, settings):
    assert_same(*on_both(tiny, *settings.split()))


@pytest.mark.full
def test_quantization_aware_training(tiny):
    packed, trl = on_both(tiny, "qat.enabled=true", "qat.start_step=2", "qat.activations=none")
    assert_same(packed, trl)
    assert column(trl, "loss") != pytest.approx(column(tiny.train(*FIVE_STEPS), "loss"), rel=1e-2)


@pytest.mark.parametrize(
    "settings",
    [
        # Every loss has a weight of its own, so one run holds them all.
        f"loss_type=[{','.join(LOSSES)},sigmoid,sft] loss_weights=[{WEIGHTS}] label_smoothing=0.2 discopop_tau=0.3",
        *(pytest.param(f"loss_type={name}", marks=pytest.mark.full) for name in LOSSES if name != "exo_pair"),
    ],
)
def test_the_other_losses_of_dpo(tiny, settings):
    keys = [f"rl_method.{key}" for key in settings.split()]
    assert_same(*on_both(tiny, *keys, "rl_method.beta=0.5", "train.max_steps=3"), rel=1e-4)


def test_dpo_with_label_smoothing_and_an_nll_term(tiny):
    assert_same(*on_both(tiny, "rl_method.label_smoothing=0.2", "rl_method.rpo_alpha=0.5", "rl_method.beta=0.3"))


@pytest.mark.parametrize("method", with_trl_trainer(methods_of("text")))
def test_every_method_on_text(tiny, tmp_path, method):
    rows = [{"text": " ".join(WORDS[start : start + 5 + 3 * (start % 9)])} for start in range(30)]
    data = f"data.path={write_jsonl(tmp_path / 'text.jsonl', rows)}"
    settings = (f"rl_method={method}", data, "data.max_length=20", "data.stride=4")
    assert_same(*on_both(tiny, *settings, trl=["engine.micro_batch=2"]))


@pytest.mark.full
@pytest.mark.parametrize("method", ["dpo", "kto", "cpo", "sft"])
def test_user_turns_inside_a_completion_are_not_trained(tiny, tmp_path, method):
    more = [{"role": "user", "content": "waa wab wac"}, {"role": "assistant", "content": "wba"}]
    rows = [row | {side: row[side] + more for side in ("chosen", "rejected")} for row in pair_rows()]
    data = f"data.path={write_jsonl(tmp_path / 'turns.jsonl', rows)}"
    packed, trl = on_both(tiny, f"rl_method={method}", data, "train.max_steps=2")
    (row, *_) = prepare(data_spec(trl.read_config()), make_tokenizer()).rows()
    assert not all(row.completions[0].trained)
    assert_same(packed, trl)


@pytest.mark.full
@pytest.mark.parametrize("method", ["sft", "dpo", "reward"])
def test_micro_batches_that_do_not_divide_the_step(tiny, method):
    packed, trl = on_both(tiny, f"rl_method={method}", EVALUATED, trl=["engine.micro_batch=3"])
    assert column(trl, "rows") == [5, 5, 5, 4, 5]
    assert_same(packed, trl, shared_metrics(packed, trl))


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["gemma2", "gpt2", "mixtral"])
def test_other_architectures(tiny, architecture):
    assert_same(*on_both(tiny, f"model.path={tiny.model(architecture)}", "train.max_steps=3"))


@pytest.mark.full
@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_the_reference_is_the_policy_that_init_from_names(tiny, adapter):
    earlier = tiny.train("rl_method=sft", "train.lr=0.03")
    packed, trl = on_both(tiny, f"init_from={earlier.path}", f"adapter={adapter}")
    assert column(trl, "loss")[0] == pytest.approx(0.693147, abs=1e-5)
    assert_same(packed, trl)


def test_a_broken_loss_is_caught(tiny, monkeypatch):
    monkeypatch.setattr(dpo, "logistic_loss", lambda margin, smoothing: pairs.logistic_loss(margin, 0.002))
    with pytest.raises(AssertionError):
        assert_same(*on_both(tiny))
