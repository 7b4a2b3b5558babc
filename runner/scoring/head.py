"""Turns hidden states into logits or log-probs. It is given the positions that are read, and never a whole pack."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from runner.models.vocabulary.token_rows import find_token_slots, trained_rows
from runner_kernels import products
from runner_kernels.logprob import linear_logprob

CHUNK_LOGITS = 1 << 24  # how many logits are in memory at a time
MASKED = -30_000.0  # a logit that counts for nothing, and that fp16 can hold


def is_large_head(vocabulary: int, hidden: int, layers: int) -> bool:
    """True if the head has about a fifth of a model's arithmetic or more. A layer has some 12 * hidden**2 weights.

    Such a head keeps its logits when it is trained, unless layers are recomputed to save memory.
    """
    return vocabulary >= 3 * hidden * layers


class LanguageHead:
    """A model's output layer, with the scaling and soft-capping that follow it. The start-up probe confirms them."""

    def __init__(self, model: Any, *, fused: bool) -> None:
        config = model.config.get_text_config()
        self.model = model
        self.fused = fused
        self.softcap = getattr(config, "final_logit_softcapping", None)
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.chunk = max(CHUNK_LOGITS // config.vocab_size, 1)  # in positions
        self._layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the fp32 logits, [positions, vocabulary], for `hidden`, [positions, hidden]."""
        layer, row_ids, rows = self._layer_and_trained_rows()
        if type(layer) is nn.Linear and not torch.is_grad_enabled():
            logits = products.linear(hidden, layer.weight, layer.bias)
        else:
            logits = layer(hidden)

        if rows is not None and row_ids:
            row_bias = None
            if layer.bias is not None:
                row_bias = layer.bias[row_ids]
            logits[..., row_ids] = F.linear(hidden, rows, row_bias)
        return self._scale_and_cap(logits)

    def logps(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Return the log-prob of each of `targets`, [positions]. Only a large head keeps its logits."""
        layer, row_ids, rows = self._layer_and_trained_rows()
        if isinstance(layer, nn.Linear) and layer.weight.is_floating_point() and len(row_ids) < layer.out_features:
            if rows is not None and row_ids:
                return self._logps_with_trained_rows(hidden, layer, row_ids, rows, targets, temperature)
            return self._linear_logps(hidden, layer.weight, layer.bias, targets, temperature)

        # A head that has an adapter, is quantized or has no frozen row left has to be called.
        def chunk_logps(hidden: Tensor, targets: Tensor) -> Tensor:
            """Return the log-probs of one chunk of positions."""
            return (self.logits(hidden) / temperature).log_softmax(-1).gather(-1, targets[:, None])[:, 0]

        chunks = zip(hidden.split(self.chunk), targets.split(self.chunk), strict=True)
        return torch.cat([checkpoint(chunk_logps, *chunk, use_reentrant=False) for chunk in chunks])

    def logps_from_logits(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Return the targets' log-probs, with one chunk of `logits`, [targets, vocabulary], in fp32 at a time."""

        def chunk_logps(logits: Tensor, targets: Tensor) -> Tensor:
            """Return the log-probs of one chunk."""
            return (logits.float() / temperature).log_softmax(-1).gather(-1, targets[:, None])[:, 0]

        chunks = zip(logits.split(self.chunk), targets.split(self.chunk), strict=True)
        return torch.cat([checkpoint(chunk_logps, *chunk, use_reentrant=False) for chunk in chunks])

    def _layer_and_trained_rows(self) -> tuple[Any, list[int], Tensor | None]:
        """Return the output layer, the tokens whose rows are trained apart from it, and those rows, [ids, hidden]."""
        layer = self.model.get_output_embeddings()
        return trained_rows(layer) or (layer, [], None)

    def _scale_and_cap(self, logits: Tensor) -> Tensor:
        """Apply, in fp32, what the model does to the output layer's result."""
        logits = logits.float() * self.scale
        if self.softcap is None:
            return logits
        return (logits / self.softcap).tanh() * self.softcap

    def _linear_logps(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float
    ) -> Tensor:
        """Return the targets' log-probs under a plain matrix, by the kernel that walks the vocabulary in tiles."""
        # Remote code has none of these layers, and does not show whether it recomputes.
        recomputes = not self._layers or any(layer.gradient_checkpointing for layer in self._layers)
        return linear_logprob(
            hidden,
            weight,
            bias,
            targets,
            scale=self.scale,
            softcap=self.softcap,
            temperature=temperature,
            fused=self.fused,
            keep_tiles=not recomputes and is_large_head(len(weight), hidden.shape[-1], len(self._layers)),
        )

    def _logps_with_trained_rows(
        self, hidden: Tensor, layer: nn.Linear, row_ids: list[int], rows: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        """Return the targets' log-probs where `rows` replace the frozen matrix's rows for the tokens `row_ids`.

        The frozen matrix is scored with those tokens masked out, and their logits then join its normalizer. So the
        matrix is neither copied nor given a gradient.
        """
        row_index = torch.tensor(row_ids).to(hidden.device, non_blocking=True)
        bias = layer.bias
        if bias is None:
            bias = layer.weight.new_zeros(len(layer.weight))
        is_trained, slot = find_token_slots(targets, row_ids)  # [positions] each; `slot` indexes `rows`

        # Log-probs among the frozen tokens. A trained target is replaced by any frozen one, to learn the normalizer.
        any_frozen_id = min(set(range(len(row_ids) + 1)) - set(row_ids))
        frozen_targets = targets.masked_fill(is_trained, any_frozen_id)
        masked_bias = bias.index_fill(0, row_index, MASKED)
        frozen_logps = self._linear_logps(hidden, layer.weight, masked_bias, frozen_targets, temperature)

        # A log-prob is a logit minus the log-normalizer, so one logit gives the frozen tokens' log-normalizer.
        trained_logits = F.linear(hidden, rows, bias[row_index])  # [positions, ids]
        frozen_logit = (hidden.float() * layer.weight[frozen_targets]).sum(-1) + bias[frozen_targets]  # [positions]
        log_normalizer = self._scale_and_cap(frozen_logit.to(trained_logits.dtype)) / temperature - frozen_logps
        trained_logps = self._scale_and_cap(trained_logits) / temperature - log_normalizer[:, None]

        # Against that normalizer the frozen tokens have a mass of 1. Add the trained tokens' mass, and renormalize.
        frozen_log_mass = torch.zeros_like(log_normalizer)
        if self.softcap is not None:  # the cap has lifted the masked logits to its floor, so take their mass out
            frozen_log_mass = torch.log1p(-len(row_ids) * (-self.softcap / temperature - log_normalizer).exp())
        total_log_mass = torch.cat([frozen_log_mass[:, None], trained_logps], 1).logsumexp(1)
        return torch.where(is_trained, trained_logps.gather(1, slot[:, None])[:, 0], frozen_logps) - total_log_mass
