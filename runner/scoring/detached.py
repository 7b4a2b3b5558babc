"""Lets a pass without gradients continue the prompts that a trained pass has just computed.

Only attention and mixers look at other tokens. So the trained pass of a `SplitPack` leaves what those were given at
the context's tokens, and the detached pass joins it to its own. The detached tokens then have no backward pass and
keep no activations, and the prompts are computed once. Only a mixer goes over them again.
"""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from runner.core.pack_parts import SplitPack
from runner.scoring.attention import Attend, AttentionLayer
from runner.scoring.mixers import Mix
from runner.scoring.paths import Upload

# The dimension that counts the tokens: in queries, keys and values, and in hidden states and attention's output.
_HEADS_TOKEN_DIM = 2
_HIDDEN_TOKEN_DIM = 1


class ContextRelay:
    """Hands the context's keys, values and mixer inputs from a `SplitPack`'s trained pass to its detached pass.

    They are matched by the order of the calls, which also holds where layers share keys or run more than once.
    """

    def __init__(self, split: SplitPack, upload: Upload) -> None:
        self._kept: deque[Tensor] = deque()
        self._is_keeping = True
        detached = np.flatnonzero(split.is_detached)
        self._context = upload(split.context)
        self._detached = upload(detached)  # indices into the joined forest
        # For each token of the joined forest, its index among the context's and then the detached tokens.
        self._joined_order = upload(np.argsort(np.concatenate([np.flatnonzero(~split.is_detached), detached])))
        # The context's own results are not read, so any query may stand in its places.
        self._query_order = upload(np.maximum(np.cumsum(split.is_detached) - 1, 0))

    def keeping(self, attend: Attend, mix: Mix | None) -> tuple[Attend, Mix | None]:
        """Return the trained pass's `attend` and `mix`, changed to keep their inputs at the context's tokens."""

        def keeping_attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
            """Keep the context's keys and values, and attend."""
            self._keep(key, _HEADS_TOKEN_DIM)
            self._keep(value, _HEADS_TOKEN_DIM)
            return attend(query, key, value, layer)

        if mix is None:
            return keeping_attend, None

        def keeping_mix(mixer: nn.Module, hidden: Tensor, forward: Callable[..., Tensor]) -> Tensor:
            """Keep the context's hidden states, and mix."""
            self._keep(hidden, _HIDDEN_TOKEN_DIM)
            return mix(mixer, hidden, forward)

        return keeping_attend, keeping_mix

    def continuing(self, attend: Attend, mix: Mix | None) -> tuple[Attend, Mix | None]:
        """Return the detached pass's `attend` and `mix`, given those over the joined forest.

        Nothing is kept from now on, though checkpointing will run the trained pass's layers again.
        """
        self._is_keeping = False

        def continuing_attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
            """Attend from the detached tokens to the context and to themselves."""
            query = query.index_select(_HEADS_TOKEN_DIM, self._query_order)
            key = self._join(key, _HEADS_TOKEN_DIM)
            value = self._join(value, _HEADS_TOKEN_DIM)
            return attend(query, key, value, layer).index_select(_HIDDEN_TOKEN_DIM, self._detached)

        if mix is None:
            return continuing_attend, None

        def continuing_mix(mixer: nn.Module, hidden: Tensor, forward: Callable[..., Tensor]) -> Tensor:
            """Mix the context and the detached tokens, and return the result at the detached ones."""
            joined = self._join(hidden, _HIDDEN_TOKEN_DIM)
            return mix(mixer, joined, forward).index_select(_HIDDEN_TOKEN_DIM, self._detached)

        return continuing_attend, continuing_mix

    def _keep(self, tensor: Tensor, dim: int) -> None:
        """Keep a copy of a trained pass's tensor at the context's tokens."""
        if self._is_keeping:
            self._kept.append(tensor.detach().index_select(dim, self._context))

    def _join(self, tensor: Tensor, dim: int) -> Tensor:
        """Return a detached pass's tensor for the joined forest, and let go of the kept one that completes it."""
        return torch.cat([self._kept.popleft(), tensor], dim).index_select(dim, self._joined_order)
