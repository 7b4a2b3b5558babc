"""Chooses the options of CUDA's allocator for a run. It reads them from the environment once, when CUDA starts."""

import os

from runner.config.schema import RunConfig
from runner.core.environment import ALLOCATOR_VARIABLES


def allocator_environment(config: RunConfig) -> dict[str, str | None]:
    """Return the changes that the run needs in this process's environment. None removes a variable.

    Expandable segments keep packs of varying length from fragmenting memory, so they are the default. vLLM's
    all-reduce shares memory between processes, which CUDA refuses for such segments. They are therefore off where vLLM
    runs in the training processes, even if the user has turned them on.
    """
    given = {name: os.environ[name] for name in ALLOCATOR_VARIABLES if name in os.environ}
    if config.engine.vllm.mode == "colocate":
        return {name: _without_expandable_segments(options) for name, options in given.items()}
    if config.hardware.device == "cpu" or given:
        return {}
    return {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def _without_expandable_segments(options: str) -> str | None:
    """Return the allocator's other options, or None if there are none."""
    others = [option for option in options.split(",") if option.partition(":")[0].strip() != "expandable_segments"]
    return ",".join(others) or None
