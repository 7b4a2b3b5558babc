import gc

import pytest


@pytest.fixture(autouse=True)
def cheap_garbage_collection():
    """Trainer collects garbage before each run, and walking the libraries' objects takes longer than the run."""
    gc.freeze()
    yield
    gc.unfreeze()
