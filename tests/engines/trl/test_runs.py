"""What only the TRL engine does, and the run's keys on it."""

import json
import math

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from runner.core.errors import RunFailed
from runner.launch.run import run
from tests.engines.trl.support import CUSTOM, ONLINE, WATCHED, seen
from tests.support.tiny import SIZES, column, final_weights, folder_of

TRL = "engine=trl"


@pytest.fixture(scope="module")
def plain(tiny):
    return tiny.train(TRL, WATCHED)


def test_a_new_adapter_has_no_copy_as_its_reference(plain):
    assert seen(plain) == 2 * [{"adapters": ["default"], "weight": "Parameter", "checkpointing": False}]


def test_the_terminal_shows_only_our_lines(tiny, capfd):
    folder = tiny.train(TRL, "rl_method=orpo", "data.eval_fraction=0.2")
    out, err = capfd.readouterr()
    assert err == "" and "{" not in out and "step 2/2" in out
    assert "eval/preference_accuracy" in folder.read_result()["eval"]
    assert not list(folder.path.glob("checkpoint-*"))


def test_the_saved_model_keeps_its_settings(tiny):
    saved = json.loads((tiny.train(TRL, "adapter=none").final / "config.json").read_text())
    assert saved == json.loads((tiny.model() / "config.json").read_text())


def test_a_custom_trainer_runs(tiny):
    folder = tiny.train(TRL, f"engine.trainer_cls='{CUSTOM}:Doubled'")
    assert column(folder, "loss")[0] == pytest.approx(2 * math.log(2))


def test_a_plugin_brings_a_method_with_its_trainer(tiny):
    folder = tiny.train(TRL, f"plugins=['{CUSTOM}:HingePlugin']", "rl_method=hinge")
    assert column(folder, "loss")[0] == pytest.approx(2.0)


@pytest.mark.parametrize(
    "setting",
    ["engine.args.loss_type=hinge", "engine.args.adam_epsilon=0.1", "adapter.dropout=0.5", "train.seed=1"],
)
def test_a_setting_changes_the_run(tiny, plain, setting):
    assert column(tiny.train(TRL, setting), "grad_norm") != pytest.approx(column(plain, "grad_norm"), rel=1e-3)


def test_checkpointing_is_switched_on(tiny):
    assert seen(tiny.train(TRL, WATCHED, "train.gradient_checkpointing=true"))[0]["checkpointing"]


def test_pack_tokens_sizes_the_micro_batch(tiny, plain):
    by_tokens, by_rows = tiny.train(TRL, "train.pack_tokens=80"), tiny.train(TRL, "engine.micro_batch=1")
    assert column(by_tokens, "tokens") == column(by_rows, "tokens") < column(plain, "tokens")


@pytest.mark.full
@pytest.mark.parametrize("method", ["dpo", "orpo"])
def test_the_router_loss_is_added_only_when_asked_for(tiny, method):
    settings = (TRL, f"rl_method={method}", f"model.path={tiny.model('mixtral')}", "train.max_steps=1")
    without, with_it = tiny.train(*settings), tiny.train(*settings, "model.router_aux_loss_coef=0.1")
    # Balanced routing to two experts gives a loss of 2.
    assert column(with_it, "loss")[0] - column(without, "loss")[0] == pytest.approx(0.2, rel=0.3)


@pytest.mark.parametrize("method", ["sft", "dpo", "kto"])
def test_prompt_tuning_learns_and_reloads(tiny, method):
    settings = ("adapter=prompt_tuning", "adapter.virtual_tokens=4", "train.lr=0.1", "train.batch_size=24")
    folder = tiny.train(TRL, f"rl_method={method}", *settings, "train.max_steps=4")
    assert column(folder, "loss")[-1] < column(folder, "loss")[0]
    assert final_weights(folder)["prompt_embeddings"].shape == (4, SIZES["hidden_size"])
    AutoPeftModelForCausalLM.from_pretrained(folder.final)(input_ids=torch.tensor([[6, 7]]))


def test_a_hybrid_model_trains_alike_on_both_engines(tiny):
    model = f"model.path={tiny.model('lfm2', layer_types=['conv', 'full_attention'])}"
    losses = column(tiny.train(TRL, model, "train.batch_size=24"), "loss")
    assert column(tiny.train(model, "train.batch_size=24"), "loss") == pytest.approx(losses, rel=1e-4)
    assert losses[0] == pytest.approx(math.log(2)) and losses[1] < 0.68


@pytest.mark.parametrize(("trainer", "steps"), [("NotFiniteAtStepTwo", 1), ("GradientNotFinite", 0)])
def test_a_step_that_is_not_finite_stops_the_run(tiny, trainer, steps):
    config = tiny.config(TRL, f"engine.trainer_cls='{CUSTOM}:{trainer}'", "train.save_every=1")
    with pytest.raises(RunFailed, match=f"Step {steps + 1} is not finite"):
        run(config)
    folder = folder_of(config)
    assert len(column(folder, "loss")) == len(list(folder.checkpoints.glob("step-*"))) == steps
    assert not folder.final.exists()


@pytest.mark.full
@pytest.mark.parametrize("method", ["grpo", "rloo"])
def test_sampling_for_real_raises_the_reward(tiny, method):
    reward = (f"rl_method.rewards=['{CUSTOM}:early_words']", "rl_method.reward_weights=null")
    settings = ("train.max_steps=12", "train.lr=0.02", "rl_method.num_generations=8", "data.eval_fraction=0.3")
    result = tiny.train(TRL, f"rl_method={method}", *ONLINE, *reward, *settings, "rl_method.beta=0").read_result()
    assert result["eval"]["eval/reward"] > result["eval_before"]["eval/reward"] + 0.2
