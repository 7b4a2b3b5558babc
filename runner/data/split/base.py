"""What can be asked of the split of a run's data, whether that is cached or streamed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from runner.data.encode import Encoded
from runner.data.evidence import Evidence
from runner.data.records import Place
from runner.data.sources import Source

# A row's source, place and key. The place alone is not enough, as `data.transform` may make several rows of one line.
RowId = tuple[Source, Place, int]


class Split(ABC):
    """The encoded rows of a run's sources, divided into those that are held out and those that are trained on."""

    notes: list[str]  # sentences for the user, where the split is not what the settings ask for

    @abstractmethod
    def held_rows(self) -> Iterator[tuple[Source, Encoded]]:
        """Yield (source, row) for each usable held-out row."""

    @abstractmethod
    def training_sample(self, rows_per_source: int) -> Iterator[tuple[Source, Encoded]]:
        """Yield (source, row) for up to `rows_per_source` training rows of each source, whatever the seed or method."""

    @abstractmethod
    def held_evidence(self) -> dict[RowId, Evidence]:
        """Return what `describe_prompt` gives for the held-out rows."""

    @abstractmethod
    def training_evidence(self) -> Iterator[Evidence]:
        """Yield what `describe_prompt` gives for each training row, or on a stream for the first ones."""
