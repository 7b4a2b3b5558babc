"""The pass without gradients that follows a trained one, against a single pass over the whole pack."""

from dataclasses import replace

import pytest
import torch

from runner.core.pack import build_pack
from runner.core.pack_parts import needed_tokens, split_off_detached
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.models.policy import recompute_layers
from runner.scoring.detached import ContextRelay
from runner.scoring.detached_probe import enable_detached_pass
from runner.scoring.layout import DetachedPass
from runner.scoring.probe import probe
from runner.scoring.scorer import Scorer
from tests.support.families import FAMILIES, make_family
from tests.support.harness import assert_same_gradients, gradients_of
from tests.support.tiny import make_model

CPU = torch.device("cpu")
SYSTEM = list(range(50, 59))


def kto_row(prompt, completion, mismatched, trained=None):
    return Row(Prompt(prompt), [Branch("own", completion, trained), Branch("other", mismatched, detached=True)])


ROWS = [
    kto_row([*SYSTEM, 7, 8], list(range(20, 29)), list(range(10, 19))),
    kto_row([*SYSTEM, 9], [20, 21, 22], [20, 21, 22, *range(30, 42)]),  # it continues the trained completion
    kto_row([6, 7, 8], [11, 12, 13, 14], [11, 12]),  # it lies within it
    kto_row([9, 7], [11, 12], list(range(40, 48)), trained=[False, False]),  # nothing of the row is trained
]


def no_regime(length):
    return 0


def probed(model, **options):
    scorer = Scorer(model.train(), CPU, **options)
    probe(scorer)
    enable_detached_pass(scorer)
    return scorer


def passes(scorer, pack):
    """The pack's values, their gradients, and each pass's tokens with whether it had gradients."""
    seen = []
    embeddings = scorer.plain_model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, ids, out: seen.append((out.shape[1], torch.is_grad_enabled()))):
        values, _ = scorer(pack)
    scorer.zero_grad()
    values[: pack.live].square().sum().backward()
    return values.detach(), gradients_of(dict(scorer.named_parameters())), seen


def assert_equals_one_pass(scorer, pack):
    values, gradients, seen = passes(scorer, pack)
    scorer.layout = replace(scorer.layout, detached_pass=None)
    expected_values, expected_gradients, _ = passes(scorer, pack)
    torch.testing.assert_close(values, expected_values, rtol=1e-4, atol=1e-4)
    assert_same_gradients(gradients, expected_gradients)
    return seen


def test_the_parts_of_a_pack():
    pack = build_pack([kto_row([1, 2], [5, 6, 7, 8], [3, 4, 9], trained=[True, True, False, False])])
    assert pack.ids[needed_tokens(pack, no_regime)].tolist() == [1, 2, 3, 4, 5]
    split = split_off_detached(pack, no_regime)
    assert (split.trained.ids.tolist(), split.trained.targets.tolist(), split.trained.live) == ([1, 2, 5], [5, 6, 3], 2)
    assert (split.detached.ids.tolist(), split.detached.positions.tolist()) == ([3, 4], [2, 3])
    assert (split.context.tolist(), split.is_detached.tolist()) == ([0, 1], [False, False, True, True])


@pytest.mark.parametrize(
    "family",
    [name if name in ("llama", "lfm2", "gemma4") else pytest.param(name, marks=pytest.mark.full) for name in FAMILIES],
)
def test_detached_tokens_follow_without_gradients(family):
    model = make_family(family, 64)
    scorer = probed(model)
    recompute_layers(model, 1, reentrant=family == "llama")
    assert assert_equals_one_pass(scorer, build_pack(ROWS)) == [(28, True), (29, False)]


def test_a_mixer_does_not_repeat_a_long_prompt_for_a_few_tokens():
    pack = build_pack([kto_row(list(range(6, 60)), [7, 8, 9], [10, 11, 12])])
    assert len(passes(probed(make_family("lfm2", 64)), pack)[2]) == 1
    assert len(passes(probed(make_model()), pack)[2]) == 2


def test_a_pack_stays_whole_if_a_part_would_get_other_rope_frequencies():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    scorer = probed(make_model(max_position_embeddings=22, rope_parameters=rope))
    assert len(passes(scorer, build_pack(ROWS[:1]))[2]) == 2
    pack = build_pack(ROWS)
    assert passes(scorer, pack)[2] == [(len(pack), True)]


def test_the_balancing_loss_keeps_every_token_in_the_trained_pass():
    pack = build_pack(ROWS)
    assert passes(probed(make_model("mixtral"), balances_experts=True), pack)[2] == [(len(pack), True)]


def test_a_process_with_nothing_to_detach_joins_the_second_pass_of_another():
    scorer = probed(make_model())
    scorer.all_reduce_max = lambda count: 1
    assert assert_equals_one_pass(scorer, build_pack(ROWS[2:3])) == [(6, True), (1, False)]


def test_a_model_that_fails_the_check_keeps_one_pass(monkeypatch):
    monkeypatch.setattr(ContextRelay, "_keep", lambda relay, x, dim: relay._kept.append(x[:, :, relay._context] * 0))
    assert probed(make_model()).layout.detached_pass is None


def test_a_gpu_makes_the_pass_only_for_enough_tokens():
    rule = DetachedPass.for_model("cuda", 4096, 0.0, under_fsdp=False)
    few, many = (build_pack([kto_row([1, 2], [3] * 100, [4] * length)]) for length in (400, 600))
    assert (rule.kept_tokens(few), rule.kept_tokens(many)) == (502, 101)
