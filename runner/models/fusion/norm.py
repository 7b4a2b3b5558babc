"""RMSNorm layers that run on `runner_kernels.rms_norm`."""

from typing import Any

from torch import Tensor, nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.llama4.modeling_llama4 import Llama4TextRMSNorm

from runner.models.subclass import computes_like, mix_in
from runner_kernels.rms_norm import rms_norm


class FusedLlamaNorm(nn.Module):
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)


class FusedGemmaNorm(nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, unit_offset=True)


class FusedNormOfInputDtype(nn.Module):
    """Llama's, except that the result has the input's dtype whatever the weight's is."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.variance_epsilon).to(hidden_states.dtype)


_FORMS = {
    LlamaRMSNorm: FusedLlamaNorm,
    Llama4TextRMSNorm: FusedLlamaNorm,
    Gemma2RMSNorm: FusedGemmaNorm,
    Gemma4RMSNorm: FusedNormOfInputDtype,
    GptOssRMSNorm: FusedNormOfInputDtype,
}


def rms_norms(model: nn.Module) -> dict[nn.Module, type]:
    modules: list[Any] = list(model.modules())
    return {
        module: mixin
        for module in modules
        for template, mixin in _FORMS.items()
        if computes_like(module, template) and hasattr(module, "weight") and module.weight.ndim == 1
    }


def fuse_norms(model: nn.Module) -> None:
    for module, mixin in rms_norms(model).items():
        mix_in(module, mixin)
