"""Gated MLP blocks that run on `runner_kernels.gated`."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import GELUTanh, SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.llama4.modeling_llama4 import Llama4TextMLP
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from runner.models.fusion.linear import as_projection
from runner.models.subclass import computes_like, mix_in
from runner_kernels.gated import Activation, gated
from runner_kernels.projection import gated_project

_ACTIVATIONS: dict[type, Activation] = {nn.SiLU: "silu", SiLUActivation: "silu", GELUTanh: "gelu_tanh"}
# With the attribute that holds the activation.
_FORMS = {LlamaMLP: "act_fn", Llama4TextMLP: "activation_fn", Phi3MLP: "activation_fn"}


class FusedMLP(nn.Module):
    fused_activation: Activation
    has_joint_projection: bool
    reads_down_weights: bool

    def forward(self: Any, x: Tensor) -> Any:
        gate, up = (
            self.gate_up_proj(x).chunk(2, -1) if self.has_joint_projection else (self.gate_proj(x), self.up_proj(x))
        )
        down = as_projection(self.down_proj, gate) if self.reads_down_weights else None
        if down is None:
            return self.down_proj(gated(gate, up, self.fused_activation))
        return gated_project(gate, up, self.fused_activation, down)


def gated_mlps(model: nn.Module) -> dict[nn.Module, Activation]:
    found = {}
    for module in model.modules():
        for template, attribute in _FORMS.items():
            if computes_like(module, template) and (activation := _ACTIVATIONS.get(type(getattr(module, attribute)))):
                found[module] = activation
    return found


def fuse_mlps(model: nn.Module, *, per_module_weights: bool) -> None:
    block: Any
    for block, activation in gated_mlps(model).items():
        block.fused_activation = activation
        block.has_joint_projection = computes_like(block, Phi3MLP)
        block.reads_down_weights = not per_module_weights
        mix_in(block, FusedMLP)
