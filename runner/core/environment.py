"""Sets environment variables for the length of a block, and names those that several packages share."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# torch reads its allocator's options under any of these names.
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
# Holds PYTHONPATH as it was before a launcher put this package on it, for starting programs of other environments.
USER_PYTHONPATH = "ESPALIER_USER_PYTHONPATH"


@contextmanager
def temporary_environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables within the block, and restore them after it. None removes a variable."""
    before = {name: os.environ.get(name) for name in changes}
    set_variables(changes)
    try:
        yield
    finally:
        set_variables(before)


def set_variables(values: Mapping[str, str | None]) -> None:
    """Set each variable, or remove it if its value is None."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
