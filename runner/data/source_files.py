"""Finds the files of one configured source, and reads their selected rows through `data.transform`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from runner.config.credentials import is_redacted_url
from runner.core.errors import ReadError, Refusal, RowError, counted, escaped
from runner.core.image_files import ImageError, ImageReader
from runner.core.urls import with_escaped_login
from runner.data.readers.class_labels import with_class_names
from runner.data.readers.files import File
from runner.data.readers.finding import find_files
from runner.data.readers.hub import HubSplit
from runner.data.readers.image_metadata import is_metadata_file, with_named_images
from runner.data.readers.paths import is_hub_id, strip_url_secrets
from runner.data.readers.selection import RowRange, Selection
from runner.data.records import Place, Record, Tally
from runner.data.transform import Transform
from runner.specs.data import SourceSpec

# One row of a file: its line, and the rows that the transform made of it, or the reason why it cannot be read.
# Without a transform, that is the row itself.
FileRow = tuple[int, Sequence[dict[str, Any] | RowError]]


class SourceFiles:
    """The files or the hub split that one path names. Each file, or the split, is a part.

    It knows nothing of what the columns mean. `Source` adds that.
    """

    def __init__(self, spec: SourceSpec, known_columns: set[str]) -> None:
        """Find the source's files, and refuse a path or setting that cannot work.

        `known_columns` are the normalized names by which a reader recognises a table's header, or a row of JSON.
        """
        self.spec = spec
        self._known_columns = known_columns
        if is_redacted_url(spec.path):
            raise Refusal(
                f"{strip_url_secrets(spec.path)} needs its login or signature, which a run folder does not keep. "
                "Give `compare` the whole address again, as --url 'URL'."
            )

        self.parts: Sequence[File | HubSplit]
        self._notes_on_left_out_files: list[str] = []
        if not is_hub_id(spec.path):
            split, self._selection = Selection.parse(spec.split, spec.max_rows)
            self.parts, self._notes_on_left_out_files = find_files(
                with_escaped_login(spec.path), split, is_sliced=self._selection.is_sliced
            )
            if spec.hub_config or spec.revision:
                raise Refusal(f"{self.name} is not a hub data set, so it has no config or revision. Remove that key.")
        elif spec.streaming:
            split, self._selection = Selection.parse(spec.split, spec.max_rows)
            self.parts = [HubSplit(replace(spec, split=split))]
            if self._selection.needs_total:
                raise Refusal(
                    f"A stream's length is unknown, so {spec.path} cannot be cut to {spec.split}. "
                    "Count rows from the start, as with data.max_rows=1000, or set data.streaming=false."
                )
        else:
            # `datasets` slices what it has downloaded, in more ways than one slice, but it cannot slice a stream.
            self._selection = Selection(max_rows=spec.max_rows)
            self.parts = [HubSplit(spec)]

    @property
    def name(self) -> str:
        """Return the name for messages: that of the only file, or else the path without credentials."""
        if len(self.parts) == 1:
            return self.parts[0].name
        return strip_url_secrets(self.spec.path)

    @property
    def formats(self) -> set[str]:
        """Return the formats of the source's files."""
        return {part.format for part in self.parts if isinstance(part, File)}

    def image_reader(self, index: int) -> ImageReader:
        """Return the reader of the images that the rows of a part name or hold."""
        part = self.parts[index]
        origin = _origin_of(part)
        if self.spec.streaming:  # A stream deletes its older copies, so it shares none with a run that needs them all.
            origin = f"stream of {_origin_of(self.parts[0])}"
        return ImageReader(part.image_folder(), self.spec.cache_dir, origin)

    # Telling the user about rows.

    def describe(self, place: Place) -> str:
        """Format a row's place for a message, as in "pairs.jsonl, line 3"."""
        index, number = place
        part = self.parts[index]
        return f"{part.name}, {part.position_word} {number}"

    def notes(self, tally: Tally) -> list[str]:
        """Format a tally of this source as sentences for the user, after any notes on files that were left out."""
        notes = list(self._notes_on_left_out_files)
        notes += [f"{self.name}: {remark}" for remark in tally.remarks]
        notes += [f"Warning: in {self.name}, {warning}" for warning in tally.warnings]
        for sentence, (count, place, detail) in tally.events.items():
            where = self.describe(place)
            if count > 1:
                where = f"first: {where}"
            if detail:
                where = f"{where}: {detail}"
            told = sentence
            for noun in ("row", "answer", "prompt"):
                told = told.replace(f"{{{noun}s}}", counted(count, noun))
            notes.append(f"{told} ({where}).")
        return [escaped(note) for note in notes]

    def reject(self, place: Place, error: RowError, tally: Tally) -> None:
        """Refuse the data for a malformed row, or count the row if such rows are skipped."""
        if not self.spec.skip_bad_rows:
            message = f"{self.describe(place)}: {error}"
            if self.spec.has_config_keys:
                message += ", or skip such rows with data.skip_bad_rows=true"
            raise Refusal(f"{message}.") from None
        tally.add("Skipped {rows} as malformed", place, str(error).partition(". ")[0])
        if isinstance(error, ImageError):
            tally.unread_images.append(error.path)

    @contextmanager
    def _refusing_read_errors(self, index: int) -> Iterator[None]:
        """Turn a ReadError in this part into a refusal that names its place."""
        try:
            yield
        except ReadError as error:
            raise Refusal(f"{self.describe((index, error.line))}: {error}.") from None

    # Reading rows.

    def _trusted_transform(self) -> str:
        """Return the name of the source's transform, and refuse one that the user has not let run."""
        assert self.spec.transform
        if not self.spec.is_trusted:
            raise Refusal(
                f"The run's data is read through its own code, {escaped(self.spec.transform)}. "
                "If you trust that code, add --trust-code."
            )
        return self.spec.transform

    def _load_transform(self) -> Transform | None:
        """Load the source's transform for one reading of its files, or return None if it has none."""
        if not self.spec.transform:
            return None
        return Transform(self._trusted_transform())

    def _file_rows(self, index: int, tally: Tally, transform: Transform | None, skip: int = 0) -> Iterator[FileRow]:
        """Yield the rows of a part that the slice and `max_rows` select, after the first `skip` of those."""
        start, stop = self._row_ranges[index]
        records = self.parts[index].records(self.spec.text, self._known_columns, tally, start + skip)
        if self.spec.reads_class_names:
            records = with_class_names(records, self.parts[index].class_names)
        names_images = self.spec.reads_images and is_metadata_file(self.parts[index].name)
        for line, row in islice(records, start + skip, stop):
            if names_images and not isinstance(row, RowError):
                row = with_named_images(row)
            if transform is None or isinstance(row, RowError):
                yield line, (row,)
                continue
            try:
                yield line, transform.apply(row)
            except RowError as error:
                yield line, (error,)

    @cached_property
    def _row_ranges(self) -> list[RowRange]:
        """Return the (start, stop) rows that the slice and `max_rows` select in each file."""
        return self._selection.row_ranges([partial(self._all_records, index) for index in range(len(self.parts))])

    def _all_records(self, index: int) -> Iterator[Record]:
        """Yield every record of a part, for counting them."""
        with self._refusing_read_errors(index):
            yield from self.parts[index].records(self.spec.text, self._known_columns, Tally())


def _origin_of(part: File | HubSplit) -> str:
    """Return a text that tells a part from any other, wherever the command is run."""
    if isinstance(part, HubSplit):
        return f"{part.name} {part.spec.hub_config}"
    return f"{part.image_folder()} {Path(part.name).name}"
