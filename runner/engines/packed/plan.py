"""Decides which rows of a step each process gets, and how they are packed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from runner.core.pack import Pack, build_pack, split_into_packs, split_over_processes
from runner.core.row import Row
from runner.methods.base import Method
from runner.methods.lists import step_counts
from runner.scoring.layout import Layout


@dataclass(frozen=True)
class StepPlan:
    """One process's rows and packs for one step."""

    counts: Mapping[str, float]  # over all processes
    rows: list[Row]  # this process's
    packs: list[Pack]
    # Scored first and without gradients, because the first backward pass needs the whole step's statistic.
    statistic_packs: list[Pack]
    held: int = 1  # this many of `packs` have their own part of the statistic, and wait for it before going backward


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
        """Return the rows in packs of at most `pack_tokens` tokens. A larger row has a pack to itself."""
        return [self._pack(part) for part in self._split(rows)]

    def plan(self, all_rows: Sequence[Row], *, training: bool) -> StepPlan:
        """Return this process's plan for a step, given the rows of all processes."""
        counts = step_counts(self.method, all_rows)
        rows = self.local_rows(all_rows)
        if not (training and self.method.has_statistic):
            return StepPlan(counts, rows, self.packs(rows), [])

        # The loss needs a statistic of the whole step, such as KTO's KL. As many packs as fit wait for it.
        parts = sorted(self._split(rows), key=len, reverse=True)
        held: list[Pack] = []
        for pack in map(self._pack, parts):
            if held and sum(map(len, held)) + len(pack) > self.held_tokens:
                break
            held.append(pack)

        # The other rows are split into what the statistic needs and what is trained, so their prompts run twice.
        rest = [row for part in parts[len(held) :] for row in part]
        trained = [row.filter_branches(lambda branch: not branch.detached) for row in rest]
        detached = [row.filter_branches(lambda branch: branch.detached) for row in rest]
        detached = [row for row in detached if row.branches]
        return StepPlan(counts, rows, [*held, *self.packs(trained)], self.packs(detached), max(len(held), 1))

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
