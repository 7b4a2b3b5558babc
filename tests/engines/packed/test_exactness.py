"""Packed training against a plain unpacked computation."""

from dataclasses import replace

import pytest
import torch

from runner.core.errors import RunFailed
from runner.core.group import Completion
from runner.launch.run import run
from runner.methods.registry import METHODS
from tests.engines.trl.custom import early_words, scripted
from tests.engines.trl.support import CUSTOM, replay_on_packed_engine
from tests.methods.support import methods_of
from tests.support.harness import Opened, assert_equals_plain, assert_same_gradients
from tests.support.plain import formula_loss, own_loss, plain_kl
from tests.support.tiny import ARCHITECTURES, column, final_weights, folder_of, pair_rows, write_jsonl

# Settings that switch on the terms that a method leaves off by default.
SETTINGS = {
    "dpo": ["rl_method.label_smoothing=0.1", "rl_method.rpo_alpha=0.3"],
    "ipo": ["rl_method.beta=0.5"],
    "orpo": ["rl_method.beta=0.7"],
    "simpo": ["rl_method.gamma=0.8", "rl_method.cpo_alpha=0.2", "rl_method.label_smoothing=0.1"],
    "cpo": ["rl_method.cpo_alpha=0.5", "rl_method.label_smoothing=0.2"],
    "kto": ["rl_method.desirable_weight=1.3", "rl_method.undesirable_weight=0.8", "rl_method.beta=0.5"],
    "reward": ["rl_method.margin=0.4", "rl_method.center_rewards_coefficient=0.1"],
}
SMALL_PACKS, ONE_PACK = "train.pack_tokens=50", "train.pack_tokens=1000"


@pytest.mark.parametrize("packing", [SMALL_PACKS, ONE_PACK])
@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize("method", methods_of(but=("text", "prompts")))
def test_method(tiny, method, adapter, packing):
    opened = Opened(tiny, f"rl_method={method}", f"adapter={adapter}", packing, *SETTINGS.get(method, []))
    assert_equals_plain(opened)
    assert (len(opened.plan.packs) == 1) == (packing == ONE_PACK)


@pytest.mark.parametrize("packing", ["train.pack_tokens=24", ONE_PACK])
@pytest.mark.parametrize("method", methods_of("text"))
def test_method_on_text(tiny, tmp_path, method, packing):
    rows = [{"text": " ".join([row["prompt"][-1]["content"]] * (1 + i % 4))} for i, row in enumerate(pair_rows())]
    data = [f"data.path={write_jsonl(tmp_path / 'text.jsonl', rows)}", "data.max_length=24", "data.stride=6"]
    opened = Opened(tiny, f"rl_method={method}", *data, packing)
    assert any(len(group.completions) > 1 for group in opened.groups)
    assert_equals_plain(opened)


@pytest.mark.parametrize(("adapter", "packing"), [("lora", SMALL_PACKS), ("none", ONE_PACK)])
@pytest.mark.parametrize("method", [name for name in methods_of("prompts") if METHODS[name].learns_from_rewards])
def test_online_method(tiny, monkeypatch, method, adapter, packing):
    replay_on_packed_engine(monkeypatch)
    keys = (
        f"rewards=['{CUSTOM}:early_words']",
        "num_generations=3",
        "max_completion_length=6",
        "beta=0.1",
        "temperature=0.8",
    )
    settings = [f"rl_method.{key}" for key in keys]
    opened = Opened(tiny, f"rl_method={method}", f"adapter={adapter}", packing, *settings)
    for index, group in enumerate(opened.groups):
        samples = [scripted(group.prompt.ids, sample, 6) for sample in range(3)]
        rewards = [[reward] for reward in early_words(samples)]
        opened.groups[index] = replace(group, completions=list(map(Completion, samples)), extras={"rewards": rewards})
    (metrics, gradients), (loss, expected) = opened.step(), opened.plain_step()
    assert metrics["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-6)  # advantages can sum to 0
    assert_same_gradients(gradients, expected)
    assert (len(opened.plan.packs) == 1) == (packing == ONE_PACK)


@pytest.mark.parametrize("method", ["kto", "orpo", "reward"])  # a statistic, prompt targets and a scalar head
def test_the_check_for_methods_without_a_formula_agrees_with_the_formulas(tiny, method):
    settings = SETTINGS[method]
    opened = (
        kto_with_positive_kl(tiny, *settings)[0] if method == "kto" else Opened(tiny, f"rl_method={method}", *settings)
    )
    policy, reference = opened.plain_models()
    weights = {name: policy.get_parameter(name) for name in opened.parameters}
    own, formula = (
        loss(opened.config.rl_method, policy, reference, opened.groups) for loss in (own_loss, formula_loss)
    )
    assert own.item() == pytest.approx(formula.item(), rel=1e-5)
    gradients = (torch.autograd.grad(loss, list(weights.values())) for loss in (own, formula))
    assert_same_gradients(*(dict(zip(weights, each, strict=True)) for each in gradients))


def test_margin_column(tiny, tmp_path):
    rows = [row | {"margin": index / 7} for index, row in enumerate(pair_rows())]
    opened = Opened(tiny, "rl_method=reward", f"data.path={write_jsonl(tmp_path / 'margins.jsonl', rows)}")
    assert any(group.extras["margin"] for group in opened.groups)
    assert_equals_plain(opened)


@pytest.mark.full
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture(tiny, architecture):
    opened = Opened(tiny, f"model.path={tiny.model(architecture)}", "rl_method.rpo_alpha=1")
    assert max(group.tokens for group in opened.groups) > 12  # well beyond the sliding windows
    assert_equals_plain(opened)


@pytest.mark.full
@pytest.mark.parametrize(
    "overrides",
    [
        ["adapter=dora"],
        ["adapter=qlora", "rl_method=kto"],
        ["adapter=qlora", "adapter.double_quant=true"],
        ["adapter=qlora", "rl_method=reward"],
        ["adapter=dora", "rl_method=reward"],
        ["adapter=dora", "adapter.quantization=nf4"],
        ["adapter=lora8bit"],
        ["adapter.targets=[q_proj,lm_head]"],
        ["kernels.all=off"],
        ["train.gradient_checkpointing=true", "rl_method=kto", SMALL_PACKS],
        ["train.gradient_checkpointing=true", "train.use_reentrant=true", "adapter=qlora", "rl_method=kto"],
        ["train.gradient_checkpointing=true", "adapter=none"],
        ["train.gradient_checkpointing=true", "train.recomputed_layers=1"],
        ["train.gradient_checkpointing=true", "train.recomputed_layers=1", "train.use_reentrant=true"],
    ],
    ids=" ".join,
)
def test_setting(tiny, overrides):
    assert_equals_plain(Opened(tiny, *overrides))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "factor": 4.0,
            "original_max_position_embeddings": 20,
            "short_factor": [1.0] * 4,
            "long_factor": [4.0] * 4,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rows_on_both_sides_of_the_rope_threshold(tiny, rope):
    limit = 20 if rope["rope_type"] == "dynamic" else 80
    model = tiny.model(max_position_embeddings=limit, rope_parameters={"rope_theta": 100.0, **rope})
    opened = Opened(tiny, f"model.path={model}", "rl_method=sft", ONE_PACK)
    # Shortest first, because plain dynamic RoPE keeps the frequencies of the longest input that it has seen.
    opened.groups.sort(key=lambda group: group.tokens)
    assert opened.groups[0].tokens < 20 < opened.groups[-1].tokens
    assert_equals_plain(opened)


def kto_with_positive_kl(tiny, *overrides):
    """A negative estimate is clamped to 0, which would hide a wrong one."""
    for seed in range(20):
        opened = Opened(tiny, "rl_method=kto", *overrides, seed=seed)
        if (kl := plain_kl(*opened.plain_models(), opened.groups, opened.config.data.max_length)) > 0.05:
            return opened, kl
    raise AssertionError("no seed gave a positive KL")


@pytest.mark.parametrize(
    ("packing", "held", "passes_twice"),
    [(SMALL_PACKS, 0, True), (SMALL_PACKS, 100, True), (SMALL_PACKS, "auto", False), (ONE_PACK, 0, False)],
)
def test_kto_estimates_its_kl_over_the_whole_step(tiny, packing, held, passes_twice):
    opened, kl = kto_with_positive_kl(tiny, packing, f"train.held_tokens={held}")
    metrics, plan = assert_equals_plain(opened), opened.plan
    assert metrics["kl"] == pytest.approx(kl, rel=1e-4)
    assert bool(plan.statistic_packs) == passes_twice == (metrics["tokens"] > sum(row.tokens for row in plan.rows))
    assert (plan.held > 1) == bool(held)


def test_kto_passes_over_its_prompts_once_by_default(tiny):
    opened = Opened(tiny, "rl_method=kto", "train.batch_size=48")
    metrics, _ = opened.step()
    assert len(opened.plan.packs) == 1
    assert metrics["tokens"] <= sum(group.tokens + len(group.completions[0].ids) for group in opened.groups)


def test_kto_cuts_a_mismatched_completion_to_fit(tiny):
    opened, kl = kto_with_positive_kl(tiny, "data.max_length=20", "data.overlong=drop", "train.batch_size=12")
    pairs = zip(opened.groups[1:], opened.groups, strict=False)
    assert any(len(group.prompt) + len(other.completions[0].ids) > 20 for group, other in pairs)
    assert assert_equals_plain(opened)["kl"] == pytest.approx(kl, rel=1e-4)


def test_kto_with_one_row_has_no_kl(tiny):
    assert assert_equals_plain(Opened(tiny, "rl_method=kto", "train.batch_size=1"))["kl"] == 0


def test_router_loss_equals_that_of_transformers(tiny):
    overrides = [f"model.path={tiny.model('mixtral')}", "rl_method=sft", "adapter=none", "train.batch_size=1"]
    opened = Opened(tiny, *overrides, "model.router_aux_loss_coef=0.5")
    metrics, _ = opened.step()
    ids = torch.tensor([opened.groups[0].prompt.ids + opened.groups[0].completions[0].ids])
    balance = opened.plain_models()[0](input_ids=ids, output_router_logits=True).aux_loss.item()
    assert metrics["loss"] == pytest.approx(opened.plain_step()[0] + 0.5 * balance, rel=1e-4)


def test_dropout_is_off_unless_asked_for(tiny):
    def first_loss(*overrides):
        return Opened(tiny, f"model.path={tiny.model('gpt2')}", "rl_method=sft", *overrides).step()[0]["loss"]

    assert first_loss("model.keep_dropout=true") != first_loss() != first_loss("adapter.dropout=0.5")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("adapter", ["qlora", "none"])
def test_mixed_precision_follows_fp32(tiny, adapter, dtype):
    common = [f"adapter={adapter}", "rl_method=sft", "train.max_steps=3"]
    exact, mixed = tiny.train(*common), tiny.train(*common, f"hardware.dtypes=[{dtype}]")
    assert column(mixed, "loss") != column(exact, "loss")
    assert column(mixed, "loss") == pytest.approx(column(exact, "loss"), rel=0.02)
    assert all(weight.dtype == torch.float32 for weight in final_weights(mixed).values())


def test_a_non_finite_loss_stops_the_run_before_the_update(tiny):
    config = tiny.config("rl_method=ipo", "rl_method.beta=1e-30", "train.save_every=1")
    with pytest.raises(RunFailed, match="Step 1 is not finite"):
        run(config)
    folder = folder_of(config)
    assert (folder.read_result()["status"], folder.read_result()["steps"]) == ("failed", 0)
    assert not folder.final.exists()
    assert not folder.checkpoint_steps()
