"""How much sampling may hold at once. Apart from the sampler, so that the memory estimate needs no torch."""

SMALLEST_BUDGET = 32_768


def cache_budget(pack_tokens: int) -> int:
    """In tokens. A token's keys and values take far less room than its activations in training."""
    return max(4 * pack_tokens, SMALLEST_BUDGET)
