"""Scores a pack in the shared layout: decides which of its tokens are computed, and in how many passes.

Tokens that predict no target are left out. Detached tokens, which need no gradient, may follow in a second pass
(detached.py).

docs/methods.md gives each method's least arithmetic. Here and elsewhere, a step also skips:
- a second copy of a shared prefix, a completion's last token, and an untrained tail;
- the head and most of the last layer at tokens that predict no target;
- the backward pass below the lowest trained layer;
- sampled completions that are masked, or whose advantage is 0 when `beta` is 0;
- a pass for the log-probs of the policy that sampled, which a rollout's first update gives unless dropout is on.

To save memory, a step computes these again:
- with gradient checkpointing, each recomputed layer and a trained head;
- a prompt in each pack that its rows span, and the forward pass of a long list;
- KTO's prompts whose activations cannot wait for the KL, for lack of room or with several packs under `zero3`;
- the head, where its logits are not kept: in `distill`, with an adapter on it, with `kernels.head=off`, and in full
  tuning if it is under about a fifth of the model.

KTO's mismatched completions stay in the trained pass, and so get a backward pass:
- on a GPU, if they are so few that another pass takes longer to launch than it saves: under 512 tokens for a hidden
  size of 4,096, 1,024 for 2,048, and four times that under `fsdp`;
- where two passes are impossible or would change the result: with `zero3` or `model.router_aux_loss_coef`, on a model
  that takes no packs or fails the check of this pass, and where RoPE's frequencies would change;
- on a hybrid model, if that is cheaper than running the mixers over the prompt again, as their state is not kept.

RLOO with `beta > 0` has one more forward pass a rollout, as its advantages need every log-prob before any backward.
"""

import numpy as np
import torch
from torch import Tensor

from runner.core.pack import Pack, filler_pack
from runner.core.pack_parts import Mask, SplitPack, needed_tokens, select_tokens, split_off_detached
from runner.scoring.attention import Attend, PackAttention
from runner.scoring.detached import ContextRelay
from runner.scoring.mixers import Mix
from runner.scoring.pass_runner import PassRunner
from runner_kernels.attention.tree import Tree


def score_forest(scorer: PassRunner, pack: Pack) -> tuple[Tensor, Tensor | None]:
    """Score the pack, in two passes if that saves work. Where passes are collective, all processes make as many."""
    pack = scorer.images.with_rotary_positions(pack)
    detached_pass = scorer.layout.detached_pass
    if detached_pass is None or scorer.read_out or not torch.is_grad_enabled():
        return _score_in_one_pass(scorer, pack)

    split = split_off_detached(pack, scorer.rope)
    if not scorer.all_reduce_max(split is not None and detached_pass.pays_for(split)):
        return _score_in_one_pass(scorer, pack)
    if split is not None:
        return score_split(scorer, split), None
    scored = _score_in_one_pass(scorer, pack)
    with torch.no_grad():
        _score_in_one_pass(scorer, filler_pack())
    return scored


def _score_in_one_pass(scorer: PassRunner, pack: Pack) -> tuple[Tensor, Tensor | None]:
    """Score the pack in one pass over its `computed_tokens`."""
    part = select_tokens(pack, computed_tokens(scorer, pack), np.arange(len(pack.targets)))
    blocks = scorer.images.blocks(part.ids, part.images)
    if scorer.router_options():  # the balancing loss reads the last layer at every token
        attend = scorer.tree_attention(part.end, part.positions, blocks=blocks)
    else:
        attend = scorer.tree_attention(part.end, part.positions, part.sources, blocks)
    values, balancing_loss = _run_pass(scorer, part, attend, scorer.tree_mixing(part.end))
    if scorer.read_out:
        values = scorer.read_out(pack, values)
    return values, balancing_loss


def score_split(scorer: PassRunner, split: SplitPack) -> Tensor:
    """Score the trained tokens, and then the detached ones without gradients. Return the pack's values."""
    relay = ContextRelay(split, scorer.upload)
    trained = split.trained
    blocks = scorer.images.blocks(trained.ids, trained.images)
    attend = scorer.tree_attention(trained.end, trained.positions, trained.sources, blocks)
    trained_values, _ = _run_pass(scorer, trained, *relay.keeping(attend, scorer.tree_mixing(trained.end)))

    queries = np.flatnonzero(split.is_detached)
    joined = Tree(*map(torch.from_numpy, (split.joined_end, split.joined_positions, queries)))
    attend = PackAttention(joined, scorer.choose_backend, blocks=scorer.images.blocks(split.joined_ids, trained.images))
    with torch.no_grad():
        continued = relay.continuing(attend, scorer.tree_mixing(split.joined_end))
        detached_values, _ = _run_pass(scorer, split.detached, *continued)
    return torch.cat([trained_values, detached_values]).index_select(0, scorer.upload(split.target_order))


def _run_pass(scorer: PassRunner, pack: Pack, attend: Attend, mix: Mix | None) -> tuple[Tensor, Tensor | None]:
    """Run the model on all of the pack's tokens, which context parallelism splits over processes."""
    if scorer.context_parallel is None:
        return scorer.score_tokens(pack, attend, mix)

    shard = scorer.context_parallel.shard(pack)
    values, _ = scorer.score_tokens(shard, scorer.context_parallel.wrap_attention(attend, len(pack)), None)
    return scorer.context_parallel.gather(values, scorer.upload(shard.target_indices), len(pack.targets)), None


def computed_tokens(scorer: PassRunner, pack: Pack) -> Mask:
    """Return which of the pack's tokens a single pass in the shared layout computes."""
    if scorer.router_options():  # the balancing loss reads every token
        return np.ones(len(pack), bool)
    return needed_tokens(pack, scorer.rope)
