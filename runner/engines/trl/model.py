"""Loads the policy and its reference as the packed engine does, and undoes what TRL changes in them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from runner.engines.job import Job
from runner.engines.optimizers import trained_parameters
from runner.models.adapters.reference import ReferenceKind, reference_kind
from runner.models.base.loading import plain_model

TRL_REFERENCE = "ref"
OVERWRITTEN_SETTINGS = ("use_cache", "pad_token_id", "bos_token_id", "eos_token_id")


def load_model(job: Job, device: torch.device | None) -> Any:
    """Load the policy with its starting weights, and fix its `base_model` for TRL's trainers."""
    model = job.policy.load(device, job.run.trl.attention)
    fix_base_model_prefix(model)
    return model


def fix_base_model_prefix(model: Any) -> None:
    """Make `base_model` the model without its head, which TRL calls for the hidden states.

    Llama 4's text-only class names an attribute that it does not have, so its `base_model` is the whole model.
    """
    plain = plain_model(model)
    inner = [name for name, child in plain.named_children() if isinstance(child, PreTrainedModel)]
    if plain.base_model is plain and len(inner) == 1:
        plain.base_model_prefix = inner[0]


def load_reference(job: Job, device: torch.device | None) -> Any:
    """Load a frozen copy of the start, or return None if the method needs none or the policy can serve as one."""
    kind = reference_kind(job.run.policy.adapter, job.start)
    if job.run.method.uses_reference and kind is ReferenceKind.FROZEN_MODEL:
        return load_model(job, device).requires_grad_(False).eval()
    return None


def padding_tokenizer(job: Job) -> Any:
    """Return a tokenizer that has a padding token. It is a copy, because TRL changes it."""
    tokenizer = copy.deepcopy(job.tokenizer)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@contextmanager
def preserving_adapter(job: Job, model: Any) -> Iterator[None]:
    """Undo what a trainer's constructor does to an adapter: its cast to bf16, and a needless reference copy."""
    trained = [(parameter, parameter.data) for parameter in trained_parameters(model).values()]
    yield
    for parameter, data in trained:
        if parameter.dtype != data.dtype:
            parameter.data = data
    # A new adapter's reference is the bare base, which is cheaper to run than a copy that adds nothing.
    kind = reference_kind(job.run.policy.adapter, job.start)
    if kind is ReferenceKind.ADAPTER_OFF and TRL_REFERENCE in model.peft_config:
        model.delete_adapter(TRL_REFERENCE)


@contextmanager
def preserving_settings(model: Any) -> Iterator[None]:
    """Restore the model's `use_cache` and special token ids after the block, since TRL overwrites them."""
    holders = [model.config, model.config.get_text_config(), getattr(model, "generation_config", None)]
    before = [
        (holder, name, getattr(holder, name, None)) for holder in filter(None, holders) for name in OVERWRITTEN_SETTINGS
    ]
    yield
    for holder, name, value in before:
        if getattr(holder, name, None) != value:
            setattr(holder, name, value)
