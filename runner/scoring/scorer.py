"""Pack in, log-probs out."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.core.pack import Indices, Pack
from runner.methods.base import Scores
from runner.models.base.loading import plain_model
from runner.scoring.attention import (
    IMPLEMENTATION,
    Attend,
    AttentionLayer,
    CannotPack,
    PackAttention,
    set_attention,
    with_temperature_by_position,
)
from runner.scoring.context_parallel import ContextParallel, Slice
from runner.scoring.flex_check import FlexCheck
from runner.scoring.head import LanguageHead
from runner.scoring.layout import Layout
from runner.scoring.mixers import LEAST_SAVED, Mix, TreeMixing, find_mixers, take_over
from runner.scoring.paths import SequenceGrid
from runner.scoring.rope import RopeRegimes
from runner.scoring.sequences import Sequences, SharedLinears, sequences_of
from runner.scoring.unread import UnreadSkipper
from runner_kernels.attention.tree import Tree
from runner_kernels.tolerance import Quantity, rounding_tolerance


@dataclass(frozen=True)
class NextTokens:
    """Asks for whole distributions instead of log-probs, to sample from. The layout must be the shared one."""

    ids: Tensor  # [batch, tokens]
    positions: Tensor
    attend: Attend
    read: Tensor | None = None  # the indices to return from a batch of one; None: each sequence's last
    mix: Mix | None = None


@dataclass(frozen=True)
class OwnForward:
    """Asks for `call(**inputs)`, by default the model's, with the model's own attention."""

    inputs: dict[str, Any]
    call: Callable[..., Any] | None = None
    attention: str | None = None  # None: the fastest that is right


@dataclass(frozen=True)
class Distributions:
    """Asks for what `read` makes of the log-probs of the whole vocabulary, at each target of a pack.

    `read` is given a few targets at a time, with their place among the pack's, and returns a value or a row for each.
    """

    pack: Pack
    read: Callable[[Tensor, slice], Tensor]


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
        per_module_weights: bool = False,
        all_reduce_max: Callable[[int], int] = int,
    ) -> None:
        """Where passes are collective, `all_reduce_max` gives the largest of the processes' numbers."""
        super().__init__()
        self.model = model
        self.device, self.dtype = device, dtype
        self.backend, self.flex = backend, FlexCheck()
        self.has_attended = False  # whether the model's attention has ever come to us
        self.temperature = temperature
        self.balances_experts = balances_experts
        self.per_module_weights, self.all_reduce_max = per_module_weights, all_reduce_max
        is_classifier = self.plain_model.get_output_embeddings() is None
        self.head = None if is_classifier else LanguageHead(self.plain_model, fused=fused_head)
        self.pool_before = self.plain_model.config.get_text_config().pad_token_id if is_classifier else None
        self.context_parallel: ContextParallel | None = None
        # In place of log-probs: from a pack and the head's inputs at its sources, one value or row for each target.
        self.read_out: Callable[[Any, Tensor], Tensor] | None = None
        self._reads_logits = False  # whether `read_out` wants the logits of a model that has to compute them itself
        self.rope = RopeRegimes(self.plain_model)
        self.mixers = find_mixers(self.backbone)
        self.skipper = UnreadSkipper(self.backbone, self.mixers)
        self.least_saved = LEAST_SAVED[device.type]
        for mixer in self.mixers:
            take_over(mixer)
        self._linears: SharedLinears | None = None
        self.use(Layout())

    @property
    def plain_model(self) -> Any:
        return plain_model(self.model)

    @property
    def backbone(self) -> Any:
        """The layers that turn text into hidden states."""
        inner = self.plain_model.base_model
        inner = inner.get_decoder() if hasattr(inner, "get_decoder") else inner
        return getattr(inner, "model", inner)  # Llama 4's classes name no base model, and lead to the one with the head

    def rounding_tolerance(self, quantity: Quantity) -> float:
        """Return the largest relative error in `quantity` that rounding explains for this model."""
        is_int8 = getattr(self.plain_model, "is_loaded_in_8bit", False)
        # The GPU kernels of mixers use TF32 unasked.
        return rounding_tolerance(quantity, self.device, self.dtype, always_tf32=bool(self.mixers), int8=is_int8)

    def use(self, layout: Layout) -> None:
        self.layout = layout
        set_attention(self.plain_model, IMPLEMENTATION if layout.shared else None)
        if self._linears:
            self._linears.remove()
        self._linears = SharedLinears(self.backbone) if layout.shared_linears else None
        if not layout.shared and self.device.type == "cuda":
            torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each sequence's length

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def forward(self, request: Pack | Distributions | NextTokens | OwnForward) -> tuple[Any, Tensor | None]:
        """For a pack: one value for each target, and the experts' balancing loss where it is asked for.

        The other requests come through here too, because a sharded model gathers its weights around this call.
        """
        self.skipper.forget()
        with self.autocast():
            if isinstance(request, Pack):
                return self._score(request) if self.layout.shared else self._score_sequences(request)
            if isinstance(request, Distributions):
                return self._distributions(request), None
            if isinstance(request, NextTokens):
                return self._next_logits(request), None
            return self._own_forward(request), None

    def tree_attention(self, end: Indices, positions: Indices, sources: Indices | None = None) -> Attend:
        """With `sources`, the model's output is right at those tokens only."""
        tree = Tree(torch.from_numpy(end), torch.from_numpy(positions))
        if sources is None or self.layout.loops:
            return PackAttention(tree, self._choose_backend)
        last = Tree(tree.end, tree.positions, torch.from_numpy(np.unique(sources)))
        return PackAttention(tree, self._choose_backend, {self.skipper.attention: last})

    def tree_mixing(self, end: Indices) -> Mix | None:
        least_saved = self.least_saved if self.layout.trunks else np.inf
        return TreeMixing(end, self._upload, least_saved, one_call=self.per_module_weights) if self.mixers else None

    def _choose_backend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> str:
        self.has_attended = True
        return self.flex(query, key, value, layer) if self.backend == "flex" else self.backend

    def _own_forward(self, request: OwnForward) -> Any:
        with ExitStack() as stack:
            if self.layout.shared or request.attention:
                stack.callback(set_attention, self.plain_model, IMPLEMENTATION if self.layout.shared else None)
                set_attention(self.plain_model, request.attention)
            self.rope.forget(self.device)
            return (request.call or self.model)(**request.inputs)

    def _inputs(self, request: NextTokens, read: Tensor | None) -> dict[str, Any]:
        self.rope.forget(self.device)
        read = None if self.layout.loops else read
        return {
            "input_ids": request.ids,
            "position_ids": request.positions,
            # Given a mask, transformers does not look for packed sequences itself, which would wait for the device.
            "attention_mask": torch.ones_like(request.ids, dtype=torch.bool),
            "use_cache": False,
            "attend": self.skipper.around(with_temperature_by_position(request.attend, request.positions), read),
        } | ({"mix": request.mix} if request.mix else {})

    def _score(self, pack: Pack) -> tuple[Tensor, Tensor | None]:
        attend = self.tree_attention(pack.end, pack.positions, None if self._router_options() else pack.sources)
        if self.context_parallel is None:
            return self._score_tokens(pack, attend, self.tree_mixing(pack.end))
        own = self.context_parallel.slice(pack)
        values, _ = self._score_tokens(own, self.context_parallel.around(attend, len(pack)), None)
        return self.context_parallel.join(values, to_device(own.places, self.device), len(pack.targets)), None

    def _distributions(self, request: Distributions) -> Tensor:
        """Score the pack whole on this process, with the logits of one chunk of targets in memory at a time."""
        head, is_given_hidden = self.head, self.layout.shared and self.layout.plain_head
        assert head is not None

        def read_chunk(rows: Tensor, part: slice) -> Tensor:
            logits = head.logits(rows) if is_given_hidden else rows.float()
            return request.read(logits.log_softmax(-1), part)

        def read_out(_: Pack, rows: Tensor) -> Tensor:
            size = max(head.chunk // 4, 1)  # `read` holds several copies of the logits, where the head holds one
            parts = [slice(start, start + size) for start in range(0, len(rows), size)]
            return torch.cat([checkpoint(read_chunk, rows[part], part, use_reentrant=False) for part in parts])

        before = self.read_out, self.context_parallel
        self.read_out, self.context_parallel, self._reads_logits = read_out, None, True
        try:
            return (self._score if self.layout.shared else self._score_sequences)(request.pack)[0]
        finally:
            (self.read_out, self.context_parallel), self._reads_logits = before, False

    def _score_tokens(self, tokens: Pack | Slice, attend: Attend, mix: Mix | None) -> tuple[Tensor, Tensor | None]:
        ids, positions, sources, targets, read = (
            to_device(array, self.device)
            for array in (tokens.ids, tokens.positions, tokens.sources, tokens.targets, np.unique(tokens.sources))
        )
        options = self._router_options()
        inputs = self._inputs(NextTokens(ids[None], positions[None], attend, mix=mix), None if options else read)
        if not self.layout.plain_head:
            output, rows = self._through_own_head(self.plain_model, inputs | options, (0, sources))
            values = self.read_out(tokens, rows) if self.read_out else self._logps(rows, targets)
        else:
            output = self.backbone(**inputs, **options)
            rows = output.last_hidden_state[0].index_select(0, sources)
            if rows.shape[1] != getattr(self.plain_model.get_output_embeddings(), "in_features", rows.shape[1]):
                raise CannotPack("it has further layers before its head")
            values = self.read_out(tokens, rows) if self.read_out else self._read_out(rows, targets, tokens.live)
        return values, self._balance(output.router_logits) if options else None

    def _score_sequences(self, pack: Pack) -> tuple[Tensor, Tensor | None]:
        calls = sequences_of(pack, self.all_reduce_max, batched=self.layout.shared_linears)
        parts: list[Tensor] = []
        router_logits: list[Tensor] = []
        for call in calls:
            with torch.set_grad_enabled(torch.is_grad_enabled() and call.is_live):
                options = self._router_options() if len(call.places) else {}
                output, part = self._score_call(pack, call, options)
            parts.append(part)  # a filler's is empty, and still leads the backward pass through the model
            router_logits += output.router_logits if options else []
        order = np.argsort(np.concatenate([call.places for call in calls]))
        values = torch.cat(parts).index_select(0, self._upload(order))
        balance = self._balance(tuple(router_logits)) if router_logits else None
        return self.read_out(pack, values) if self.read_out else values, balance

    def _score_call(self, pack: Pack, call: Sequences, options: dict[str, bool]) -> tuple[Any, Tensor]:
        self.rope.forget(self.device)
        count, ids = len(call.places), self._upload(pack.ids[call.paths])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False} | options
        if self.head is None:
            output = self.model(**inputs)
            return output, output.logits[:, 0].float().expand(count)
        where = self._upload(call.rows), self._upload(call.columns)
        if self._linears is None:
            output, rows = self._through_own_head(self.model, inputs, where)
        else:
            with self._linears.on(grid := SequenceGrid.of(call.paths, self._upload)):
                output, rows = self._through_own_head(self.model, inputs, where)
            self._linears.again_behind(rows, grid)
        targets = self._upload(pack.targets[call.places])
        return output, rows[:count] if self.read_out else self._logps(rows[:count], targets)

    def _upload(self, indices: Indices) -> Tensor:
        return to_device(indices, self.device)

    def _router_options(self) -> dict[str, bool]:
        return {"output_router_logits": True} if self.balances_experts and torch.is_grad_enabled() else {}

    def _through_own_head(
        self, model: Any, inputs: dict[str, Any], where: tuple[Any, Any], *, logits: bool = False
    ) -> tuple[Any, Tensor]:
        """The whole model's output, and `where` its logits, or for `read_out` what its output layer was given."""
        given: list[Tensor] = []

        def select(layer: nn.Module, hidden: tuple[Tensor, ...]) -> Tensor | None:
            if hidden[0].ndim != 3:
                return None
            given.append(hidden[0][where])
            return given[0][None]

        with self.plain_model.get_output_embeddings().register_forward_pre_hook(select):
            output = model(**inputs)
        if self.read_out and not (logits or self._reads_logits):
            return output, given[0]
        return output, output.logits[0] if given else output.logits[where]

    def _logps(self, logits: Tensor, targets: Tensor) -> Tensor:
        def logps(logits: Tensor, targets: Tensor) -> Tensor:
            return (logits.float() / self.temperature).log_softmax(-1).gather(-1, targets[:, None])[:, 0]

        assert self.head is not None
        chunks = zip(logits.split(self.head.chunk), targets.split(self.head.chunk), strict=True)
        return torch.cat([checkpoint(logps, *chunk, use_reentrant=False) for chunk in chunks])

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
        inputs, read = self._inputs(request, request.read), request.read
        if self.layout.plain_head:
            hidden = self.backbone(**inputs).last_hidden_state
            return self.head.logits(hidden[:, -1] if read is None else hidden[0, read])
        where = (slice(None), -1) if read is None else (0, read)
        return self._through_own_head(self.plain_model, inputs, where, logits=True)[1].float()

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
