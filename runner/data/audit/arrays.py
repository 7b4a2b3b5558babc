"""Groups the entries of numpy columns by their values, without a Python object for each entry."""

import numpy as np


def first_of_equals(values: np.ndarray) -> np.ndarray:
    """Return for each value the index of the first one that equals it."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return firsts[inverse]


def recurs(values: np.ndarray) -> np.ndarray:
    """Return for each value whether another one equals it."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse] > 1


def run_starts(values: np.ndarray) -> np.ndarray:
    """Return the indices at which a run of equal values starts."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return np.flatnonzero(is_start)
