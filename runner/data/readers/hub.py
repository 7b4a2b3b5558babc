"""Reads data sets from the Hugging Face hub."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from runner.core.errors import Refusal, RowError, RunFailed
from runner.core.hashing import file_digest
from runner.data.readers.arrow import clean_arrow_row
from runner.data.readers.class_labels import ClassNames, class_names_in
from runner.data.readers.image_folders import HubFolder
from runner.data.records import MAX_ROW_SIZE, TOO_LARGE, Record, Tally
from runner.specs.data import SourceSpec, TextSpec

COMMIT_SECONDS = 10


@dataclass
class HubSplit:
    """One split of a hub data set, read like a file."""

    spec: SourceSpec
    position_word = "row"

    @property
    def name(self) -> str:
        """Return the data set's id and split, for messages."""
        return f"{self.spec.path} ({self.spec.split or 'train'})"

    @cached_property
    def _dataset(self) -> Any:
        """Return the `datasets` object, downloading it unless it is streamed. Refuse if it does not load."""
        import datasets

        spec = self.spec
        try:
            return datasets.load_dataset(
                spec.path,
                spec.hub_config,
                split=spec.split or "train",
                revision=spec.revision,
                streaming=self.spec.streaming,
            )
        # The library has no common base class for a missing data set, config, split or connection.
        except Exception as error:
            raise Refusal(
                f"{spec.path} is not a local path, and the hub data set of that name did not load: {error}\n"
                "Check data.path, data.config and data.split; for a gated data set, run `hf auth login`."
            ) from None

    def image_folder(self) -> HubFolder:
        """Return where the paths of the rows' images start."""
        return HubFolder(self.spec.path, self.spec.revision)

    def has_pasted_pictures(self) -> bool:
        """False, since only a workbook can have them."""
        return False

    def class_names(self) -> ClassNames:
        """Return the names of the `ClassLabel` columns. A stream may not know its features."""
        features = self._dataset.features
        return class_names_in(features and features.to_dict())

    def _rows(self) -> Iterator[dict[str, Any]]:
        """Return an iterator over the rows, with their images undecoded."""
        return undecoded_rows(self._dataset)

    def commit(self) -> str | None:
        """Ask the hub for the commit hash of this revision. Return None if the request fails."""
        from huggingface_hub import dataset_info

        try:
            return dataset_info(self.spec.path, revision=self.spec.revision, timeout=COMMIT_SECONDS).sha
        except Exception:  # the hub client's errors share no base class with those of its transport
            return None

    def identity(self, *, quick: bool, with_revision: bool = True) -> str:
        """Return a digest of the downloaded files, or of a streamed data set's name and first rows."""
        if self.spec.streaming:
            revision = None
            if with_revision:
                revision = self.spec.revision
            content = [self.spec.path, self.spec.hub_config, revision, list(islice(self._rows(), 16))]
        else:
            content = [file_digest(Path(file["filename"])) for file in self._dataset.cache_files]
        return xxhash.xxh3_128_hexdigest(repr([self.spec.split or "train", content]).encode())

    def records(self, spec: TextSpec, known: Collection[str], tally: Tally, skipped_rows: int = 0) -> Iterator[Record]:
        """Yield (row number, row or RowError) for each row. The arguments match `File.records`, and are unused."""
        number = 0
        try:
            for number, row in enumerate(self._rows(), start=1):
                size = sum(len(value) for value in row.values() if isinstance(value, str))
                if size > MAX_ROW_SIZE:
                    yield number, RowError(TOO_LARGE)
                else:
                    yield number, clean_arrow_row(row)
        except OSError as error:
            raise RunFailed(f"Reading {self.name} failed after row {number:,}: {error}") from None


def undecoded_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows of a `Dataset` or an `IterableDataset`, with each `datasets.Image` as its bytes and its path.

    `datasets` would decode it, and would open any file of this machine that its path names.
    """
    features = dataset.features or {}
    undecoded = {name: _without_image_decoding(feature) for name, feature in features.items()}
    changed = [name for name in undecoded if undecoded[name] != features[name]]
    if changed and hasattr(dataset, "to_iterable_dataset"):
        dataset = dataset.to_iterable_dataset()  # A cast would otherwise write a second copy of the data set.
    for name in changed:
        dataset = dataset.cast_column(name, undecoded[name])
    yield from dataset


def _without_image_decoding(feature: Any) -> Any:
    """Return a feature of `datasets` in which no image is decoded, however deep it lies in lists and objects."""
    import datasets

    if isinstance(feature, datasets.Image):
        return replace(feature, decode=False)
    if isinstance(feature, dict):
        return {name: _without_image_decoding(inner) for name, inner in feature.items()}
    if isinstance(feature, datasets.List | datasets.LargeList):
        return replace(feature, feature=_without_image_decoding(feature.feature))
    return feature
