"""Rows laid out as one flat forest of tokens, and the division of a step's rows over processes and packs.

Trees are laid out depth-first, and positions count along the path from the root. Here two prompts share a system
prompt, and each has two completions:

    tokens     sys sys q1 q1 a a b b b q2 c c d
    positions   0   1  2  3  4 5 4 5 6 2  3 4 3

A token sees its ancestors: `j` is visible to `i` when `j <= i < end[j]`, where `end[j]` is the end of `j`'s subtree.
Sliding windows, chunks and Llama 4's query temperature all go by these positions, and not by the place in the pack.

Rows are dealt to processes by their number of tokens, and rows with equal prompts stay together.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from runner.core.images import TokenizedImage, distinct_images, has_images
from runner.core.row import Branch, Row, shared_length

Indices = NDArray[np.int64]

# Sharing a few tokens between rows saves less than the extra attention segment costs. A whole prompt is shared
# however short it is, because a group of samples would repeat it many times.
MIN_SHARED_PREFIX = 8


@dataclass(frozen=True)
class Role:
    """The branches of one role in a pack, with the indices of their scored tokens among the pack's targets."""

    branches: list[Branch]
    target: Indices  # per scored token, its index in `Pack.targets`
    owner: Indices  # per scored token, its index in `branches`
    tokens: Indices  # per branch


@dataclass(frozen=True)
class Pack:
    """Rows flattened into one sequence without padding, with shared prefixes stored once.

    Token `j` is visible to token `i` exactly when `j <= i < end[j]`. The token at `sources[t]` predicts `targets[t]`.
    Each such pair stands once, and the first `live` need a gradient. The tokens of `images` have negative ids, and
    are never targets.
    """

    ids: Indices
    positions: Indices
    end: Indices
    sources: Indices
    targets: Indices
    live: int
    roles: dict[str, Role]
    rows: int
    # Empty unless a row is a list. By the number of pairs in their row, and then by role, the pairs' branches, as
    # indices into that role's. A row that is no list counts as one pair.
    pairs: dict[int, dict[str, Indices]] = field(default_factory=dict)
    images: tuple[TokenizedImage, ...] = ()  # each once, however often it stands in the pack
    # [axes, tokens], where a model does not count an image's tokens one by one. The scorer sets it for its model before
    # it cuts the pack. `positions` remain the depths in the forest, by which windows are measured.
    rotary_positions: Indices | None = None

    def __len__(self) -> int:
        """Return the number of tokens in the pack."""
        return len(self.ids)

    def extended_to(self, length: int) -> "Pack":
        """Return the pack with a dummy token at position `length - 1`, which sees no other and is not scored.

        The model then chooses the RoPE frequencies of a sequence of that length.
        """
        ids = np.append(self.ids, 0)
        positions = np.append(self.positions, length - 1)
        return replace(self, ids=ids, positions=positions, end=np.append(self.end, len(ids)))


def common_prefix_length(first: Sequence[int] | Indices, second: Sequence[int] | Indices) -> int:
    """Return the length of the prefix that two arrays have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.asarray(first[:length]) != np.asarray(second[:length]))
    if len(differences):
        return int(differences[0])
    return length


def lay_out(
    rows: Sequence[Row], *, shared: bool = True
) -> tuple[Indices, Indices, Indices, dict[tuple[int, int], Indices]]:
    """Arrange the rows' tokens as prefix trees in depth-first order, and return `Pack`'s `ids`, `positions` and `end`.

    The fourth result maps each (row index, branch index) to the indices of its prompt's and its own tokens.
    Unless `shared`, each branch follows a copy of its prompt, but a list's answer stands once whatever its roles.
    """
    capacity = sum(tokens_in_pack(row, shared) for row in rows)
    ids, positions, end = (np.empty(capacity, np.int64) for _ in range(3))
    paths: dict[tuple[int, int], Indices] = {}
    path: Indices = np.empty(0, np.int64)
    previous_key: list[int] = []
    previous_prompt = None
    length = 0
    for r in sorted(range(len(rows)), key=lambda r: rows[r].prompt.key):
        row = rows[r]
        repeats_prompt = bool(row.prompt) and row.prompt == previous_prompt
        previous_prompt = row.prompt
        for nth, b in enumerate(sorted(range(len(row.branches)), key=lambda b: row.branches[b].ids)):
            sequence = row.prompt.followed_by(row.branches[b].ids)
            common = 0
            is_repeated_answer = row.pairs is not None and nth > 0 and sequence.key == previous_key
            if shared or is_repeated_answer:
                common = shared_length(previous_key, sequence.key)
            previous_key = sequence.key
            if nth == 0 and common < MIN_SHARED_PREFIX and not repeats_prompt:
                common = 0

            # The previous sequence's subtrees beyond the common prefix end here, and this one's new tokens follow.
            end[path[common:]] = length
            fresh = np.arange(length, length + len(sequence) - common)
            ids[fresh] = sequence.ids[common:]
            positions[fresh] = np.arange(common, len(sequence))
            path = np.concatenate([path[:common], fresh])
            paths[r, b] = path
            length += len(fresh)
    end[path] = length
    return ids[:length], positions[:length], end[:length], paths


def tokens_in_pack(row: Row, shared: bool) -> int:
    """Return the row's size in a pack, with or without sharing between its branches."""
    if shared:
        return row.tokens
    if row.pairs is not None:
        return sum(len(row.prompt) + len(ids) for ids in {tuple(branch.ids) for branch in row.branches})
    return sum(len(row.prompt) + len(branch.ids) for branch in row.branches)


def leaf_paths(end: Indices) -> list[Indices]:
    """Return, for each leaf of a forest, the indices of its tokens from the root."""
    paths: list[Indices] = []
    path: Indices = np.empty(0, np.int64)
    leaves = np.flatnonzero(end == np.arange(1, len(end) + 1))
    for start, stop in pairwise([0, *(leaves + 1)]):
        path = np.concatenate([path[end[path] > start], np.arange(start, stop)])
        paths.append(path)
    return paths


def build_pack(rows: Sequence[Row], *, pool_before: int | None = None, shared: bool = True) -> Pack:
    """Return the rows as one pack, with the targets of their branches.

    `pool_before` is a reward model's padding id. With it, a branch's only target is its last token that is not
    padding, which is where a classifier reads its score.
    """
    ids, positions, end, paths = lay_out(rows, shared=shared)
    branches, sources, targets = [], [], []
    for r, row in enumerate(rows):
        for b, branch in enumerate(row.branches):
            path = paths[r, b]
            if pool_before is None:
                scored = np.array(row.targets(branch), np.int64)
                sources.append(path[scored - 1])
            else:
                scored = np.flatnonzero(ids[path] != pool_before)[-1:]
                sources.append(path[scored])
            targets.append(ids[path[scored]].clip(min=0))  # a classifier, which ignores them, may read an image's end
            branches.append(branch)

    # Branches that share a prefix may share a (source, target) pair, which is scored once. Live pairs sort first.
    tokens = np.array([len(part) for part in sources], np.int64)
    detached = np.repeat([int(branch.detached) for branch in branches], tokens)
    shape = (2, len(ids), int(ids.max(initial=0)) + 1)
    keys = np.ravel_multi_index((detached, np.concatenate(sources), np.concatenate(targets)), shape)
    # A pack whose every token is masked still needs a graph for the backward pass that other processes wait for.
    if not len(keys):
        keys = np.zeros(1, np.int64)
    unique, inverse = np.unique(keys, return_inverse=True)
    is_detached, unique_sources, unique_targets = np.unravel_index(unique, shape)

    per_branch = np.split(inverse, np.cumsum(tokens))
    members = defaultdict(list)
    for index, branch in enumerate(branches):
        members[branch.role].append(index)
    roles = {
        role: Role(
            branches=[branches[i] for i in indices],
            target=np.concatenate([per_branch[i] for i in indices]),
            owner=np.repeat(np.arange(len(indices)), tokens[indices]),
            tokens=tokens[indices],
        )
        for role, indices in members.items()
    }
    live = int((is_detached == 0).sum())
    pack = Pack(ids, positions, end, unique_sources.copy(), unique_targets.copy(), live, roles, len(rows))
    pack = replace(pack, pairs=index_pairs(rows))
    if ids.min() < 0:
        return replace(pack, images=images_in(rows))
    return pack


def images_in(rows: Sequence[Row]) -> tuple[TokenizedImage, ...]:
    """Return the distinct images in the rows' prompts and branches."""
    sequences = [row.prompt.ids for row in rows] + [branch.ids for row in rows for branch in row.branches]
    return tuple(distinct_images(token for ids in sequences if has_images(ids) for token in ids))


def forest_pack(ids: Indices, positions: Indices, end: Indices, images: tuple[TokenizedImage, ...]) -> Pack:
    """Return the forest of `lay_out` as a pack without targets."""
    nothing = np.empty(0, np.int64)
    return Pack(ids, positions, end, sources=nothing, targets=nothing, live=0, roles={}, rows=0, images=images)


def index_pairs(rows: Sequence[Row]) -> dict[int, dict[str, Indices]]:
    """Return `Pack.pairs` for these rows."""
    if not any(row.pairs for row in rows):
        return {}
    role_sizes: Counter[str] = Counter()
    members: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        index_in_role = []
        for branch in row.branches:
            index_in_role.append(role_sizes[branch.role])
            role_sizes[branch.role] += 1
        for pair in row.pairs or [range(len(row.branches))]:
            for b in pair:
                members[row.pair_count][row.branches[b].role].append(index_in_role[b])
    return {
        size: {role: np.array(indices, np.int64) for role, indices in by_role.items()}
        for size, by_role in members.items()
    }


def filler_pack() -> Pack:
    """Return a pack of one token, for a process that has no rows left while a collective operation needs it."""
    zero = np.zeros(1, np.int64)
    return Pack(ids=zero, positions=zero, end=zero + 1, sources=zero, targets=zero, live=1, roles={}, rows=0)


def split_into_packs(
    rows: Sequence[Row], budget: int, regime: Callable[[int], Hashable] = lambda length: 0, *, shared: bool = True
) -> list[list[Row]]:
    """Split the rows into lists of at most `budget` packed tokens, keeping prompts with a common prefix together.

    A row over the budget gets a pack of its own. `regime` maps a sequence length to a key for its RoPE frequencies,
    and rows share a pack only if their longest sequences have the same key.
    """
    by_regime = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.prompt.key):
        by_regime[regime(row.longest)].append(row)
    packs: list[list[Row]] = []
    for alike in by_regime.values():
        used = 0
        for index, row in enumerate(alike):
            added = tokens_in_pack(row, shared)
            if index and shared:
                common = shared_length(alike[index - 1].prompt.key, row.prompt.key)
                if common >= MIN_SHARED_PREFIX:
                    added -= common
            if index and used + added <= budget:
                packs[-1].append(row)
                used += added
            else:
                packs.append([row])
                used = tokens_in_pack(row, shared)
    return packs


def split_over_processes(rows: Sequence[Row], processes: int) -> list[list[Row]]:
    """Return each process's rows, balanced by tokens. One prompt's rows stay together unless a process would idle."""
    by_prompt = defaultdict(list)
    for index, row in enumerate(rows):
        by_prompt[row.prompt or index].append(row)
    clusters = list(by_prompt.values())
    while 0 < len(clusters) < min(processes, len(rows)):
        clusters.sort(key=len)
        largest = clusters.pop()
        clusters += [largest[::2], largest[1::2]]

    def cluster_tokens(cluster: list[Row]) -> int:
        """Return the tokens of rows that have the same prompt, counting it once."""
        return sum(row.tokens for row in cluster) - (len(cluster) - 1) * len(cluster[0].prompt)

    shares: list[list[Row]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for cluster in sorted(clusters, key=cluster_tokens, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest] += cluster
        loads[lightest] += cluster_tokens(cluster)
    return shares
