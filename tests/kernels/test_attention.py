import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from runner_kernels.attention import attention_reference, flex, tree_attention
from tests.kernels.support import TOLERANCE, assert_near, assert_same_function, forest, leaf

FORESTS = {
    "two tokens": [(2,)],
    "plain rows": [(5,), (1,), (33,)],
    "pairs": [(300, (41,), (270,)), (17, (1,), (9,))],
    "deep": [(20, (30, (7,), (8, (3,), (4,))), (1, (1,), (140,)), (5,)), (3, (2,), (2,))],
}


def heads(tree, query_heads=6, key_heads=2, width=8, value_width=8, grad=True):
    shapes = ((query_heads, width), (key_heads, width), (key_heads, value_width))
    return [leaf(1, len(tree), *shape, grad=grad).transpose(1, 2) for shape in shapes]


def random_tree(rng, depth):
    children = [random_tree(rng, depth - 1) for _ in range(rng.randrange(4) if depth else 0)]
    return (rng.choice([1, 2, 13, 64, 150]), *children)


def test_the_reference_is_causal_attention_along_each_path():
    tree = forest((3, (2,), (4,)), (2,))
    q, k, v = heads(tree)
    out = attention_reference(q, k, v, tree, scale=0.3)
    for path in ([0, 1, 2, 3, 4], [0, 1, 2, 5, 6, 7, 8], [9, 10]):
        alone = torch.nn.functional.scaled_dot_product_attention(
            *(x[:, :, path] for x in (q, k, v)), is_causal=True, scale=0.3, enable_gqa=True
        )
        assert_near(out[:, path], alone.transpose(1, 2), 1e-5)


@pytest.mark.parametrize("name", FORESTS)
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (7, None), (290, None), (None, 2.0), (24, 2.0)])
def test_matches_the_reference(either_matmul, name, window, softcap):
    tree = forest(*FORESTS[name])
    qkv, settings = heads(tree), {"scale": 0.4, "window": window, "softcap": softcap}
    assert_same_function(tree_attention(*qkv, tree, **settings), attention_reference(*qkv, tree, **settings), qkv)


@pytest.mark.parametrize("seed", range(9))
def test_random_forests_and_head_counts(either_matmul, seed):
    rng = random.Random(seed)
    tree = forest((3,), *(random_tree(rng, 2) for _ in range(2)))
    qkv = heads(tree, *[(3, 3, 5, 5), (4, 1, 16, 16), (4, 2, 12, 8)][seed % 3])
    settings = {"scale": 0.5, "window": rng.choice([None, 2, 65])}
    assert_same_function(tree_attention(*qkv, tree, **settings), attention_reference(*qkv, tree, **settings), qkv)


def test_editing_one_completion_changes_no_other_bit(either_matmul):
    tree = forest((50, (10,), (10,)), (30,))
    qkv = heads(tree, grad=False)
    before = tree_attention(*qkv, tree, scale=1.0)
    for x in qkv:
        x[:, :, 50:60] += 1
    changed = (tree_attention(*qkv, tree, scale=1.0) != before).flatten(2).any(2)[0]
    assert changed.nonzero()[:, 0].tolist() == list(range(50, 60))


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_autocast(either_matmul, softcap):
    tree = forest(*FORESTS["deep"])
    qkv = heads(tree)
    with torch.autocast("cpu", torch.bfloat16):
        out = tree_attention(*qkv, tree, scale=0.4, softcap=softcap)
    assert out.dtype == torch.bfloat16
    expected = attention_reference(*qkv, tree, scale=0.4, softcap=softcap)
    assert_same_function(out.float(), expected, qkv, TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("dropout", "softcap"), [(0.0, None), (0.5, None), (0.5, 3.0)])
def test_checkpointing_repeats_the_pass(either_matmul, reentrant, dropout, softcap):
    tree = forest(*FORESTS["deep"])
    x = leaf(3, 1, 2, len(tree), 8)

    def attend(x, dropout=dropout):
        return tree_attention(*x, tree, scale=0.4, dropout=dropout, softcap=softcap)

    gradients = []
    for run in (attend, lambda x: checkpoint(attend, x, use_reentrant=reentrant), lambda x: attend(x, 0.0)):
        torch.manual_seed(1)
        x.grad = None
        run(x).square().sum().backward()
        gradients.append(x.grad)
    assert_near(gradients[1], gradients[0], 1e-6)
    assert torch.allclose(gradients[2], gradients[0]) == (dropout == 0)


def test_a_plan_made_in_inference_mode_serves_training(either_matmul):
    tree = forest(*FORESTS["deep"])
    qkv = heads(tree)
    with torch.inference_mode():
        tree_attention(*qkv, tree, scale=1.0)
    assert_same_function(tree_attention(*qkv, tree, scale=1.0), attention_reference(*qkv, tree, scale=1.0), qkv)


@pytest.mark.parametrize(
    ("tokens", "settings", "message"),
    [
        (3, {"backend": "flash"}, "sdpa or flex"),
        (3, {"backend": "flex", "dropout": 0.1}, "dropout"),
        (4, {}, "4 tokens"),
    ],
)
def test_bad_calls_are_named(tokens, settings, message):
    with pytest.raises(ValueError, match=message):
        tree_attention(*heads(forest((3,))), forest((tokens,)), scale=1.0, **settings)


@pytest.mark.parametrize("window", [None, 100, 400])
def test_flex_blocks_cover_what_is_visible_and_skip_the_rest(window):
    tree = forest((600, (200,), (300, (5,), (130,))), (270,))
    mask = flex.block_mask(tree, window, torch.device("cpu"))
    tokens = torch.arange(2048)
    visible = tree.padded(2048).visible(tokens, tokens, window)
    assert torch.equal(mask.mask_mod(0, 0, tokens[:, None], tokens), visible)
    blocks = visible.view(16, 128, 16, 128).transpose(1, 2).flatten(2)
    computed = mask.to_dense()[0, 0].bool()
    assert computed[blocks.any(2)].all()
    without_window = flex.block_mask(tree, None, torch.device("cpu")).to_dense().sum()
    assert computed.sum() == blocks.any(2).sum() if window is None else computed.sum() < without_window
    for row in range(16):
        full = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]]
        assert full.tolist() == blocks[row].all(1).nonzero()[:, 0].tolist()


@pytest.mark.full
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_flex_matches_the_reference_and_compiles_once_per_bucket(softcap):
    cases = [("default", (300, (200,), (70,)), None), ("fail_on_recompile", (520, (9,), (333,)), 150)]
    for stance, shape, window in cases:
        tree = forest(shape, (40,))
        qkv, settings = heads(tree, 4, 2, 16, 16, grad=False), {"scale": 0.3, "window": window, "softcap": softcap}
        with torch.compiler.set_stance(stance):
            out = tree_attention(*qkv, tree, backend="flex", **settings)
        assert_near(out, attention_reference(*qkv, tree, **settings), 1e-5)
