"""The optimizer, the same on both engines."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from transformers.trainer_pt_utils import get_parameter_names

from runner.specs.training import OptimizerSpec

# Biases and norms get no weight decay, as in transformers' Trainer.
UNDECAYED = ["bias", "layernorm", "rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]
BITSANDBYTES = {"adamw_8bit": "AdamW8bit", "paged_adamw": "PagedAdamW32bit", "paged_adamw_8bit": "PagedAdamW8bit"}


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that need a gradient, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def make_optimizer(spec: OptimizerSpec, model: nn.Module) -> torch.optim.Optimizer:
    """Return the run's optimizer over the model's trained parameters."""
    groups = _parameter_groups(spec, model)
    adam: dict[str, Any] = {"lr": spec.learning_rate, "betas": spec.betas, "eps": spec.eps}
    if spec.name == "adamw":
        return torch.optim.AdamW(groups, fused=True, **adam)
    if spec.name == "sgd":
        return torch.optim.SGD(groups, lr=spec.learning_rate)
    if spec.name == "muon":
        return MuonWithAdamW(groups, adam)
    if spec.uses_torchao:
        from torchao.optim import AdamW4bit, AdamW8bit

        if spec.name == "adamw_4bit":
            return AdamW4bit(groups, **adam)
        return AdamW8bit(groups, **adam)
    import bitsandbytes

    return getattr(bitsandbytes.optim, BITSANDBYTES[spec.name])(groups, **adam)


def _parameter_groups(spec: OptimizerSpec, model: Any) -> list[dict[str, Any]]:
    """Group the trained parameters by learning rate (LoRA+), by weight decay, and by whether Muon updates them.

    The first group has the run's own learning rate, which is the one that TRL reports.
    """
    decayed = set(get_parameter_names(model, [nn.LayerNorm], UNDECAYED))
    head = model.get_output_embeddings() or model.score
    embeddings_and_head = {*model.get_input_embeddings().parameters(), *head.parameters()}

    members = defaultdict(list)
    for name, parameter in trained_parameters(model).items():
        is_boosted = bool(spec.lora_plus_ratio and re.search(r"\.lora_(embedding_)?B\.|\.lora_magnitude", name))
        uses_muon = spec.name == "muon" and parameter.ndim == 2 and parameter not in embeddings_and_head
        members[is_boosted, name not in decayed, uses_muon].append(parameter)

    groups = []
    for (is_boosted, is_undecayed, uses_muon), parameters in sorted(members.items()):
        scale = 1.0
        if is_boosted and spec.lora_plus_ratio:
            scale = spec.lora_plus_ratio
        decay = spec.weight_decay
        if is_undecayed:
            decay = 0.0
        settings = {"lr": spec.learning_rate * scale, "lr_scale": scale, "weight_decay": decay}
        groups.append({"params": parameters, "muon": uses_muon, **settings})
    return groups


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon for the hidden layers' matrices, scaled to take AdamW's learning rate, and AdamW for the other weights."""

    def __init__(self, groups: list[dict[str, Any]], adam: dict[str, Any]) -> None:
        matrices = [group for group in groups if group["muon"]]
        others = [group for group in groups if not group["muon"]]
        self._optimizers: dict[bool, torch.optim.Optimizer] = {}  # by whether it is Muon
        if matrices:
            self._optimizers[True] = torch.optim.Muon(matrices, lr=adam["lr"], adjust_lr_fn="match_rms_adamw")
        if others:
            self._optimizers[False] = torch.optim.AdamW(others, fused=True, **adam)
        super().__init__(groups, {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Step Muon and AdamW, each on its share of this optimizer's parameter groups and state."""
        for is_muon, optimizer in self._optimizers.items():
            # Assigned each time, because loading a state dict, as accelerate does, replaces both.
            optimizer.state = self.state
            optimizer.param_groups = [group for group in self.param_groups if group["muon"] == is_muon]
            optimizer.step()


def set_learning_rate(optimizer: Any, lr: float) -> None:
    """Set each group's learning rate to `lr` times the group's own scale."""
    for group in optimizer.param_groups:
        if isinstance(group["lr"], torch.Tensor):  # torchao's compiled update would be compiled again for each float
            group["lr"].fill_(lr * group["lr_scale"])
        else:
            group["lr"] = lr * group["lr_scale"]
