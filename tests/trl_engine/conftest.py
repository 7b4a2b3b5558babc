import gc

import pytest


@pytest.fixture(autouse=True)
def cheap_garbage_collection():
    """Trainer collects garbage at the start of each run, and walking the libraries' objects takes longer than the run."""
    gc.freeze()
    yield
    gc.unfreeze()
