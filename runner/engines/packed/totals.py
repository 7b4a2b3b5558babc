"""Sums of losses and metrics over packs and processes."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from runner.engines.parallel.world import World
from runner.methods.base import Loss

MAXIMUM = "/max"  # ends the name of a metric that is not averaged


class Totals:
    """Values stay on the device until `reduce`, so that no pack waits for the host."""

    def __init__(self) -> None:
        self.counts: dict[str, float] = defaultdict(float)
        self._sums: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        self._maxima: dict[str, list[Tensor]] = defaultdict(list)
        self._tallies: dict[tuple[str, str], float] = defaultdict(float)

    def add_counts(self, counts: Mapping[str, float]) -> None:
        for name, count in counts.items():
            self.counts[name] += count

    def tally(self, name: str, amount: int) -> None:
        self._tallies["tally", name] += amount

    def add(self, loss: Loss) -> None:
        for count, term in loss.terms.items():
            self._sums["term", count].append(term.detach())
        for name, metric in loss.metrics.items():
            if name.endswith(MAXIMUM) and isinstance(metric, Tensor):
                self._maxima[name].append(metric.detach().flatten())
                continue
            values, weights = metric if isinstance(metric, tuple) else (metric, torch.ones_like(metric))
            self._sums["metric", name].append((values.detach() * weights).sum())
            self._sums["weight", name].append(weights.detach().sum())

    def reduce(self, world: World) -> dict[str, float]:
        sums = [torch.stack(parts).double().sum() for parts in self._sums.values()]
        local = dict(zip(self._sums, torch.stack(sums).tolist() if sums else [], strict=True)) | self._tallies
        joined = {name: torch.cat(parts) for name, parts in self._maxima.items()}
        local |= {("max", name): float(values.max()) for name, values in joined.items() if len(values)}
        total: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for theirs in world.gather_shares(local):
            for (kind, name), value in theirs.items():
                own = total[kind]
                own[name] = max(own.get(name, value), value) if kind == "max" else own[name] + value
        return {
            "loss": sum(term / max(self.counts[count], 1) for count, term in total["term"].items()),
            **{name: value / total["weight"][name] for name, value in total["metric"].items() if total["weight"][name]},
            **total["max"],
            **{name: int(value) for name, value in total["tally"].items()},
        }
