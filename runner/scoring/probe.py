"""Finds at start-up, on a few tokens, the fastest layout that does not change what a model computes.

The probe scores two small trees one sequence at a time, by the model's unchanged code. It then tries the layouts from
the fastest down, and keeps the first that gives the same values and lets no token see another branch.

The trees have 19 tokens in all. A layout passes if these three things hold:

- Its log-probs equal those of the model's own forward pass with eager attention, whose scores are kept in fp32.
  `runner_kernels.tolerance` has the limits, and a NaN fails.
- No gradient at all reaches a token that should be hidden. Under ZeRO-3 only values are compared.
- For the shared layout, the attention takes nothing that a pack cannot express, such as a selection of keys.

A layout that fails leaves no trace in the weights, the gradients or a sharded strategy. `plan` runs the same probe in
fp32 on a miniature (miniature.py).
"""

import inspect
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from runner.core.errors import Refusal
from runner.core.pack import Pack, build_pack
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.models.adapters.attaching import virtual_tokens
from runner.models.subclass import original_class
from runner.scoring.attention import EAGER_IN_FP32, MODEL_ERRORS, CannotPack, summarize_error
from runner.scoring.forest_passes import computed_tokens
from runner.scoring.layout import Layout
from runner.scoring.paths import split_into_sequences
from runner.scoring.requests import ModelCall
from runner.scoring.scorer import Scorer, evaluating, scores_by_role

log = logging.getLogger(__name__)


class Unusable(Refusal):
    """A refusal of a model whose unmodified code fails, or gives non-finite values, even on a single sequence."""

    def __init__(self, model_type: str, reason: str, fix: str) -> None:
        super().__init__(f"This {model_type} model cannot score text: {reason}. {fix}")
        self.reason = reason


@dataclass(frozen=True)
class _PackResult:
    """What one forward and backward pass over the probe's pack gave."""

    values: Tensor  # [targets], in the order of the rows and their branches
    gradient: Tensor | None = None  # [tokens, hidden], of the last branch's values by each token's embedding
    has_unused_parameters: bool = False


def probe(scorer: Scorer, *, with_gradients: bool = True) -> bool:
    """Set the scorer's layout and backend. Return whether any trained parameter takes no part in the loss.

    Without gradients, which under ZeRO-3 belong to DeepSpeed, only values are compared.
    """
    rows = probe_rows(scorer)
    wanted_backend = scorer.backend
    scorer.backend = "sdpa"
    with evaluating(scorer), torch.set_grad_enabled(with_gradients):
        if virtual_tokens(scorer.model):
            reason = "a pack has no place for its virtual tokens"
            scorer.set_layout(Layout(shared=False, reason=reason, plain_head=False))

        result = None
        if scorer.layout.shared:
            result = _choose_layout(scorer, rows)
        if result is None:
            result = _run_pack(scorer, build_pack(rows, pool_before=scorer.pool_before, shared=False))
        elif wanted_backend == "flex" and scorer.layout.shared:  # its kernels are tried as they are first needed
            scorer.backend = "flex"
            _run_pack(scorer, build_pack(rows, pool_before=scorer.pool_before))
            if not scorer.flex.is_used:
                scorer.backend = "sdpa"
    return result.has_unused_parameters


def probe_rows(scorer: Scorer) -> list[Row]:
    """Return the two small rows that the probe scores.

    Once packed, the last branch comes after a sibling and another tree, and must see neither.
    """
    vocab_size = scorer.plain_model.config.get_text_config().vocab_size

    def ids(first: int, count: int) -> list[int]:
        """Return `count` consecutive token ids."""
        return [token % vocab_size for token in range(first, first + count)]

    # A pack orders rows and branches by their tokens. In a small vocabulary the ids wrap round, which must not change
    # that order or make two beginnings equal.
    prompt_starts = (10, 11)
    sibling_starts = (24, 28)
    if vocab_size <= max(sibling_starts):
        prompt_starts = (vocab_size - 2, vocab_size - 1)
        sibling_starts = prompt_starts
    siblings = [Branch("earlier", ids(sibling_starts[0], 4)), Branch("last", ids(sibling_starts[1], 3))]
    return [
        Row(Prompt(ids(prompt_starts[0], 4)), [Branch("earlier", ids(20, 3))]),
        Row(Prompt(ids(prompt_starts[1], 5)), siblings),
    ]


def reset_after_failed_pass(scorer: Scorer) -> None:
    """Clear what an error in mid-pass leaves behind: gradients, and FSDP's gathered weights and waiting hooks."""
    if isinstance(scorer, FSDPModule) and _can_reset(scorer):
        scorer.reset_iter_state()
    scorer.zero_grad()


def _can_reset(scorer: Scorer) -> bool:
    """True if the scorer can go on after a failed backward pass.

    torch 2.11's FSDP cannot. Its next pass finishes what a broken forward pass began, but not a backward one.
    """
    return not isinstance(scorer, FSDPModule) or hasattr(scorer, "reset_iter_state")


def _choose_layout(scorer: Scorer, rows: list[Row]) -> _PackResult | None:
    """Leave the scorer in the first layout that is right on every process, and return its result.

    The last resort, one sequence at a time, is not tried here and gives None.
    """
    pack = build_pack(rows, pool_before=scorer.pool_before)
    mlp_calls_before = scorer.skipper.mlp_calls
    expected = _expected_values(scorer, rows)
    sequences = sum(len(row.branches) for row in rows)
    loops = scorer.skipper.mlp_calls - mlp_calls_before > sequences

    reason = None  # why the model cannot take a pack
    for layout in _candidate_layouts(scorer, loops):
        if not layout.shared:
            layout = replace(layout, reason=reason)
        scorer.set_layout(layout)
        result, problem = _try_layout(scorer, pack, expected, blame_model=not layout.shared)
        failed_anywhere = scorer.all_reduce_max(problem is not None)
        if not failed_anywhere:
            if result and layout.shared and scorer.mixers and not scorer.per_module_weights and _can_reset(scorer):
                _enable_trunks_if_correct(scorer, pack, expected, result)
            return result
        if layout.shared:
            reason = problem or "it failed its check on another process"
    scorer.set_layout(Layout(shared=False, reason=reason, plain_head=False))
    return None


def _candidate_layouts(scorer: Scorer, loops: bool) -> list[Layout]:
    """Return the layouts that share prompts and may suit the model, fastest first."""
    layouts = [Layout(loops=loops)]
    if scorer.head is None:
        return layouts
    layouts.append(Layout(plain_head=False, loops=loops))
    # Beyond this size, which the probe never reaches, equal tokens tie for a place, and padding would break the tie.
    if not hasattr(scorer.plain_model.config.get_text_config(), "keep_window_size"):
        layouts.append(Layout(shared=False, plain_head=False, shared_linears=True))
    return layouts


def _enable_trunks_if_correct(scorer: Scorer, pack: Pack, expected: Tensor, without_trunks: _PackResult) -> None:
    """Set the layout's `trunks` if mixers can continue from a shared prompt's state with equal values and gradients.

    A kernel may give the right values from a state and still drop the gradient that passes through it.
    """
    previous_layout = scorer.layout
    min_tokens_saved = scorer.min_tokens_saved
    scorer.layout = replace(previous_layout, trunks=True)
    scorer.min_tokens_saved = 1  # so that the probe's short prompt becomes a trunk
    result, problem = _try_layout(scorer, pack, expected, blame_model=True)
    scorer.min_tokens_saved = min_tokens_saved

    if not problem and result and result.gradient is not None and without_trunks.gradient is not None:
        error = float((result.gradient - without_trunks.gradient).norm() / without_trunks.gradient.norm())
        if not error <= scorer.rounding_tolerance("gradients"):  # written so that NaN fails
            problem = f"gradients differ by {error:.0%}"
    if scorer.all_reduce_max(problem is not None):
        log.info(
            "The model's recurrent layers repeat shared prompts: from a kept state, %s.", problem or "a check failed"
        )
        scorer.layout = previous_layout


def _try_layout(
    scorer: Scorer, pack: Pack, expected: Tensor, *, blame_model: bool
) -> tuple[_PackResult | None, str | None]:
    """Run the pack in the scorer's layout. Return the result if it ran, and what is wrong if anything is.

    An error that our code raised is a bug and is raised again, unless `blame_model`.
    """
    try:
        result = _run_pack(scorer, pack)
        return result, _find_problem(scorer, pack, result, expected)
    except torch.OutOfMemoryError:
        raise
    except CannotPack as error:
        problem = str(error)
    except MODEL_ERRORS as error:
        if not blame_model and _is_raised_by_runner(error):
            raise
        log.debug("The probe failed.", exc_info=True)
        problem = f"its code does not run on a pack ({summarize_error(error)})"
    reset_after_failed_pass(scorer)
    return None, problem


def _is_raised_by_runner(error: Exception) -> bool:
    """True if our code raised the error, and not the model's. torch raises on behalf of whoever called it."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    innermost = next(name for name in reversed(packages) if name not in ("torch", "numpy"))
    return innermost in ("runner", "runner_kernels")


@torch.no_grad()
def _expected_values(scorer: Scorer, rows: list[Row]) -> Tensor:
    """Return the rows' log-probs or scores, [targets], from one plain call of the model for each branch.

    Raise `Unusable` if they are not finite.
    """
    values = []
    for row in rows:
        prompt_length = len(row.prompt)
        for branch in row.branches:
            ids = torch.tensor([row.prompt.ids + branch.ids], device=scorer.device)
            logits = _plain_logits(scorer, ids)
            if scorer.head is None:
                values.append(logits)
            else:
                logps = (logits[prompt_length - 1 : -1] / scorer.temperature).log_softmax(-1)
                values.append(logps.gather(-1, ids[0, prompt_length:, None])[:, 0])

    expected = torch.cat(values)
    if not expected.isfinite().all():
        fix = "Check its weights."
        if scorer.dtype == torch.float16:
            fix = "Set hardware.dtype=bf16 or fp32."
        raise Unusable(scorer.plain_model.config.model_type, "its outputs are not finite", fix)
    return expected


def _plain_logits(scorer: Scorer, ids: Tensor) -> Tensor:
    """Return one sequence's logits through the model's eager attention and head: [tokens, vocabulary], or a score.

    Raise `Unusable` if the model's code fails.
    """
    attention = "eager" if scorer.dtype == torch.float32 else EAGER_IN_FP32
    try:
        output, _ = scorer(ModelCall({"input_ids": ids, "use_cache": False}, attention=attention))
    except torch.OutOfMemoryError:
        raise
    except MODEL_ERRORS as error:
        if _is_raised_by_runner(error):
            raise
        model_type = scorer.plain_model.config.model_type
        raise Unusable(model_type, summarize_error(error), "Set model.path to a causal language model.") from error
    return output.logits[0].float()


def _run_pack(scorer: Scorer, pack: Pack) -> _PackResult:
    """Score the probe's pack, and if gradients are on, differentiate its last branch's values."""
    with _embedding_offsets(scorer) as offsets:
        scores = scores_by_role(pack, scorer(pack)[0])
    values = torch.cat([scores["earlier"].logps, scores["last"].logps]).detach()
    if not torch.is_grad_enabled():
        return _PackResult(values)

    try:
        scores["last"].logps.sum().backward()
    except Exception as error:
        if _can_reset(scorer):
            raise
        raise Refusal(
            f"A check of this model failed in its backward pass ({summarize_error(error)}), and this torch's FSDP "
            "cannot go on after that. Upgrade torch, or set hardware.strategy=ddp or zero2."
        ) from error
    has_unused = any(parameter.requires_grad and parameter.grad is None for parameter in scorer.parameters())
    scorer.zero_grad()

    gradient = None
    if offsets and offsets[0].grad is not None:
        gradient = offsets[0].grad.flatten(0, -2).float()
    return _PackResult(values, gradient, has_unused)


@contextmanager
def _embedding_offsets(scorer: Scorer) -> Iterator[list[Tensor]]:
    """Add zeros to the token embeddings in each call, and yield the list of them. They collect the gradients."""
    offsets: list[Tensor] = []

    def add_offset(module: Any, inputs: Any, output: Tensor) -> Tensor:
        """Return the embeddings plus zeros that need a gradient."""
        offsets.append(torch.zeros_like(output, requires_grad=True))
        return output + offsets[-1]

    with scorer.plain_model.get_input_embeddings().register_forward_hook(add_offset):
        yield offsets


def _find_problem(scorer: Scorer, pack: Pack, result: _PackResult, expected: Tensor) -> str | None:
    """Return why the scorer's layout is wrong for this model, or None if it is right."""
    if not all(part.isfinite().all() for part in (result.values, result.gradient) if part is not None):
        return "its results in a pack are not finite"
    if scorer.layout.shared:
        problem = _find_structural_problem(scorer)
        if problem:
            return problem
    if result.gradient is not None and _leaks_across_branches(scorer, pack, result.gradient):
        return "one row leaks into the next"
    return compare_values(scorer, result.values, expected)


def compare_values(scorer: Scorer, values: Tensor, expected: Tensor) -> str | None:
    """Return by how much the log-probs or scores differ from the expected ones, or None if rounding explains it."""
    error = float((values - expected).abs().mean() / expected.abs().mean().clamp(min=1))
    if error <= scorer.rounding_tolerance("logprobs" if scorer.head else "scores"):
        return None
    return f"packed and unpacked results differ by {error:.2%}"


def _leaks_across_branches(scorer: Scorer, pack: Pack, gradient: Tensor) -> bool:
    """True if the last branch depends on a token that it must not see.

    The test is exact, whatever the dtype: a token that is not visible has no gradient at all.
    """
    if scorer.layout.shared:
        tokens = np.flatnonzero(computed_tokens(scorer, pack))
    else:
        tokens = split_into_sequences(pack, int, batched=True)[0].paths.flatten()
    if len(gradient) != len(tokens):
        return True
    is_hidden_from_last = torch.from_numpy(pack.end[tokens] < len(pack))
    return bool(gradient.cpu()[is_hidden_from_last].any())


def _find_structural_problem(scorer: Scorer) -> str | None:
    """Inspect the model for a reason why it cannot take the shared layout, and return that reason or None.

    These are faults whose effect on a few tokens could be hidden by 16-bit rounding.
    """
    head = scorer.plain_model.get_output_embeddings()
    if (
        scorer.layout.plain_head
        and isinstance(head, nn.Linear)
        and getattr(original_class(head), "forward", None) is not nn.Linear.forward
    ):
        return "its head is more than a product"
    if scorer.mixers and not any(mixer.has_mixed for mixer in scorer.mixers):
        return "its layers do not pass arguments on to their recurrent parts"
    if not scorer.has_attended:
        if scorer.mixers:  # a model of mixers alone needs neither attention nor positions
            return None
        return "its attention does not go through transformers' attention interface"
    if "position_ids" not in inspect.signature(scorer.backbone.forward).parameters:
        return "it takes no positions"
    tables = (table for name, table in scorer.backbone.named_modules() if name.endswith("position_embeddings"))
    if any(getattr(table, "padding_idx", None) is not None for table in tables):
        return "it counts positions from its padding token"
    return None
