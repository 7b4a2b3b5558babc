"""Leaves the process of a Python caller as a call found it.

A command owns its process, so training seeds the random generators, sets environment variables and quiets the
libraries' logs. A notebook goes on after the call, and its own shuffles, logs and subprocesses must not be affected.
"""

import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from runner.config.credentials import VARIABLE_PREFIX
from runner.core.console import IN_NOTEBOOK
from runner.core.environment import set_variables


@contextmanager
def restoring_process() -> Iterator[None]:
    """Restore the environment, the random generators and the logging settings after the block."""
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        if IN_NOTEBOOK:
            # A kernel sets this, and workers would then draw progress bars, which a notebook cannot redraw.
            set_variables({"FORCE_COLOR": None})
        stack.callback(random.setstate, random.getstate())
        stack.callback(logging.captureWarnings, warnings.showwarning.__module__ == "logging")
        for name in ("runner", "torch.utils._pytree"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)

        # Importing these would slow a refusal down, and a caller who has not imported one has no state in it.
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        has_handler = True
        shows_progress = True
        if transformers_logging := sys.modules.get("transformers.utils.logging"):
            has_handler = bool(transformers_logging.get_logger().handlers)
            shows_progress = transformers_logging.is_progress_bar_enabled()
        stack.callback(_restore_transformers_output, has_handler, shows_progress)
        yield


def _restore_environment(before: dict[str, str]) -> None:
    """Put the variables back, but keep those with a URL's credentials, which opening the run later needs."""
    added = [name for name in os.environ if name not in before and not name.startswith(VARIABLE_PREFIX)]
    changed = {name: value for name, value in before.items() if os.environ.get(name) != value}
    set_variables({**dict.fromkeys(added), **changed})


def _restore_transformers_output(had_handler: bool, showed_progress: bool) -> None:
    """Undo `quiet_libraries`, if transformers has been imported."""
    transformers_logging = sys.modules.get("transformers.utils.logging")
    if transformers_logging is None:
        return
    if had_handler:
        transformers_logging.enable_default_handler()
    if showed_progress and not transformers_logging.is_progress_bar_enabled():
        transformers_logging.enable_progress_bar()
