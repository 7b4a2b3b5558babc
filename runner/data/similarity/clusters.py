"""Joins items into clusters, two at a time."""

from array import array

import numpy as np


class Clusters:
    """A union-find over the items 0 to `count` - 1, each of which starts as a cluster of its own."""

    def __init__(self, count: int) -> None:
        self._parents = array("q", range(count))
        self._sizes = array("q", [1]) * count

    def find(self, item: int) -> int:
        """Return the item that stands for this item's cluster."""
        parents = self._parents
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    def join(self, first: int, second: int, max_size: float = float("inf")) -> None:
        """Join the clusters of two items, unless that would make one of more than `max_size` items."""
        larger = self.find(first)
        smaller = self.find(second)
        if larger == smaller or self._sizes[larger] + self._sizes[smaller] > max_size:
            return
        if self._sizes[larger] < self._sizes[smaller]:
            larger, smaller = smaller, larger
        self._parents[smaller] = larger
        self._sizes[larger] += self._sizes[smaller]

    def labels(self) -> np.ndarray:
        """Return `find` of every item."""
        labels = np.array(self._parents, dtype=np.int64)
        while not np.array_equal(labels[labels], labels):
            labels = labels[labels]
        return labels
