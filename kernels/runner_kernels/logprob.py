"""The output head and its log-softmax at given targets, without ever holding all the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def linear_logprob(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *, scale: float = 1.0,
    softcap: float | None = None, temperature: float = 1.0, fused: bool = True,
) -> Tensor:  # fmt: skip
    def chunk(rows: Tensor, wanted: Tensor) -> Tensor:
        logits = F.linear(rows, weight, bias).float() * scale
        if softcap is not None:
            logits = torch.tanh(logits / softcap) * softcap
        return (logits / temperature).log_softmax(-1).gather(1, wanted[:, None])[:, 0]

    pieces = zip(hidden.split(256), targets.split(256), strict=True)
    return torch.cat([checkpoint(chunk, *piece, use_reentrant=False) for piece in pieces])
