"""The generator that needs nothing but the model. Sequences are admitted as others finish."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from runner.core.machine import GIB
from runner.rollout.episodes import Episodes
from runner.rollout.generator import MAX_SEQUENCES, Callbacks, Episode, Generator, Request, Sampling
from runner.rollout.native.batch import Batch, CachedPrompt, Capacity, Live
from runner.rollout.native.cache import Shapes
from runner.rollout.native.draw import draw
from runner.rollout.native.lockstep import Gather, Lockstep, alone
from runner.rollout.native.memory import CACHE_SHARE, COPIES_SHARE, capacity, free_bytes
from runner.rollout.native.weights import DecodingWeights
from runner.scoring.scorer import NextTokens, Scorer, evaluating, to_device
from runner_kernels.dispatch import decoding

# Preparing the weights takes as long as several steps.
FEWEST_TOKENS_TO_PREPARE = 16
# A pass over new prompts holds up all that are running, so it waits until this share of the rows is free.
ADMITTED_SHARE = 1 / 8


@dataclass
class NativeGenerator(Generator):
    scorer: Scorer
    pack_tokens: int
    gather: Gather | None = None  # given if the weights are sharded
    cache_gib: float | None = None  # None: sized from what is free
    memory_gib: float | None = None  # the most that this process may hold in all

    def __post_init__(self) -> None:
        self.lockstep = Lockstep(self.gather or alone, lambda: Shapes.of(self.scorer))
        # Whether a step is queued before the host has seen the last one's tokens. It costs a token for each stop.
        self.runs_ahead = self.scorer.device.type == "cuda"

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes.of(self.scorer)

    @decoding()
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, callbacks: Callbacks | None = None
    ) -> list[list[Episode]]:
        episodes = Episodes(requests, sampling, callbacks, self.context)
        scorer, rows = self.scorer, min(sum(request.count for request in requests), MAX_SEQUENCES)
        prepares = self.gather is None and max(episodes.limits, default=0) >= FEWEST_TOKENS_TO_PREPARE
        with evaluating(scorer):
            shapes, copies = self.shapes, COPIES_SHARE * free_bytes(scorer.device, self.memory_gib)
            with DecodingWeights(scorer.model if prepares else None, scorer.dtype, rows, copies) as weights:
                for groups, size in self._batches(episodes):
                    batch = Batch(scorer, shapes, size, self.pack_tokens, self._forward)
                    _Decoding(self, episodes, batch, weights).run(groups)
                    del batch  # before the next is allocated
            self.lockstep.finish()
        return episodes.finish()

    def _forward(self, request: NextTokens) -> Tensor:
        self.lockstep.before_pass()
        self.tokens_computed += request.ids.numel()
        logits: Tensor = self.scorer(request)[0]
        return logits

    def _batches(self, episodes: Episodes) -> Iterator[tuple[list[list[Episode]], Capacity]]:
        """Mostly one. A cache has room for its longest sequence in every row, so if it is short, lengths are sorted."""
        device, rope = self.scorer.device, self.scorer.rope
        room = CACHE_SHARE[device.type] * free_bytes(device, self.memory_gib)
        room = room if self.cache_gib is None else self.cache_gib * GIB

        def size_for(groups: list[list[Episode]]) -> Capacity:
            longest = max(len(episodes.prompt(group[0])) for group in groups)
            limit = max(episodes.limits[group[0].request] for group in groups)
            return capacity(self.shapes, room, [len(group) for group in groups], longest, limit)

        def kind(group: list[Episode]) -> Hashable:
            first = len(episodes.prompt(group[0]))
            last = first + episodes.limits[group[0].request]
            # Dynamic and long RoPE read the largest position of a whole pass.
            regime = rope(first) if rope(first) == rope(last - 1) else group[0].request
            return regime, None if all_fit else last.bit_length()

        groups = sorted(filter(None, episodes.groups), key=lambda group: -len(episodes.prompt(group[0])))
        all_fit = not groups or size_for(groups).sequences == sum(map(len, groups))
        for _, members in groupby(groups, kind):
            size = size_for(alike := list(members))
            most = size.sequences
            yield [group[first : first + most] for group in alike for first in range(0, len(group), most)], size


class _Drawn:
    """Tokens and their log-probs on their way to the host."""

    def __init__(self, sequences: list[Live], tokens: Tensor, logps: Tensor) -> None:
        self.places = [(live, live.cached) for live in sequences]
        self._values = torch.stack([tokens.double(), logps.double()], 1).to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def read(self) -> list[list[float]]:
        if self._arrived:
            self._arrived.synchronize()
        return self._values.tolist()


class _Decoding:
    def __init__(self, generator: NativeGenerator, episodes: Episodes, batch: Batch, weights: DecodingWeights) -> None:
        self.generator, self.episodes, self.batch, self.weights = generator, episodes, batch, weights
        self.unread: deque[_Drawn] = deque()

    def run(self, groups: list[list[Episode]]) -> None:
        waiting, batch, episodes = deque(groups), self.batch, self.episodes
        ahead = self.generator.runs_ahead
        while (waiting or len(batch) or episodes.paused) and not episodes.given_up:
            resumed = set(episodes.resumed())
            admitted = self._admitted(waiting)
            if resumed or admitted:
                self.weights.use(False)  # they are made for few rows
                for passed in batch.resume([live for live in batch.paused if live.episode in resumed]):
                    self._draw(*passed)
                for passed in batch.admit(admitted):
                    self._draw(*passed)
                    if episodes.given_up:
                        return
                self._read(but=len(self.unread) * ahead)
            elif batch.running:
                self.weights.use(True)
                self._draw(*batch.step())
                self._read(but=int(ahead))
            elif not self.generator.lockstep.keep_up():
                episodes.wait()
            batch.arrange()
            if not batch.running:
                self._read(but=0)
                batch.arrange()

    def _admitted(self, waiting: deque[list[Episode]]) -> list[list[Live]]:
        batch, episodes = self.batch, self.episodes
        rows, prompts = batch.capacity.sequences - len(batch), batch.capacity.prompts - len(batch.prompts)
        if not waiting or (batch.running and rows < ADMITTED_SHARE * batch.capacity.sequences):
            return []
        admitted: list[list[Live]] = []
        while waiting and len(waiting[0]) <= rows and len(admitted) < prompts:
            group = waiting.popleft()
            prompt, rows = CachedPrompt(episodes.prompt(group[0])), rows - len(group)
            admitted.append([Live(episode, prompt, episodes.random_numbers(episode)) for episode in group])
        return admitted

    def _draw(self, sequences: list[Live], logits: Tensor) -> None:
        sampling, device = self.episodes.sampling, logits.device
        uniform = to_device(np.array([live.uniform[live.cached] for live in sequences]), device)
        tokens, logps = draw(logits, uniform, sampling.temperature, sampling.top_p)
        self.batch.last_tokens.index_copy_(0, to_device([live.row for live in sequences], device), tokens)
        self.unread.append(_Drawn(sequences, tokens, logps))

    def _read(self, *, but: int) -> None:
        while len(self.unread) > but:
            drawn = self.unread.popleft()
            for (live, place), (token, logp) in zip(drawn.places, drawn.read(), strict=True):
                # A token that was drawn before the host saw a stop is dropped.
                if live.episode.ending is None and not live.paused and place == len(live.episode.ids):
                    live.paused = not self.episodes.add(live.episode, int(token), logp)
