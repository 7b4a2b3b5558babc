"""Plans the calls in which a mixer goes through a pack's forest. mixers.py makes them, and `plan` counts them."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from runner.core.pack import Indices, common_prefix_length, leaf_paths
from runner.scoring.paths import batch_paths, pad_paths

# Paths repeat their shared tokens. Beyond this many times the pack, activations are computed again, not kept.
KEPT_PER_TOKEN = 3
# What a trunk must save to be worth a separate call. A GPU gains little from small ones, and pays for each launch.
MIN_TOKENS_SAVED = {"cpu": 128, "cuda": 2048}
# Given one token and a state, mixers take their decoding path, which has no backward pass.
MIN_CALL_LENGTH = 2


@dataclass(frozen=True)
class MixerCall:
    """One call of a mixer's original code, on a trunk or on a batch of tails."""

    paths: Indices  # [paths, length], indices of the pack's tokens
    parent: int | None = None  # the index of the trunk's call whose final state it starts from
    is_trunk: bool = False


def plan_calls(end: Indices, min_tokens_saved: float, *, one_call: bool = False) -> list[MixerCall]:
    """Return the calls for a forest, each after the call whose state it needs.

    A shared stretch becomes a trunk where that saves at least `min_tokens_saved` tokens. With `one_call`, which ZeRO-3
    needs to keep processes in step, all paths form one batch, and its padding is not bounded.
    """
    if one_call:
        return [MixerCall(pad_paths(leaf_paths(end)))]
    calls: list[MixerCall] = []

    def add_calls_after(trunk: _Trunk, trunk_call: int | None) -> None:
        """Plan the calls for all that follows a trunk."""
        for tails in batch_paths(trunk.tails, KEPT_PER_TOKEN * len(end)):
            calls.append(MixerCall(pad_paths(tails), trunk_call))
        for child in trunk.children:
            calls.append(MixerCall(pad_paths([child.tokens]), trunk_call, is_trunk=True))
            add_calls_after(child, len(calls) - 1)

    root = _Trunk(np.empty(0, np.int64))
    _attach_paths(root, leaf_paths(end), min_tokens_saved)
    add_calls_after(root, None)
    return calls


def repeats_too_much(calls: list[MixerCall], tokens: int) -> bool:
    """True if the calls for a pack of `tokens` tokens hold so many that their activations are not kept."""
    return sum(call.paths.size for call in calls) > KEPT_PER_TOKEN * tokens


@dataclass
class _Trunk:
    """Tokens that several paths share, and what follows them. The root has no tokens."""

    tokens: Indices
    children: list["_Trunk"] = field(default_factory=list)
    tails: list[Indices] = field(default_factory=list)  # the rest of each path that is on no further trunk


def _attach_paths(trunk: _Trunk, paths: list[Indices], min_tokens_saved: float, shared: int = 0) -> None:
    """Add the paths that follow `trunk` to it, as tails or under further trunks. Their first `shared` tokens agree.

    A further trunk costs a call, so it is made only where it saves at least `min_tokens_saved` tokens.
    """
    by_next_token = defaultdict(list)
    for path in paths:
        by_next_token[int(path[shared])].append(path)

    for group in by_next_token.values():
        common = min(common_prefix_length(group[0], path) for path in group)
        trunk_length = min(common, min(map(len, group)) - MIN_CALL_LENGTH)
        tokens_saved = trunk_length * (len(group) - 1)
        if trunk_length >= MIN_CALL_LENGTH and tokens_saved >= min_tokens_saved:
            child = _Trunk(group[0][:trunk_length])
            _attach_paths(child, [path[trunk_length:] for path in group], min_tokens_saved, common - trunk_length)
            trunk.children.append(child)
        elif len(group) > 1:  # some of them may share a longer stretch
            _attach_paths(trunk, group, min_tokens_saved, common)
        else:
            trunk.tails += group
