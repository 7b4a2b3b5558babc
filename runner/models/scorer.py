"""Pack in, log-probs out."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.data.packing import Indices, Pack
from runner.methods.base import Scores
from runner.models.attention import IMPLEMENTATION, Attend, PackAttention
from runner.models.context_parallel import ContextParallel, Slice
from runner.models.head import LanguageHead
from runner.models.rope import RopeRegimes
from runner.models.unread import UnreadSkipper
from runner_kernels.attention import Tree


@dataclass(frozen=True)
class NextTokens:
    """Asks for whole distributions instead of log-probs, to sample from."""

    ids: Tensor  # [batch, tokens]
    positions: Tensor
    attend: Attend
    read: Tensor | None = None  # the indices to return from a batch of one; None: each sequence's last


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    # A copy from pageable memory would wait for the kernels already queued.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Scorer(nn.Module):
    """Wraps a transformers or PEFT model, and is itself what DDP and FSDP wrap."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        *,
        backend: str = "sdpa",
        fused_head: bool = True,
        temperature: float = 1.0,
        balances_experts: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.device, self.dtype = device, dtype
        self.backend = backend
        self.temperature = temperature
        self.balances_experts = balances_experts
        self.plain_model.set_attn_implementation(IMPLEMENTATION)
        is_classifier = self.plain_model.get_output_embeddings() is None
        self.head = None if is_classifier else LanguageHead(self.plain_model, fused=fused_head)
        self.pool_before = self.plain_model.config.get_text_config().pad_token_id if is_classifier else None
        self.context_parallel: ContextParallel | None = None
        self.rope = RopeRegimes(self.plain_model)
        self.skipper = UnreadSkipper(self.plain_model.base_model)

    @property
    def plain_model(self) -> Any:
        """Without PEFT's wrapper. The adapter's layers are inside it all the same."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def forward(self, request: Pack | NextTokens | Tensor) -> tuple[Tensor, Tensor | None]:
        """For a pack: one value for each target, and the experts' balancing loss where it is asked for.

        The other requests come through here too, because a sharded model gathers its weights around this call.
        Bare token ids get the model's own logits.
        """
        with self.autocast():
            if isinstance(request, Pack):
                return self._score(request)
            if isinstance(request, NextTokens):
                return self._next_logits(request), None
            return self.plain_model(input_ids=request, use_cache=False).logits, None

    def tree_attention(self, end: Indices, positions: Indices) -> Attend:
        return PackAttention(Tree(torch.from_numpy(end), torch.from_numpy(positions)), self.backend)

    def _backbone(self, ids: Tensor, positions: Tensor, attend: Attend, read: Tensor | None, **options: Any) -> Any:
        self.rope.forget(self.device)
        attend = self.skipper.around(attend, read)
        # Given a mask, transformers does not look for packed sequences itself, which would synchronise with the host.
        mask = torch.ones_like(ids, dtype=torch.bool)
        return self.plain_model.base_model(
            input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False, attend=attend, **options
        )

    def _score(self, pack: Pack) -> tuple[Tensor, Tensor | None]:
        attend = self.tree_attention(pack.end, pack.positions)
        if self.context_parallel is None:
            return self._score_tokens(pack, attend)
        own = self.context_parallel.slice(pack)
        values, _ = self._score_tokens(own, self.context_parallel.around(attend, len(pack)))
        return self.context_parallel.join(values, to_device(own.places, self.device), len(pack.targets)), None

    def _score_tokens(self, tokens: Pack | Slice, attend: Attend) -> tuple[Tensor, Tensor | None]:
        ids, positions, sources, targets, read = (
            to_device(array, self.device)
            for array in (tokens.ids, tokens.positions, tokens.sources, tokens.targets, np.unique(tokens.sources))
        )
        balance = self.balances_experts and torch.is_grad_enabled()
        options = {"output_router_logits": True} if balance else {}
        output = self._backbone(ids[None], positions[None], attend, None if balance else read, **options)
        hidden = output.last_hidden_state[0].index_select(0, sources)
        return self._read_out(hidden, targets, tokens.live), self._balance(output.router_logits) if balance else None

    def _read_out(self, hidden: Tensor, targets: Tensor, live: int) -> Tensor:
        if self.head is None:
            return self.plain_model.score(hidden)[:, 0].float()
        logps = self.head.logps(hidden[:live], targets[:live], self.temperature)
        if live == len(targets):
            return logps
        with torch.no_grad():
            detached = self.head.logps(hidden[live:], targets[live:], self.temperature)
        return torch.cat([logps, detached])

    def _next_logits(self, request: NextTokens) -> Tensor:
        assert self.head is not None
        hidden = self._backbone(request.ids, request.positions, request.attend, request.read).last_hidden_state
        return self.head.logits(hidden[:, -1] if request.read is None else hidden[0, request.read])

    def _balance(self, router_logits: tuple[Tensor, ...]) -> Tensor:
        """The Switch Transformer's load-balancing loss over all layers, as transformers defines it."""
        shares = torch.cat(router_logits).float().softmax(-1)
        chosen = shares.topk(self.plain_model.config.get_text_config().num_experts_per_tok).indices
        load = torch.zeros_like(shares).scatter(1, chosen, 1.0).mean(0)
        return shares.shape[1] * (load * shares.mean(0)).sum()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    was_training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(was_training)


def scores_by_role(pack: Pack, logps: Tensor) -> dict[str, Scores]:
    """A pack's log-probs as a method reads them."""
    device, scores = logps.device, {}
    for name, role in pack.roles.items():
        first = role.branches[0]
        scores[name] = Scores(
            logps=logps.index_select(0, to_device(role.target, device)),
            owner=to_device(role.owner, device),
            tokens=to_device(role.tokens, device),
            values={
                key: to_device([branch.values[key] for branch in role.branches], device, torch.float32)
                for key in first.values
                if all(key in branch.values for branch in role.branches)
            },
            token_values={
                key: to_device([v for branch in role.branches for v in branch.token_values[key]], device, torch.float32)
                for key in first.token_values
            },
        )
    return scores
