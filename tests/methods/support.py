"""Selects built-in methods by what they train on, so that no test has to list them."""

from runner.methods.registry import METHODS, has_trl_trainer


def methods_of(kind=None, *, but=()):
    """The names of the methods whose `row_kind` is `kind`, or is none of `but`."""
    return [name for name, method in METHODS.items() if kind in (None, method.row_kind) and method.row_kind not in but]


def with_trl_trainer(names):
    return [name for name in names if has_trl_trainer(METHODS[name])]
