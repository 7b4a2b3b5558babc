"""Policies that have moved away from their start, as a server's sender is given them."""

import torch

from runner.models.adapters.attaching import with_adapter
from runner.models.base.loading import load_base, training_options
from runner.models.start import find_start
from runner.specs.from_config import policy_spec

GRPO = ["rl_method=grpo", "rl_method.rewards=[length:4]", "rl_method.max_completion_length=8", "rollout.backend=vllm"]


def load_policy(tiny, folder, *overrides):
    """The model that a run trains. Its adapter, if it has one, is random."""
    spec = policy_spec(tiny.config(f"model.path={folder}", "hardware.dtype=fp32", *overrides))
    start = find_start(spec)
    model = with_adapter(load_base(start, training_options(spec, "eager"), torch.device("cpu")), spec, start)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.1)
    return model


def stored_state(model):
    """The parameters and buffers, with a tied one under its first name."""
    first_names = {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {name: tensor for name, tensor in model.state_dict().items() if name in first_names.values()}
