"""Finds at start-up, on a few tokens, the fastest layout that does not change what a model computes."""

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
from runner.scoring.attention import EAGER_IN_FP32, CannotPack
from runner.scoring.layout import Layout
from runner.scoring.scorer import OwnForward, Scorer, evaluating, scores_by_role
from runner.scoring.sequences import sequences_of

log = logging.getLogger(__name__)

# What a model's code raises on input that it was not written for.
MODEL_ERRORS = (TypeError, AttributeError, RuntimeError, ValueError, LookupError, AssertionError)


class Unusable(Refusal):
    """The model gives no result even for one sequence, by its own code."""

    def __init__(self, model_type: str, reason: str, fix: str) -> None:
        super().__init__(f"This {model_type} model cannot score text: {reason}. {fix}")
        self.reason = reason


def probe(scorer: Scorer, *, with_gradients: bool = True) -> bool:
    """Sets the scorer's layout. Returns whether any trained parameter takes no part in the loss.

    Without gradients, which under ZeRO-3 belong to DeepSpeed, only values are compared.
    """
    rows = probe_rows(scorer)
    wanted_backend, scorer.backend = scorer.backend, "sdpa"
    with evaluating(scorer), torch.set_grad_enabled(with_gradients):
        if virtual_tokens(scorer.model):
            scorer.use(Layout(False, "a pack has no place for its virtual tokens", plain_head=False))
        outcome = _share_prompts(scorer, rows) if scorer.layout.shared else None
        if outcome is None:
            return _packed(scorer, build_pack(rows, pool_before=scorer.pool_before, shared=False)).has_unused
        if wanted_backend == "flex" and scorer.layout.shared:  # its kernels are tried as they are first needed
            scorer.backend = "flex"
            _packed(scorer, build_pack(rows, pool_before=scorer.pool_before))
            scorer.backend = "flex" if scorer.flex.is_used else "sdpa"
    return outcome.has_unused


@dataclass(frozen=True)
class _Outcome:
    values: Tensor
    gradient: Tensor | None = None  # of the last branch's values, with respect to each token's embedding
    has_unused: bool = False


def probe_rows(scorer: Scorer) -> list[Row]:
    """Two trees. The last branch of the pack comes after a sibling and another tree, and must see neither."""
    vocabulary = scorer.plain_model.config.get_text_config().vocab_size

    def ids(first: int, count: int) -> list[int]:
        return [token % vocabulary for token in range(first, first + count)]

    # A pack orders rows and branches by their tokens. In a small vocabulary the ids wrap round, which must not change
    # that order or make two beginnings equal.
    prompts, siblings = (10, 11), (24, 28)
    if vocabulary <= max(siblings):
        prompts = siblings = (vocabulary - 2, vocabulary - 1)
    return [
        Row(Prompt(ids(prompts[0], 4)), [Branch("earlier", ids(20, 3))]),
        Row(Prompt(ids(prompts[1], 5)), [Branch("earlier", ids(siblings[0], 4)), Branch("last", ids(siblings[1], 3))]),
    ]


def _share_prompts(scorer: Scorer, rows: list[Row]) -> _Outcome | None:
    """Leaves the scorer in the first layout that is right. The last resort, one sequence at a time, has no outcome."""
    calls = scorer.skipper.calls
    pack, expected = build_pack(rows, pool_before=scorer.pool_before), _unpacked(scorer, rows)
    loops = scorer.skipper.calls - calls > sum(len(row.branches) for row in rows)
    layouts = [Layout(loops=loops)]
    if scorer.head is not None:
        layouts.append(Layout(plain_head=False, loops=loops))
    # Beyond this size, which the probe never reaches, equal tokens tie for a place, and padding would break the tie.
    if scorer.head is not None and not hasattr(scorer.plain_model.config.get_text_config(), "keep_window_size"):
        layouts.append(Layout(False, plain_head=False, shared_linears=True))
    reason = None
    for layout in layouts:
        scorer.use(layout if layout.shared else replace(layout, reason=reason))
        outcome, problem = _try(scorer, pack, expected, blame_model=not layout.shared)
        if not scorer.all_reduce_max(problem is not None):
            if outcome and layout.shared and scorer.mixers and not scorer.per_module_weights and _can_reset(scorer):
                _use_trunks_if_right(scorer, pack, expected, outcome)
            return outcome
        if layout.shared:
            reason = problem or "it failed its check on another process"
    scorer.use(Layout(False, reason, plain_head=False))
    return None


def _use_trunks_if_right(scorer: Scorer, pack: Pack, expected: Tensor, without: _Outcome) -> None:
    """A kernel may give the right values from a state and still drop the gradient that passes through it."""
    layout, least_saved = scorer.layout, scorer.least_saved
    scorer.layout, scorer.least_saved = replace(layout, trunks=True), 1
    outcome, problem = _try(scorer, pack, expected, blame_model=True)
    scorer.least_saved = least_saved
    if not problem and outcome and outcome.gradient is not None and without.gradient is not None:
        error = float((outcome.gradient - without.gradient).norm() / without.gradient.norm())
        if not error <= scorer.rounding_tolerance("gradients"):  # written so that NaN fails
            problem = f"gradients differ by {error:.0%}"
    if scorer.all_reduce_max(problem is not None):
        log.info(
            "The model's recurrent layers repeat shared prompts: from a kept state, %s.", problem or "a check failed"
        )
        scorer.layout = layout


def _try(
    scorer: Scorer, pack: Pack, expected: Tensor, *, blame_model: bool = False
) -> tuple[_Outcome | None, str | None]:
    try:
        outcome = _packed(scorer, pack)
        return outcome, _problem(scorer, pack, outcome, expected)
    except torch.OutOfMemoryError:
        raise
    except CannotPack as error:
        problem = str(error)
    except MODEL_ERRORS as error:
        if not blame_model and _is_our_fault(error):
            raise
        log.debug("The probe failed.", exc_info=True)
        problem = f"its code does not run on a pack ({_first_line(error)})"
    forget_broken_pass(scorer)
    return None, problem


def _is_our_fault(error: Exception) -> bool:
    """Whether our code raised it rather than the model's. torch raises on behalf of whoever called it."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    return next(name for name in reversed(packages) if name not in ("torch", "numpy")) in ("runner", "runner_kernels")


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def forget_broken_pass(scorer: Scorer) -> None:
    """An error in mid-pass leaves gradients behind, and FSDP with some weights gathered and its hooks waiting."""
    if isinstance(scorer, FSDPModule) and _can_reset(scorer):
        scorer.reset_iter_state()
    scorer.zero_grad()


def _can_reset(scorer: Scorer) -> bool:
    """torch 2.11's FSDP cannot. The next pass finishes what a broken forward pass began, but not a backward one."""
    return not isinstance(scorer, FSDPModule) or hasattr(scorer, "reset_iter_state")


@torch.no_grad()
def _unpacked(scorer: Scorer, rows: list[Row]) -> Tensor:
    """Each sequence on its own, through the model's own attention and head."""
    values, model_type = [], scorer.plain_model.config.model_type
    attention = "eager" if scorer.dtype == torch.float32 else EAGER_IN_FP32
    for row in rows:
        for branch in row.branches:
            ids = torch.tensor([row.prompt.ids + branch.ids], device=scorer.device)
            try:
                output = scorer(OwnForward({"input_ids": ids, "use_cache": False}, attention=attention))[0]
            except torch.OutOfMemoryError:
                raise
            except MODEL_ERRORS as error:
                if _is_our_fault(error):
                    raise
                raise Unusable(model_type, _first_line(error), "Set model.path to a causal language model.") from error
            logits = output.logits[0].float()
            if scorer.head is not None:
                logps = (logits[len(row.prompt) - 1 : -1] / scorer.temperature).log_softmax(-1)
                logits = logps.gather(-1, ids[0, len(row.prompt) :, None])[:, 0]
            values.append(logits)
    if not (joined := torch.cat(values)).isfinite().all():
        fix = "Set hardware.dtype=bf16 or fp32." if scorer.dtype == torch.float16 else "Check its weights."
        raise Unusable(model_type, "its outputs are not finite", fix)
    return joined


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
    try:
        scores["last"].logps.sum().backward()
    except Exception as error:
        if _can_reset(scorer):
            raise
        raise Refusal(
            f"A check of this model failed in its backward pass ({_first_line(error)}), and this torch's FSDP cannot "
            "go on after that. Upgrade torch, or set hardware.strategy=ddp or zero2."
        ) from error
    has_unused = any(parameter.requires_grad and parameter.grad is None for parameter in scorer.parameters())
    scorer.zero_grad()
    gradient = captured[0].grad if captured else None
    return _Outcome(values, None if gradient is None else gradient.flatten(0, -2).float(), has_unused)


def _problem(scorer: Scorer, pack: Pack, packed: _Outcome, expected: Tensor) -> str | None:
    if not all(part.isfinite().all() for part in (packed.values, packed.gradient) if part is not None):
        return "its results in a pack are not finite"
    if scorer.layout.shared and (problem := _structural_problem(scorer)):
        return problem
    # An exact test, whatever the dtype: a token that is not visible has no gradient at all.
    tokens = np.arange(len(pack)) if scorer.layout.shared else sequences_of(pack, int, batched=True)[0].paths.flatten()
    hidden_from_last = torch.from_numpy(pack.end[tokens] < len(pack))
    gradient = packed.gradient
    if gradient is not None and (len(gradient) != len(tokens) or gradient.cpu()[hidden_from_last].any()):
        return "one row leaks into the next"
    error = float((packed.values - expected).abs().mean() / expected.abs().mean().clamp(min=1))
    if error <= scorer.rounding_tolerance("logprobs" if scorer.head else "scores"):
        return None
    return f"packed and unpacked results differ by {error:.2%}"


def _structural_problem(scorer: Scorer) -> str | None:
    """Faults whose effect on a few tokens the rounding of 16 bits could hide."""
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
        return None if scorer.mixers else "its attention does not go through transformers' attention interface"
    if "position_ids" not in inspect.signature(scorer.backbone.forward).parameters:
        return "it takes no positions"
    tables = (table for name, table in scorer.backbone.named_modules() if name.endswith("position_embeddings"))
    if any(getattr(table, "padding_idx", None) is not None for table in tables):
        return "it counts positions from its padding token"
    return None
