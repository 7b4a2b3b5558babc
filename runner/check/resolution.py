"""What resolving a config gives: the run, and what was learned of its inputs on the way."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from runner.config.rule import Facts
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.specs.from_config import config_from_run
from runner.specs.run import ResolvedRun

if TYPE_CHECKING:
    from runner.check.input_files import InputFiles
    from runner.check.memory.sizing import Memory
    from runner.data.base import PreparedData


@dataclass(frozen=True, kw_only=True)
class Resolution:
    """A resolved run, with its data, its memory estimate and its warnings."""

    run: ResolvedRun
    facts: Facts
    warnings: list[str]
    data: "PreparedData | None"  # None when `plan` could not reach the model or the data
    memory: "Memory | None"  # None when the model's sizes are not known

    @cached_property
    def config(self) -> RunConfig:
        """Return the run as a config, with the resolved values in its keys. Changing it does not change `run`."""
        return config_from_run(self.run)

    # Starting a run asks for these several times, and each reads whole files. They import the data's readers,
    # which a refusal should not wait for.

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Return the hashes of the `data` and of the starting `model`, or an empty dict if the data was not read."""
        if self.data is None:  # a login node that cannot reach the hub
            return {}
        from runner.check.input_files import data_and_model_hashes

        return data_and_model_hashes(self.config, self.data)

    @cached_property
    def input_files(self) -> "InputFiles":
        """Return the digests of the run's code, templates and other input files. Empty if the data was not read."""
        if self.data is None:
            return {}
        from runner.check.input_files import input_file_digests

        return input_file_digests(self.config, self.data)


class RefusedAfterEstimate(Refusal):
    """A refusal raised after memory was estimated. It carries the `Resolution`, so that `plan` can show that."""

    def __init__(self, message: str, resolution: Resolution) -> None:
        super().__init__(message)
        self.resolution = resolution
