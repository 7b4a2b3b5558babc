import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.core.pack import build_pack, split_into_packs, split_over_processes
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.scoring.scorer import Scorer, scores_by_role
from tests.support.tiny import make_model

# Few distinct tokens, and a common opening, so that prefixes often coincide.
tokens = st.lists(st.integers(0, 2), min_size=1, max_size=6)
prompts = st.builds(lambda opening, rest: Prompt([7] * opening + rest), st.sampled_from([0, 3, 9]), tokens)
rows = st.lists(
    st.builds(Row, prompts, st.lists(st.builds(Branch, st.sampled_from("ab"), tokens), min_size=1, max_size=3)),
    min_size=1,
    max_size=8,
)
seeded = settings(derandomize=True, deadline=None, database=None)


def test_a_pair_worked_by_hand():
    pack = build_pack([Row(Prompt([5, 6]), [Branch("chosen", [7, 8]), Branch("rejected", [9])])])
    assert pack.ids.tolist() == [5, 6, 7, 8, 9]
    assert pack.positions.tolist() == [0, 1, 2, 3, 2]
    assert pack.end.tolist() == [5, 5, 4, 4, 5]
    assert list(zip(pack.sources.tolist(), pack.targets.tolist(), strict=True)) == [(1, 7), (1, 9), (2, 8)]


def test_a_system_prompt_is_computed_once_for_all_rows():
    system = list(range(100, 130))
    assert len(build_pack([Row(Prompt([*system, n]), [Branch("a", [1, 2])]) for n in range(5)])) == 30 + 5 * 3


@seeded
@given(rows)
def test_each_target_is_scored_once_and_sees_exactly_its_own_sequence(rows):
    pack = build_pack(rows)
    assert len(pack) <= sum(row.tokens for row in rows)
    for name, role in pack.roles.items():
        found = []
        for target in role.target:
            source = pack.sources[target]
            visible = np.flatnonzero((np.arange(len(pack)) <= source) & (source < pack.end))
            assert pack.positions[visible].tolist() == list(range(len(visible)))
            found.append([*pack.ids[visible], pack.targets[target]])
        branches = [(row, branch) for row in rows for branch in row.branches if branch.role == name]
        assert found == [row.prompt.ids + b.ids[: n + 1] for row, b in branches for n in range(len(b.ids))]


@seeded
@given(rows, st.integers(2, 80), st.integers(1, 5))
def test_every_row_lands_in_one_pack_within_the_budget(rows, budget, processes):
    shares = split_over_processes(rows, processes)
    parts = [part for share in shares for part in split_into_packs(share, budget)]
    assert sorted(id(row) for part in parts for row in part) == sorted(map(id, rows))
    assert all(len(part) == 1 or len(build_pack(part)) <= budget for part in parts)
    assert sum(map(bool, shares)) == min(processes, len(rows))


def test_shares_are_balanced_by_tokens_not_rows():
    rows = [Row(Prompt([n] * length), [Branch("a", [1])]) for n, length in enumerate([99, 24, 24, 24, 24])]
    assert [sum(row.tokens for row in share) for share in split_over_processes(rows, 2)] == [100, 100]


def random_rows(seed):
    rng = random.Random(seed)

    def ids(low, high):
        return [rng.randrange(6, 60) for _ in range(rng.randint(low, high))]

    system = ids(10, 10)
    return [
        Row(Prompt(system + ids(2, 40)), [Branch(f"{n}a", ids(1, 30)), Branch(f"{n}b", ids(1, 30))]) for n in range(4)
    ]


@torch.no_grad()
def logps_of(scorer, rows):
    pack = build_pack(rows)
    return {role: scores.logps for role, scores in scores_by_role(pack, scorer(pack)[0]).items()}


def test_editing_one_row_leaves_the_others_unchanged():
    scorer, rows = Scorer(make_model(), torch.device("cpu")), random_rows(0)
    edited = [
        *rows[:1],
        Row(Prompt([*rows[1].prompt.ids[:-1], 61]), [Branch("1a", [62] * 9), rows[1].branches[1]]),
        *rows[2:],
    ]
    before, after = logps_of(scorer, rows), logps_of(scorer, edited)
    assert not torch.allclose(before["1b"], after["1b"], atol=1e-3)
    for role in before.keys() - {"1a", "1b"}:
        torch.testing.assert_close(after[role], before[role], atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_last_mlp_skips_unread_positions_of_a_pack_and_of_nothing_else(checkpointing):
    model, ids, pack = make_model().train(), torch.arange(6, 30)[None], build_pack(random_rows(0))
    expected = model(ids).logits
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    scorer, lengths = Scorer(model, torch.device("cpu")), []
    model.model.layers[-1].mlp.up_proj.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))

    logps = scorer(pack)[0]
    scorer(build_pack(random_rows(1)))  # between the forward pass and its repetition
    logps.sum().backward()

    assert lengths[::2] == [len(set(pack.sources.tolist()))] * (1 + checkpointing) and lengths[0] < len(pack)
    model.set_attn_implementation("sdpa")
    torch.testing.assert_close(model(ids).logits, expected)


def test_two_scorers_can_share_a_model():
    model, rows = make_model(), random_rows(1)
    first = Scorer(model, torch.device("cpu"))
    expected = logps_of(first, rows)
    for scorer in (Scorer(model, torch.device("cpu")), first):
        torch.testing.assert_close(logps_of(scorer, rows), expected)


@pytest.mark.full  # it compiles
def test_flex_attention_forward_equals_sdpa():
    model, rows = make_model("gemma2", head_dim=16), random_rows(1)
    expected = logps_of(Scorer(model, torch.device("cpu")), rows)
    torch.testing.assert_close(logps_of(Scorer(model, torch.device("cpu"), backend="flex"), rows), expected)
