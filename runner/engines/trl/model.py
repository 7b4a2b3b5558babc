"""The policy and its reference, loaded as on the packed engine and guarded against what TRL does to them."""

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
    model = job.policy.load(device, job.run.trl.attention)
    name_backbone(model)
    return model


def name_backbone(model: Any) -> None:
    """Make `base_model` the model without its head, which TRL calls for the hidden states.

    Llama 4's text-only class names an attribute that it does not have, so its `base_model` is the whole model.
    """
    plain = plain_model(model)
    inner = [name for name, child in plain.named_children() if isinstance(child, PreTrainedModel)]
    if plain.base_model is plain and len(inner) == 1:
        plain.base_model_prefix = inner[0]


def load_reference(job: Job, device: torch.device | None) -> Any:
    """A frozen copy for full tuning. With an adapter, the policy serves as its own reference."""
    kind = reference_kind(job.run.policy.adapter, job.start)
    if job.run.method.uses_reference and kind is ReferenceKind.FROZEN_MODEL:
        return load_model(job, device).requires_grad_(False).eval()
    return None


def padding_tokenizer(job: Job) -> Any:
    """A copy, because TRL changes it."""
    tokenizer = copy.deepcopy(job.tokenizer)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@contextmanager
def adapter_kept(job: Job, model: Any) -> Iterator[None]:
    """Around a trainer's constructor, which casts a quantized model's adapter to bf16 and copies any as a reference."""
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
def settings_kept(model: Any) -> Iterator[None]:
    """Around training, so that the saved model does not have its cache off or other special tokens."""
    holders = [model.config, model.config.get_text_config(), getattr(model, "generation_config", None)]
    before = [
        (holder, name, getattr(holder, name, None)) for holder in filter(None, holders) for name in OVERWRITTEN_SETTINGS
    ]
    yield
    for holder, name, value in before:
        if getattr(holder, name, None) != value:
            setattr(holder, name, value)
