"""What an engine can ask of a run's data, whether it is cached or streamed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.core.errors import Refusal
from runner.core.group import Group
from runner.data.pipeline import Pipeline
from runner.data.records import Tally


class PreparedData(ABC):
    """A run's rows. The counts that are None are not known on a stream."""

    _pipeline: Pipeline
    eval: Sequence[Group]
    longest_row: int  # the largest `Group.tokens`; on a stream, a bound
    longest_sequence: int  # a prompt with one completion
    fingerprint: str  # of what is trained on, wherever it lies
    train_rows: int | None = None
    steps_per_epoch: int | None = None
    train_tokens: int | None = None
    label_counts: tuple[int, int] | None = None  # desirable, undesirable

    @abstractmethod
    def batches(self, start_step: int = 0) -> Iterator[list[Group]]:
        """Yield the rows of each step after the first `start_step`, epoch after epoch without end."""

    @abstractmethod
    def rows(self) -> Iterator[Group]:
        """Yield every kept row once, the held-out ones too, in file order."""

    @property
    @abstractmethod
    def notes(self) -> list[str]:
        """Return sentences on what was read, kept, dropped and cut."""

    def has_fingerprint(self, stored: object) -> bool:
        """True if a run that stored this fingerprint trained on this data."""
        return stored == self.fingerprint

    def starts_with_chat(self) -> bool:
        """True if the first source's prompts go into the chat template."""
        for _, example in self._pipeline.examples(self._pipeline.sources[0], Tally()):
            if example.prompt:
                return isinstance(example.prompt, list)
        return True

    # Only a stream has anything to do in the rest.

    @property
    def stream_digests(self) -> dict[str, str]:
        """Return a digest of each file of a stream, whose fingerprint sees only their sizes and their ends."""
        return {}

    def share_reading(self, rank: int, size: int, gather: Callable[[Any], list[Any]]) -> None:  # noqa: B027
        """Let a stream divide its work between these processes, which from now on draw each batch at the same time."""

    def save_position(self, batches: int, folder: Path) -> None:  # noqa: B027
        """Save where a stream stood after that many batches, which must be among the last few drawn."""

    def load_position(self, folder: Path) -> None:  # noqa: B027
        """Let a stream start at a saved position, instead of reading up to it."""


def no_training_rows(source_name: str, notes: Sequence[str]) -> Refusal:
    """Return the refusal of a source that has no row to train on. The notes on it say why."""
    if not notes:
        notes = ["It has no rows."]
    return Refusal("\n  ".join([f"No training row is left of {source_name}.", *notes]))
