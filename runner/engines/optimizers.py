"""The optimizer and its schedule, the same on both engines."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import get_scheduler
from transformers.trainer_pt_utils import get_parameter_names

from runner.config.schema import RunConfig

# Biases and norms get no weight decay, as in transformers' Trainer.
UNDECAYED = ["bias", "layernorm", "rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]
BITSANDBYTES = {"adamw_8bit": "AdamW8bit", "paged_adamw": "PagedAdamW32bit", "paged_adamw_8bit": "PagedAdamW8bit"}
SCHEDULES = {"constant": "constant_with_warmup", "cosine": "cosine", "linear": "linear"}


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def make_optimizer(config: RunConfig, model: nn.Module) -> torch.optim.Optimizer:
    decayed = set(get_parameter_names(model, [nn.LayerNorm], UNDECAYED))
    trained = trained_parameters(model)
    groups: list[dict[str, Any]] = [
        {"params": [p for name, p in trained.items() if name in decayed], "weight_decay": config.train.weight_decay},
        {"params": [p for name, p in trained.items() if name not in decayed], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    name, lr = config.train.optimizer, config.learning_rate
    if name == "adamw":
        return torch.optim.AdamW(groups, lr=lr, fused=True)
    if name == "sgd":
        return torch.optim.SGD(groups, lr=lr)
    import bitsandbytes

    return getattr(bitsandbytes.optim, BITSANDBYTES[name])(groups, lr=lr)


def warmup_steps(config: RunConfig, total_steps: int) -> int:
    warmup = config.train.warmup
    return int(warmup) if warmup >= 1 else math.ceil(round(warmup * total_steps, 6))


def learning_rates(config: RunConfig, total_steps: int) -> Callable[[int], float]:
    """The rate of each step, counted from 1. A function of the step, so that it has no state to save."""
    carrier = torch.optim.SGD([torch.zeros(())], lr=1.0)
    schedule = get_scheduler(SCHEDULES[config.train.schedule], carrier, warmup_steps(config, total_steps), total_steps)
    return lambda step: config.learning_rate * schedule.lr_lambdas[0](step - 1)
