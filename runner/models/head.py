"""The output head, run on the positions that are read and never on a whole pack."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner_kernels import products
from runner_kernels.logprob import linear_logprob

CHUNK_LOGITS = 1 << 24


class LanguageHead:
    """Knows the scaling and soft-capping that a model applies after its head. The start-up probe confirms them."""

    def __init__(self, model: Any, *, fused: bool) -> None:
        config = model.config.get_text_config()
        self.model = model
        self.fused = fused
        self.softcap = getattr(config, "final_logit_softcapping", None)
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.chunk = max(CHUNK_LOGITS // config.vocab_size, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        layer = self.model.get_output_embeddings()
        is_plain = type(layer) is nn.Linear and not torch.is_grad_enabled()
        logits = (products.linear(hidden, layer.weight, layer.bias) if is_plain else layer(hidden)).float() * self.scale
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def logps(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        layer = self.model.get_output_embeddings()
        if isinstance(layer, nn.Linear) and layer.weight.is_floating_point():
            return linear_logprob(
                hidden,
                layer.weight,
                layer.bias,
                targets,
                scale=self.scale,
                softcap=self.softcap,
                temperature=temperature,
                fused=self.fused,
            )

        # A head with an adapter, or a quantized one, has to be called.
        def chunk_logps(hidden: Tensor, targets: Tensor) -> Tensor:
            return (self.logits(hidden) / temperature).log_softmax(-1).gather(-1, targets[:, None])[:, 0]

        chunks = zip(hidden.split(self.chunk), targets.split(self.chunk), strict=True)
        return torch.cat([checkpoint(chunk_logps, *chunk, use_reentrant=False) for chunk in chunks])
