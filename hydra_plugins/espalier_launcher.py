"""The Hydra launcher through which a sweeper, such as Optuna's, hands its trials to Espalier.

Hydra accepts plugins from the namespace package `hydra_plugins` only, and imports them in every Hydra program of the
environment. So this folder has no `__init__.py`, and this file imports nothing from `runner`.
"""

from collections.abc import Sequence

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class BatchLauncher(Launcher):
    """Calls the task function once for a whole batch of trials, so that they can train side by side.

    The function takes each trial's overrides, and returns each trial's metric.
    """

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        """Keep the function that runs a batch."""
        self._run_batch = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        """Run the trials, and return their metrics in the form that sweepers read."""
        metrics = self._run_batch(job_overrides)
        results = []
        for overrides, metric in zip(job_overrides, metrics, strict=True):
            result = JobReturn(overrides=overrides, status=JobStatus.COMPLETED)
            result.return_value = metric
            results.append(result)
        return results
