"""From logits to tokens."""

import torch
from torch import Tensor


def draw(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs. Each row's distribution is inverted at its own random number, whatever the batch."""
    probabilities = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
    tokens = _invert(probabilities, uniform, top_p) if temperature else logits.argmax(-1)
    return tokens, probabilities.gather(-1, tokens[:, None])[:, 0].log()


def _invert(probabilities: Tensor, uniform: Tensor, top_p: float) -> Tensor:
    if top_p < 1:
        ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
        probabilities = probabilities.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < top_p))
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    picked = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)[:, 0]
    return picked.clamp(max=cumulative.shape[-1] - 1)  # reached only with non-finite logits, which the loss reports
