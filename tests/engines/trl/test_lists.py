"""Lists of answers on the packed engine against the same pairs on TRL's trainers."""

import pytest
import torch

from runner.methods.dpo_losses import LOSSES
from tests.engines.packed.test_exactness import SETTINGS
from tests.engines.trl.support import assert_same, on_both, shared_metrics
from tests.support.lists import FOUR_ANSWERS, as_separate_pairs, list_data, list_rows
from tests.support.tiny import column, final_weights, write_jsonl

# With plain SGD the weights move by the gradients, so equal weights mean equal gradients at every step.
IN_ORDER_WITH_SGD = ("data.shuffle=false", "train.optimizer=sgd", "train.lr=0.1", "train.max_grad_norm=0")
EVALUATED = "data.eval_fraction=0.2"


@pytest.mark.parametrize("method", ["dpo", "simpo", "reward"])
def test_lists_equal_their_pairs_as_separate_rows_on_trl(tiny, tmp_path, method):
    rows = list_rows(FOUR_ANSWERS, count=9)
    lists = write_jsonl(tmp_path / "lists.jsonl", rows)
    pairs = write_jsonl(tmp_path / "pairs.jsonl", as_separate_pairs(rows))
    common = [f"rl_method={method}", *SETTINGS[method], *IN_ORDER_WITH_SGD, "train.max_steps=3", "train.warmup=0"]
    packed = tiny.train(*common, f"data.path={lists}", "train.batch_size=3")
    trl = tiny.train(*common, f"data.path={pairs}", "train.batch_size=18", "engine=trl")

    assert_same(packed, trl, ["loss", "grad_norm"], rel=1e-4)
    torch.testing.assert_close(final_weights(packed), final_weights(trl), rtol=1e-3, atol=1e-5)
    assert min(column(packed, "grad_norm")) > 0.01


def test_a_step_of_four_answers_computes_at_most_a_third_of_trls_tokens(tiny, tmp_path):
    # The hardest case: short prompts, long answers, and no padding on TRL.
    data = list_data(tmp_path, FOUR_ANSWERS, prompt_words=(1, 1), answer_words=(30, 30))
    packed, trl = on_both(tiny, data, "train.max_steps=1", "train.batch_size=2", trl=["engine.micro_batch=1"])
    assert 3 * column(packed, "tokens")[0] <= column(trl, "tokens")[0]


@pytest.mark.parametrize(
    "method",
    ["orpo", *(pytest.param(name, marks=pytest.mark.full) for name in ("dpo", "ipo", "simpo", "cpo", "reward"))],
)
def test_both_engines_take_the_same_steps_on_unequal_lists(tiny, tmp_path, method):
    settings = [f"rl_method={method}", *SETTINGS[method], list_data(tmp_path), EVALUATED, "train.max_steps=2"]
    packed, trl = on_both(tiny, *settings, "train.warmup=0")
    assert_same(packed, trl, shared_metrics(packed, trl))
    assert "eval/loss" in shared_metrics(packed, trl)


@pytest.mark.full
@pytest.mark.parametrize("size", ["engine.micro_batch=1", "engine.micro_batch=64", "train.pack_tokens=200"])
def test_the_micro_batch_counts_pairs_and_changes_no_step(tiny, tmp_path, size):
    packed, trl = on_both(tiny, "rl_method=cpo", list_data(tmp_path), trl=[size])
    assert_same(packed, trl)


@pytest.mark.full
def test_the_other_losses_of_dpo(tiny, tmp_path):
    names = [*LOSSES, "sigmoid", "sft"]
    weights = ",".join(str(1 + index / 4) for index in range(len(names)))
    keys = [f"loss_type=[{','.join(names)}]", f"loss_weights=[{weights}]", "label_smoothing=0.2", "discopop_tau=0.3"]
    settings = [f"rl_method.{key}" for key in [*keys, "beta=0.5"]]
    assert_same(*on_both(tiny, *settings, list_data(tmp_path), "train.max_steps=3"), rel=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "on_trl"),
    [
        ("rl_method=sft", []),
        ("rl_method=sft data.threshold=1", ["engine.micro_batch=2"]),
        ("rl_method=kto", []),
        ("rl_method=kto data.threshold=2", []),
        ("data.streaming=true", []),
    ],
)
def test_other_ways_to_read_lists(tiny, tmp_path, settings, on_trl):
    data = list_data(tmp_path, [[2, 2, 0], [3, 1, 3, 3], [0, 1]])  # SFT has up to three best answers to a prompt
    packed, trl = on_both(tiny, data, *settings.split(), EVALUATED, trl=on_trl)
    assert_same(packed, trl, ["rows", "loss", "grad_norm", "eval/loss"])
