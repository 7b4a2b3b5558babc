"""Gradient checkpointing of some of a model's layers, with no gradient below the lowest one that is trained."""

import logging
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from runner.models.base.loading import plain_model

log = logging.getLogger(__name__)


def recompute(model: Any, count: int | None, *, reentrant: bool) -> None:
    """The lowest `count` layers that the backward pass reaches, or all of them. Call it once the adapter is on."""
    plain = plain_model(model)
    plain.activation_checkpointing_enable({"use_reentrant": reentrant})
    layers = [module for module in plain.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:  # remote code, which checkpoints in its own way
        log.info("This model's own code recomputes all of its layers.")
        return
    plain.disable_input_require_grads()
    trained = (index for index, layer in enumerate(layers) if _is_trained(layer))
    lowest = 0 if _is_trained(plain.get_input_embeddings()) else next(trained, len(layers))
    chosen = layers[lowest:][:count]
    for layer in layers:
        layer.gradient_checkpointing = layer in chosen
    if reentrant and chosen:
        chosen[0].register_forward_pre_hook(_start_the_graph)
    why = (
        "" if count is None or count >= len(layers) - lowest else " train.recomputed_layers=all would need less memory."
    )
    log.info("Checkpointing recomputes %d of %d layers.%s", len(chosen), len(layers), why)


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _start_the_graph(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A reentrant checkpoint gives its weights no gradient unless an input wants one."""
    if not torch.is_grad_enabled() or inputs[0].requires_grad:
        return None
    return inputs[0].detach().requires_grad_(), *inputs[1:]
