"""The sequences that are decoded together: their rows in the cache, and the forward passes that advance them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from runner.core.pack import Indices, lay_out, split_into_packs
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.rollout.generator import Episode
from runner.rollout.native.attention import Extension, Place, Prefill, Step, Writer
from runner.rollout.native.cache import KeyValues, MixerStates, Shapes, move_rows
from runner.scoring.mixers import Mix
from runner.scoring.scorer import NextTokens, Scorer, to_device


@dataclass(eq=False)
class CachedPrompt:
    """A prompt whose keys and values are held once, in one row of the cache, for all episodes of its group."""

    content: Prompt
    row: int | None = None


@dataclass(eq=False)
class Live:
    """An episode that has been admitted and has not ended."""

    episode: Episode
    prompt: CachedPrompt
    uniform: np.ndarray  # its random numbers, one for each place that it may fill
    row: int | None = None
    cached: int = 0  # how many of its own tokens have been through the model
    paused: bool = False

    @property
    def place(self) -> Place:
        assert self.row is not None and self.prompt.row is not None
        return Place(self.row, self.cached, self.prompt.row, len(self.prompt.content))


@dataclass(frozen=True)
class Capacity:
    sequences: int
    new_tokens: int
    prompts: int
    prompt_tokens: int


def _arrange(zones: Sequence[Sequence[Live] | Sequence[CachedPrompt]], tensors: Callable[[], list[Tensor]]) -> None:
    """Gives each zone's members the next run of rows, and moves as few as it can."""
    moves, first = [], 0
    for zone in zones:
        rows = range(first, first := first + len(zone))
        outside = [member for member in zone if member.row is None or member.row not in rows]
        for member, hole in zip(outside, sorted(set(rows) - {member.row for member in zone}), strict=True):
            if member.row is not None:
                moves.append((member.row, hole))
            member.row = hole
    if moves and (moved := tensors()):
        move_rows(moved, *to_device(moves, moved[0].device).T)


class Batch:
    """Those that are running have the first rows, so that a step reads one slice of each tensor."""

    def __init__(
        self, scorer: Scorer, shapes: Shapes, capacity: Capacity, pack_tokens: int, run: Callable[[NextTokens], Tensor]
    ) -> None:
        self.scorer, self.capacity, self.run, self.device = scorer, capacity, run, scorer.device
        # Under ZeRO-3 each call of a mixer is collective, so a pass must make just one.
        self.pack_tokens = 0 if scorer.mixers and scorer.per_module_weights else pack_tokens
        self._prompts = KeyValues(shapes, capacity.prompts, capacity.prompt_tokens)
        self._own = KeyValues(shapes, capacity.sequences, capacity.new_tokens)
        self._states = MixerStates(shapes, capacity.sequences)
        self.last_tokens = torch.zeros(capacity.sequences, dtype=torch.long, device=self.device)
        self.running: list[Live] = []  # by row
        self.paused: list[Live] = []
        self.prompts: list[CachedPrompt] = []

    def __len__(self) -> int:
        return len(self.running) + len(self.paused)

    def arrange(self, added: Sequence[Live] = ()) -> None:
        """Frees the rows of those that need no further pass."""
        kept = [
            live
            for live in chain(self.running, self.paused, added)
            if live.episode.ending is None and (live.row is None or live.cached + 1 < len(live.uniform))
        ]
        self.running, self.paused = ([live for live in kept if live.paused is paused] for paused in (False, True))
        self.prompts = list(dict.fromkeys(live.prompt for live in kept))
        own, given = (
            max((live.cached for live in kept), default=0),
            max((len(p.content) for p in self.prompts), default=0),
        )
        _arrange(
            [self.running, self.paused], lambda: [self.last_tokens, *self._states.tensors, *self._own.tensors(own)]
        )
        _arrange([self.prompts], lambda: self._prompts.tensors(given))
        self.running.sort(key=lambda live: live.row or 0)

    def admit(self, groups: Sequence[list[Live]]) -> Iterator[tuple[list[Live], Tensor]]:
        """Computes each group's prompt once. Yields sequences with the logits of their next tokens."""
        self.arrange(list(chain(*groups)))
        rows = [
            Row(group[0].prompt.content, [Branch("prompt", [], values={"group": n})]) for n, group in enumerate(groups)
        ]
        for part in split_into_packs(rows, self.pack_tokens, self.scorer.rope):
            for pack in [part] if self.pack_tokens else [[row] for row in part]:
                yield self._prefill(pack, [groups[int(row.branches[0].values["group"])] for row in pack])

    def _prefill(self, rows: list[Row], groups: list[list[Live]]) -> tuple[list[Live], Tensor]:
        ids, positions, end, by_branch = lay_out(rows)
        paths, places = [by_branch[row, 0] for row in range(len(rows))], [group[0].place for group in groups]
        writer = Writer(self._prompts, [(at.prompt_row, 0, path) for at, path in zip(places, paths, strict=True)])
        members = [(index, places[index].row, live.row) for index, group in enumerate(groups) for live in group]
        group_of, firsts, all_rows = to_device(members, self.device).T
        for state in self._states.tensors:
            state.index_fill_(0, all_rows, 0)
        logits = self._flat(ids, positions, Prefill(self.scorer.tree_attention(end, positions), writer), places, paths)
        move_rows(self._states.tensors, firsts, all_rows)
        return list(chain(*groups)), logits[group_of]

    def resume(self, resumed: Sequence[Live]) -> Iterator[tuple[list[Live], Tensor]]:
        """Computes the tokens that they were given, and nothing that came before."""
        part: list[Live] = []
        for live in resumed:
            if part and sum(len(one.episode.ids) - one.cached for one in [*part, live]) > self.pack_tokens:
                yield part, self._extend(part)
                part = []
            part.append(live)
        if part:
            yield part, self._extend(part)

    def _extend(self, part: list[Live]) -> Tensor:
        places, new = [live.place for live in part], [live.episode.ids[live.cached :] for live in part]
        ids = np.concatenate(new)
        paths = np.split(np.arange(len(ids)), np.cumsum([len(tokens) for tokens in new])[:-1])
        positions = [path - path[0] + at.prompt_tokens + at.tokens for at, path in zip(places, paths, strict=True)]
        attend = Extension(self._prompts, self._own, places, paths)
        logits = self._flat(ids, np.concatenate(positions), attend, places, paths)
        attend.store()
        for live in part:
            live.cached, live.paused = len(live.episode.ids), False
        return logits

    def _flat(
        self, ids: Indices, positions: Indices, attend: Prefill | Extension, places: list[Place], paths: list[Indices]
    ) -> Tensor:
        tokens, at, last = (to_device(part, self.device) for part in (ids, positions, [path[-1] for path in paths]))
        mix = self._mixing(places, paths) if self.scorer.mixers else None
        return self.run(NextTokens(tokens[None], at[None], attend, last, mix))

    def _mixing(self, places: list[Place], paths: list[Indices]) -> Mix:
        """Each sequence goes through a mixer by itself, from its own state."""
        sequences = [
            (to_device(path, self.device), self._states.of(at.row)) for at, path in zip(places, paths, strict=True)
        ]

        def mix(mixer: object, hidden: Tensor, forward: Callable[..., Tensor]) -> Tensor:
            parts = [forward(hidden[:, path], cache=states) for path, states in sequences]
            mixed = parts[0].new_empty(*hidden.shape[:2], parts[0].shape[2])
            for (path, _), part in zip(sequences, parts, strict=True):
                mixed[:, path] = part
            return mixed

        return mix

    def step(self) -> tuple[list[Live], Tensor]:
        """Computes the last token of each that is running."""
        running, states = self.running, self._states.of(0, len(self.running))
        attend = Step(self._prompts, self._own, [live.place for live in running], self.device)
        ids = self.last_tokens[: len(running), None]
        logits = self.run(
            NextTokens(ids, attend.positions, attend, mix=lambda mixer, hidden, forward: forward(hidden, cache=states))
        )
        for live in running:
            live.cached += 1
        return running, logits
