"""Decides which rows of a step each process gets, and how they are packed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from runner.core.long_list import is_long_list, sort_answers, split_list
from runner.core.pack import Indices, Pack, build_pack, index_pairs, split_into_packs, split_over_processes
from runner.core.row import Row
from runner.methods.base import Method
from runner.methods.lists import can_split_lists, step_counts
from runner.scoring.layout import Layout


@dataclass(frozen=True)
class LongList:
    """A list of answers that is too long for one pack, in parts. long_lists.py trains on it."""

    packs: list[Pack]
    answers: int
    pair_count: int
    members: dict[str, Indices]  # by role, each pair's branch, counted through that role's branches in all the packs


@dataclass(frozen=True)
class StepPlan:
    """One process's rows and packs for one step."""

    counts: Mapping[str, float]  # over all processes
    rows: list[Row]  # this process's
    packs: list[Pack]
    # Scored first and without gradients, because the first backward pass needs the whole step's statistic.
    statistic_packs: list[Pack]
    held: int = 1  # this many of `packs` have their own part of the statistic, and wait for it before going backward
    held_tokens: int = 0  # the tokens whose activations those packs keep
    long_lists: list[LongList] = field(default_factory=list)  # this process's; their parts are not among `packs`
    has_long_lists: bool = False  # on any process

    @property
    def part_packs(self) -> list[Pack]:
        """Return the packs of all the long lists."""
        return [pack for long_list in self.long_lists for pack in long_list.packs]


@dataclass(frozen=True)
class Planner:
    """Shares a step's rows among the processes, and packs this process's share."""

    method: Method
    pack_tokens: int
    rank: int
    processes: int
    regime: Callable[[int], tuple[int, ...]]  # from a length to its RoPE scaling; only equal ones share a pack
    pool_before: int | None
    layout: Layout = Layout()
    held_tokens: int = 0  # the most tokens whose graphs may wait for the step's statistic

    def local_rows(self, rows: Sequence[Row]) -> list[Row]:
        """Return this process's share of a step's rows."""
        return split_over_processes(rows, self.processes)[self.rank]

    def packs(self, rows: Sequence[Row]) -> list[Pack]:
        """Return the rows in packs of at most `pack_tokens` tokens.

        A longer list is cut into parts that have no pairs, and any other longer row has a pack to itself.
        """
        fitting = []
        for row in rows:
            if self._is_long_list(row):
                fitting += split_list(row, self.pack_tokens, shared=self.layout.shared)
            else:
                fitting.append(row)
        return [self._pack(part) for part in self._split(fitting)]

    def plan(self, all_rows: Sequence[Row], *, training: bool) -> StepPlan:
        """Return this process's plan for a step, given the rows of all processes."""
        counts = step_counts(self.method, all_rows)
        rows = self.local_rows(all_rows)
        if any(map(self._is_long_list, all_rows)):
            packs = self.packs([row for row in rows if not self._is_long_list(row)])
            long_lists = [self._long_list(row) for row in rows if self._is_long_list(row)]
            return StepPlan(counts, rows, packs, [], long_lists=long_lists, has_long_lists=True)
        if not (training and self.method.has_statistic):
            return StepPlan(counts, rows, self.packs(rows), [])

        # The loss needs a statistic of the whole step, such as KTO's KL. As many packs as fit wait for it.
        parts = sorted(self._split(rows), key=len, reverse=True)
        held: list[Pack] = []
        held_tokens = 0
        for pack in map(self._pack, parts):
            kept = self._kept_tokens(pack)
            if held and held_tokens + kept > self.held_tokens:
                break
            held.append(pack)
            held_tokens += kept

        # The other rows are split into what the statistic needs and what is trained, so their prompts run twice.
        rest = [row for part in parts[len(held) :] for row in part]
        trained = [row.filter_branches(lambda branch: not branch.detached) for row in rest]
        detached = [row.filter_branches(lambda branch: branch.detached) for row in rest]
        detached = [row for row in detached if row.branches]
        packs = [*held, *self.packs(trained)]
        return StepPlan(counts, rows, packs, self.packs(detached), max(len(held), 1), held_tokens)

    def _kept_tokens(self, pack: Pack) -> int:
        """Return how many of the pack's tokens keep their activations for its backward pass."""
        if self.layout.detached_pass is None:
            return len(pack)
        return self.layout.detached_pass.kept_tokens(pack, self.regime)

    def _is_long_list(self, row: Row) -> bool:
        """True if the row is a list that has to be trained in parts."""
        return can_split_lists(self.method) and is_long_list(row, self.pack_tokens, shared=self.layout.shared)

    def _long_list(self, row: Row) -> LongList:
        """Return a list's row as a pack for each of its parts."""
        packs = [self._pack([part]) for part in split_list(row, self.pack_tokens, shared=self.layout.shared)]
        answers = len({tuple(branch.ids) for branch in row.branches})
        return LongList(packs, answers, row.pair_count, index_pairs([sort_answers(row)])[row.pair_count])

    def _split(self, rows: Sequence[Row]) -> list[list[Row]]:
        """Partition the rows into lists, each of which becomes one pack."""
        return split_into_packs(rows, self.pack_tokens, self.regime, shared=self.layout.shared)

    def _pack(self, rows: Sequence[Row]) -> Pack:
        """Return the rows as one pack."""
        pack = build_pack(rows, pool_before=self.pool_before, shared=self.layout.takes_trees)
        if not self.layout.shared:
            return pack
        # Parts of rows must get the RoPE frequencies that the whole rows would.
        longest = max(row.longest for row in rows)
        if self.regime(longest) == self.regime(int(pack.positions.max()) + 1):
            return pack
        return pack.extended_to(longest)
