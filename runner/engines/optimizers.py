"""The optimizer and its schedule, the same on both engines."""

import math
import re
from collections import defaultdict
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
    train, groups = config.train, _parameter_groups(config, model)
    adam: dict[str, Any] = {"lr": config.learning_rate, "betas": tuple(train.betas), "eps": train.eps}
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, fused=True, **adam)
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=config.learning_rate)
    if train.optimizer == "muon":
        return MuonWithAdamW(groups, adam)
    if config.uses_torchao_optimizer:
        from torchao.optim import AdamW4bit, AdamW8bit

        return (AdamW4bit if train.optimizer == "adamw_4bit" else AdamW8bit)(groups, **adam)
    import bitsandbytes

    return getattr(bitsandbytes.optim, BITSANDBYTES[train.optimizer])(groups, **adam)


def _parameter_groups(config: RunConfig, model: Any) -> list[dict[str, Any]]:
    """The first group has the run's own learning rate, which is the one that TRL reports."""
    train, decayed = config.train, set(get_parameter_names(model, [nn.LayerNorm], UNDECAYED))
    ends = (model.get_input_embeddings(), model.get_output_embeddings() or model.score)
    outer = {parameter for module in ends for parameter in module.parameters()}
    members = defaultdict(list)
    for name, parameter in trained_parameters(model).items():
        is_b = bool(train.lora_plus_ratio and re.search(r"\.lora_(embedding_)?B\.|\.lora_magnitude", name))
        is_hidden_matrix = train.optimizer == "muon" and parameter.ndim == 2 and parameter not in outer
        members[is_b, name not in decayed, is_hidden_matrix].append(parameter)
    groups = []
    for (is_b, is_undecayed, is_hidden_matrix), parameters in sorted(members.items()):
        scale = train.lora_plus_ratio if is_b and train.lora_plus_ratio else 1.0
        decay = 0.0 if is_undecayed else train.weight_decay
        settings = {"lr": config.learning_rate * scale, "lr_scale": scale, "weight_decay": decay}
        groups.append({"params": parameters, "muon": is_hidden_matrix, **settings})
    return groups


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon for the hidden layers' matrices, scaled to take AdamW's learning rate, and AdamW for the other weights."""

    def __init__(self, groups: list[dict[str, Any]], adam: dict[str, Any]) -> None:
        self._parts: dict[bool, torch.optim.Optimizer] = {}
        if matrices := [group for group in groups if group["muon"]]:
            self._parts[True] = torch.optim.Muon(matrices, lr=adam["lr"], adjust_lr_fn="match_rms_adamw")
        if others := [group for group in groups if not group["muon"]]:
            self._parts[False] = torch.optim.AdamW(others, fused=True, **adam)
        super().__init__(groups, {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for is_muon, part in self._parts.items():  # loading a state dict, as accelerate does, replaces both
            part.state, part.param_groups = self.state, [g for g in self.param_groups if g["muon"] == is_muon]
            part.step()


def set_learning_rate(optimizer: Any, lr: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], torch.Tensor):  # torchao's compiled update would be compiled again for each float
            group["lr"].fill_(lr * group["lr_scale"])
        else:
            group["lr"] = lr * group["lr_scale"]


def warmup_steps(config: RunConfig, total_steps: int) -> int:
    warmup = config.train.warmup
    return int(warmup) if warmup >= 1 else math.ceil(round(warmup * total_steps, 6))


def schedule_factor(config: RunConfig, total_steps: int) -> Callable[[int], float]:
    """The share of the learning rate after a number of steps. A function, so that it has no state to save."""
    carrier, floor = torch.optim.SGD([torch.zeros(())], lr=1.0), config.train.min_lr_ratio
    warmup = warmup_steps(config, total_steps)
    (factor,) = get_scheduler(SCHEDULES[config.train.schedule], carrier, warmup, total_steps).lr_lambdas
    return lambda done: factor(done) if done < warmup else floor + (1 - floor) * factor(done)
