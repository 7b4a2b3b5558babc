"""Checks at start-up, on a few tokens, that packing does not change what this model computes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.data.packing import Pack, build_pack
from runner.errors import Refusal
from runner.methods.base import Branch, Row
from runner.models.attention import IMPLEMENTATION, CannotPack
from runner.models.scorer import Scorer, evaluating, scores_by_role

log = logging.getLogger(__name__)


def probe(scorer: Scorer, *, with_gradients: bool = True) -> bool:
    """Refuses a model that cannot be packed. Returns whether any trained parameter takes no part in the loss.

    Without gradients, which under ZeRO-3 belong to DeepSpeed, only values are compared.
    """
    rows = _rows(scorer.plain_model.config.get_text_config().vocab_size)
    pack = build_pack(rows, pool_before=scorer.pool_before)
    wanted_backend, scorer.backend = scorer.backend, "sdpa"
    with evaluating(scorer), torch.set_grad_enabled(with_gradients):
        try:
            packed = _packed(scorer, pack)
            _compare(scorer, pack, packed, _unpacked(scorer, rows))
        except torch.OutOfMemoryError:
            raise
        except (CannotPack, TypeError, AttributeError, RuntimeError, ValueError, IndexError) as error:
            log.debug("The probe failed.", exc_info=True)
            raise Refusal(
                f"The packed engine cannot train this {scorer.plain_model.config.model_type} model: {error}. "
                "Set engine=trl, which pads instead of packing."
            ) from error
        if wanted_backend == "flex":
            scorer.backend = "flex" if _flex_agrees(scorer, pack, packed) else "sdpa"
    return packed.has_unused


@dataclass(frozen=True)
class _Outcome:
    values: Tensor
    gradient: Tensor | None = None  # of the last branch's values, with respect to each token's embedding
    has_unused: bool = False


def _rows(vocabulary: int) -> list[Row]:
    """Two trees. The last branch of the pack comes after a sibling and another tree, and must see neither."""

    def ids(first: int, count: int) -> list[int]:
        return [token % vocabulary for token in range(first, first + count)]

    return [
        Row(ids(10, 4), [Branch("earlier", ids(20, 3))]),
        Row(ids(11, 5), [Branch("earlier", ids(24, 4)), Branch("last", ids(28, 3))]),
    ]


@torch.no_grad()
def _unpacked(scorer: Scorer, rows: list[Row]) -> Tensor:
    """Each sequence on its own, through the model's own attention and head."""
    scorer.plain_model.set_attn_implementation("eager")
    values = []
    for row in rows:
        for branch in row.branches:
            ids = torch.tensor([row.prompt_ids + branch.ids], device=scorer.device)
            logits = scorer(ids)[0][0].float()
            if scorer.head is not None:
                logps = (logits[len(row.prompt_ids) - 1 : -1] / scorer.temperature).log_softmax(-1)
                logits = logps.gather(-1, ids[0, len(row.prompt_ids) :, None])[:, 0]
            values.append(logits)
    scorer.plain_model.set_attn_implementation(IMPLEMENTATION)
    return torch.cat(values)


@contextmanager
def _captured_embeddings(scorer: Scorer) -> Iterator[list[Tensor]]:
    captured: list[Tensor] = []

    def capture(module: Any, inputs: Any, output: Tensor) -> Tensor:
        captured.append(torch.zeros_like(output, requires_grad=True))
        return output + captured[-1]

    with scorer.plain_model.get_input_embeddings().register_forward_hook(capture):
        yield captured


def _packed(scorer: Scorer, pack: Pack) -> _Outcome:
    with _captured_embeddings(scorer) as captured:
        scores = scores_by_role(pack, scorer(pack)[0])
    values = torch.cat([scores["earlier"].logps, scores["last"].logps]).detach()
    if not torch.is_grad_enabled():
        return _Outcome(values)
    scores["last"].logps.sum().backward()
    has_unused = any(parameter.requires_grad and parameter.grad is None for parameter in scorer.parameters())
    scorer.zero_grad()
    assert captured[0].grad is not None
    return _Outcome(values, captured[0].grad[0].float(), has_unused)


def _compare(scorer: Scorer, pack: Pack, packed: _Outcome, expected: Tensor) -> None:
    # An exact test, whatever the dtype: a token that is not visible has no gradient at all.
    hidden_from_last = torch.from_numpy(pack.end < len(pack))
    if packed.gradient is not None and packed.gradient.cpu()[hidden_from_last].nan_to_num().any():
        raise CannotPack("one row leaks into the next, as it does through recurrent or convolution layers")
    is_rounded = scorer.dtype != torch.float32 or getattr(scorer.plain_model, "is_loaded_in_8bit", False)
    error = float((packed.values - expected).abs().mean() / expected.abs().mean().clamp(min=1))
    # A scalar head's outputs lie near 0, where rounding is a large part of them.
    if error > ((0.05 if scorer.head else 0.25) if is_rounded else 2e-4):
        raise CannotPack(f"packed and unpacked results differ by {error:.2%}")


def _flex_agrees(scorer: Scorer, pack: Pack, sdpa: _Outcome) -> bool:
    scorer.backend = "flex"
    try:
        flex = _packed(scorer, pack)
        error = max(
            float((actual - expected).norm() / expected.norm())
            for actual, expected in ((flex.gradient, sdpa.gradient), (flex.values, sdpa.values))
            if actual is not None and expected is not None
        )
        problem = None if error < (1e-2 if scorer.dtype == torch.float32 else 0.2) else f"it is off by {error:.0%}"
    except Exception as failure:  # the compiler's errors have no common class
        problem = f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"
    if problem:
        log.warning("FlexAttention failed its check here (%s). Using per-segment SDPA, which is slower.", problem)
    return problem is None
