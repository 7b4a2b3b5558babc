"""Recurrent and convolution layers follow the paths of a pack."""

import numpy as np
import pytest
import torch

from runner.core.pack import build_pack, leaf_paths
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.scoring import mixers
from runner.scoring.mixer_calls import KEPT_PER_TOKEN
from runner.scoring.mixers import StateCache
from runner.scoring.paths import batch_paths, pad_paths
from runner.scoring.probe import probe
from runner.scoring.scorer import Scorer, scores_by_role
from tests.support.families import FAMILIES, make_family
from tests.support.harness import assert_same_gradients
from tests.support.plain import answer_logps

CPU = torch.device("cpu")


def row_of(prompt, *completions):
    rng = np.random.default_rng(prompt)
    ids = [rng.integers(6, 64, count).tolist() for count in (prompt, *completions)]
    return Row(Prompt(ids[0]), [Branch("answer", [6 + index, *each]) for index, each in enumerate(ids[1:])])


def test_paths_lead_from_each_root_to_each_leaf():
    pack = build_pack(
        [Row(Prompt([7, 8]), [Branch("a", [1, 2]), Branch("b", [3])]), Row(Prompt([9]), [Branch("a", [4])])]
    )
    assert [path.tolist() for path in leaf_paths(pack.extended_to(50).end)] == [[0, 1, 2, 3], [0, 1, 4], [5, 6], [7]]


def test_padding_is_bounded_however_paths_differ():
    lengths = [2000, *range(900, 0, -7)]
    batches = batch_paths([np.arange(length) for length in lengths], 6000)
    assert sorted(len(path) for batch in batches for path in batch) == sorted(lengths)
    assert all(pad_paths(batch).size <= 6000 for batch in batches)
    assert sum(pad_paths(batch).size for batch in batches) < 1.2 * sum(lengths)


@pytest.mark.parametrize("trunks", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5", "granite4_h", "lfm2"])
def test_many_long_and_short_paths(family, trunks):
    """Without trunks, they are enough for several batches, whose activations are computed again."""
    model, rows = make_family(family, 64).eval(), [row_of(70, 1, 2, 2, 3, 3, 4, 4, 5, 40), row_of(3, 2, 1)]
    rows += [
        Row(Prompt(rows[0].prompt.ids[:30] + row_of(50).prompt.ids), row_of(1, 0, 2, 3).branches)
    ]  # a trunk on a trunk
    weights = {name: weight for name, weight in model.named_parameters() if "visual" not in name}

    def with_gradients(logps):
        return logps, dict(zip(weights, torch.autograd.grad(logps.sum(), list(weights.values())), strict=True))

    plain = [answer_logps(model, row.prompt.ids, branch.ids) for row in rows for branch in row.branches]
    expected, pack = with_gradients(torch.cat(plain)), build_pack(rows)
    assert sum(map(len, leaf_paths(pack.end))) > KEPT_PER_TOKEN * len(pack)
    scorer = Scorer(model, CPU)
    scorer.min_tokens_saved = 60
    if trunks:
        probe(scorer)
    assert scorer.layout.trunks == trunks
    actual = with_gradients(scores_by_role(pack, scorer(pack)[0])["answer"].logps)
    torch.testing.assert_close(actual[0], expected[0], atol=1e-4, rtol=1e-4)
    assert_same_gradients(actual[1], expected[1])


def test_a_mixer_s_projections_see_a_shared_token_once():
    scorer, pack, seen = Scorer(make_family("lfm2", 64), CPU), build_pack([row_of(30, 4, 6)]), []
    for projection in (scorer.mixers[0].in_proj, scorer.mixers[0].out_proj):
        projection.register_forward_hook(lambda _, inputs, output: seen.append(tuple(inputs[0].shape[:2])))
    scorer(pack)
    assert seen == [(1, 40), (1, 40)]  # without the two last tokens


def test_a_long_prompt_passes_through_a_mixer_once():
    scorer, seen = Scorer(make_family("qwen3_5", 64), CPU), []
    probe(scorer)
    scorer.mixers[0].norm.register_forward_hook(lambda _, inputs, output: seen.append(len(output) // 4))  # by head
    scorer(build_pack([row_of(200, 4, 6)]))
    assert seen == [200, 2 * 6]


def test_a_state_that_drops_its_gradient_is_not_used(monkeypatch):
    whole = StateCache.update_recurrent_state
    monkeypatch.setattr(StateCache, "update_recurrent_state", lambda self, state, *at: whole(self, state.detach(), *at))
    scorer = Scorer(make_family("granite4_h", 64), CPU)
    probe(scorer)
    assert scorer.layout.shared and not scorer.layout.trunks


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "nemotron_h", "gemma4"])  # the last has convolutions for audio
def test_mixers_are_found(family):
    assert len(Scorer(make_family(family, 64), CPU).mixers) == FAMILIES[family].has_mixers


@pytest.mark.parametrize(
    ("family", "missing"),
    [("qwen3_5", ["flash-linear-attention"]), ("lfm2", []), ("nemotron_h", ["mamba-ssm"])],
)
def test_missing_kernels_are_named(monkeypatch, family, missing):
    monkeypatch.setattr(mixers, "find_spec", lambda package: package == "causal_conv1d")
    assert mixers.missing_kernels(Scorer(make_family(family, 64), CPU).mixers) == missing
