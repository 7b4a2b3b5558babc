"""Decides at start-up whether a model's detached tokens get a pass of their own, and from how many on.

These are KTO's mismatched completions. If their log-probs differ in a separate pass, the log says so, and they stay in
the trained pass.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from runner.core.pack import build_pack
from runner.core.pack_parts import split_off_detached
from runner.scoring.attention import MODEL_ERRORS, summarize_error
from runner.scoring.layout import DetachedPass
from runner.scoring.paths import outermost_modules
from runner.scoring.probe import compare_values, probe_rows, reset_after_failed_pass
from runner.scoring.scorer import Scorer, evaluating

log = logging.getLogger(__name__)


def enable_detached_pass(scorer: Scorer) -> None:
    """Set the layout's `detached_pass`, if the model gives the same values in two passes as in one.

    Every process calls it, after `probe`.
    """
    # The balancing loss has a gradient at every token. ZeRO-3 frees a module's weights in the backward pass by a count
    # that each call resets, so after a second call it would keep them all.
    if not scorer.layout.shared or scorer.balances_experts or scorer.per_module_weights:
        return
    problem = _find_problem(scorer)
    if scorer.all_reduce_max(problem is not None):
        log.info(
            "Completions that need no gradient go through the backward pass too: in a pass of their own, %s.",
            problem or "a check failed",
        )
        return

    hidden = scorer.plain_model.get_input_embeddings().weight.shape[1]
    mixer_share = sum(map(_linear_weights, scorer.mixers)) / max(_linear_weights(scorer.backbone), 1)
    rule = DetachedPass.for_model(scorer.device.type, hidden, mixer_share, under_fsdp=isinstance(scorer, FSDPModule))
    scorer.layout = replace(scorer.layout, detached_pass=rule)


@torch.no_grad()
def _find_problem(scorer: Scorer) -> str | None:
    """Score the probe's rows in one pass and in two. Return what is wrong with the two, or None."""
    rows = probe_rows(scorer)
    trained, last = rows[-1].branches
    rows[-1] = replace(rows[-1], branches=[trained, replace(last, detached=True)])
    pack = build_pack(rows, pool_before=scorer.pool_before)
    split = split_off_detached(pack, scorer.rope)
    if split is None:
        return "they would get other RoPE frequencies"

    backend = scorer.backend
    scorer.backend = "sdpa"  # FlexAttention would compile a kernel for these few tokens
    try:
        with evaluating(scorer):
            return compare_values(scorer, scorer(split)[0], scorer(pack)[0])
    except torch.OutOfMemoryError:
        raise
    except MODEL_ERRORS as error:
        reset_after_failed_pass(scorer)
        return f"the model's code fails ({summarize_error(error)})"
    finally:
        scorer.backend = backend


def _linear_weights(module: nn.Module) -> int:
    """Return the number of weights in the module's linear layers, however they are stored or sharded."""
    layers: Iterable[Any] = outermost_modules(module, lambda _, layer: hasattr(layer, "out_features"))
    return sum(layer.in_features * layer.out_features for layer in layers)
