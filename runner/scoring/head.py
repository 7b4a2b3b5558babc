"""The output head, run on the positions that are read and never on a whole pack."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.models.vocabulary.token_rows import find_token_slots, trained_rows
from runner_kernels import products
from runner_kernels.logprob import linear_logprob

CHUNK_LOGITS = 1 << 24
MASKED = -30_000.0  # a logit that counts for nothing, and that fp16 can hold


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
        layer, ids, rows = trained_rows(layer) or (layer, [], None)
        is_plain = type(layer) is nn.Linear and not torch.is_grad_enabled()
        logits = products.linear(hidden, layer.weight, layer.bias) if is_plain else layer(hidden)
        if rows is not None and ids:
            logits[..., ids] = F.linear(hidden, rows, None if layer.bias is None else layer.bias[ids])
        return self._scores(logits)

    def _scores(self, logits: Tensor) -> Tensor:
        logits = logits.float() * self.scale
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def logps(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        layer = self.model.get_output_embeddings()
        layer, ids, rows = trained_rows(layer) or (layer, [], None)
        if isinstance(layer, nn.Linear) and layer.weight.is_floating_point() and len(ids) < layer.out_features:
            if rows is not None and ids:
                return self._with_rows(hidden, layer, ids, rows, targets, temperature)
            return self._linear(hidden, layer.weight, layer.bias, targets, temperature)

        # A head that has an adapter, is quantized or has no frozen row left has to be called.
        def chunk_logps(hidden: Tensor, targets: Tensor) -> Tensor:
            return (self.logits(hidden) / temperature).log_softmax(-1).gather(-1, targets[:, None])[:, 0]

        chunks = zip(hidden.split(self.chunk), targets.split(self.chunk), strict=True)
        return torch.cat([checkpoint(chunk_logps, *chunk, use_reentrant=False) for chunk in chunks])

    def _linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, heat: float) -> Tensor:
        return linear_logprob(
            hidden, weight, bias, targets, scale=self.scale, softcap=self.softcap, temperature=heat, fused=self.fused
        )

    def _with_rows(
        self, hidden: Tensor, layer: nn.Linear, ids: list[int], rows: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        """The frozen matrix is scored with the trained tokens masked out, and their own scores join its normalizer.

        So the matrix is neither copied nor given a gradient.
        """
        index = torch.tensor(ids).to(hidden.device, non_blocking=True)
        bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
        is_row, slot = find_token_slots(targets, ids)
        frozen = targets.masked_fill(is_row, min(set(range(len(ids) + 1)) - set(ids)))
        among_frozen = self._linear(hidden, layer.weight, bias.index_fill(0, index, MASKED), frozen, temperature)

        own = F.linear(hidden, rows, bias[index])
        logit = ((hidden.float() * layer.weight[frozen]).sum(-1) + bias[frozen]).to(own.dtype)
        normalizer = self._scores(logit) / temperature - among_frozen
        relative = self._scores(own) / temperature - normalizer[:, None]
        rest = torch.zeros_like(normalizer)
        if self.softcap is not None:  # the cap has lifted the masked logits to its floor
            rest = torch.log1p(-len(ids) * (-self.softcap / temperature - normalizer).exp())
        total = torch.cat([rest[:, None], relative], 1).logsumexp(1)
        return torch.where(is_row, relative.gather(1, slot[:, None])[:, 0], among_frozen) - total
