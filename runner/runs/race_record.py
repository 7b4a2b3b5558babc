"""Reads and writes race.json, which tells `status` and the report how a race has gone so far.

The race itself goes by the jobs' scores.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from runner.core.errors import Refusal
from runner.core.files import atomic_write, is_foreign, read_json

FORMAT_VERSION = 2
FILE_NAME = "race.json"
OPENING = r'\{\s*"format_version": \d+,\s*"shares"'


@dataclass
class Lane:
    """One hyperparameter setting in a race, with its job for each seed and its score after each round."""

    method: str
    label: str
    jobs: list[str]  # their folders' names
    rate: float
    values: list[float | None] = field(default_factory=list)  # after each round, on the choosing prompts
    gain: float | None = None  # these three as last scored
    forgetting: float | None = None
    flag: str | None = None
    stopped: str | None = None  # why

    @property
    def name(self) -> str:
        """Return the method, with the label if there is one."""
        if self.label:
            return f"{self.method} ({self.label})"
        return self.method

    def set_value(self, number: int, value: float | None) -> None:
        """Set the value of round `number`, counted from 1. Later rounds are dropped, and missing ones become None."""
        earlier = self.values[: number - 1]
        missing = [None] * (number - 1 - len(earlier))
        self.values = [*earlier, *missing, value]


@dataclass
class RaceRecord:
    """The contents of race.json."""

    shares: list[float]  # of the data, at the end of each round
    lanes: list[Lane] = field(default_factory=list)
    round: int = 1
    by: str | None = None
    seconds: float = 0.0  # over all attempts
    budget_seconds: float | None = None
    ran_out: bool = False
    tokens: int = 0  # of training, without the repeats
    scoring_tokens: int = 0  # of answering and scoring, likewise
    repeat_tokens: int = 0  # of the jobs with further seeds
    grid_tokens: int = 0  # of training all the other jobs to their end
    summary: list[str] = field(default_factory=list)  # once it has ended

    def write(self, folder: Path) -> None:
        """Write race.json into the race's folder."""
        atomic_write(folder / FILE_NAME, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1))

    def why_stopped(self, job: str) -> str | None:
        """Return why the race stopped the job with this folder name, or None if it did not."""
        return next((lane.stopped for lane in self.lanes if job in lane.jobs), None)


def read_race(folder: Path) -> RaceRecord | None:
    """Return the record of the race in `folder`, or None if there is none or race.json is another program's."""
    file = folder / FILE_NAME
    if not file.is_file() or is_foreign(file, OPENING):
        return None
    try:
        stored = read_json(file)
        if stored.pop("format_version") > FORMAT_VERSION:
            raise Refusal(f"{file} was written by a later release. Upgrade Espalier to read it.")
        for lane in stored["lanes"]:
            lane.pop("drift", None)  # format 1 had it in place of the forgetting
        return replace(RaceRecord(**stored), lanes=[Lane(**lane) for lane in stored["lanes"]])
    except (KeyError, TypeError, AttributeError) as error:
        raise Refusal(f"{file} is damaged. Delete it, and repeat the race to write it again.") from error
