"""Reads one configured source as examples: it detects each file's layout, and hands out chunks of rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from runner.core.errors import ReadError, Refusal, RowError, counted, excerpt
from runner.core.group import RowKind
from runner.core.image_copies import is_download
from runner.core.image_values import looks_like_image
from runner.core.user_code import code_identity
from runner.data.layouts.columns import LAYOUT_ROWS, known_column_names
from runner.data.layouts.detection import detect
from runner.data.layouts.examples import Example, ExampleParser, bad_label_number
from runner.data.layouts.feedback_column import undecided_columns
from runner.data.layouts.file_images import FileImages
from runner.data.layouts.image_columns import named_images
from runner.data.layouts.judgement import is_unjudged
from runner.data.layouts.thousands import decimal_marks, describe_doubt, doubtful_mark
from runner.data.providers.llamafactory import SkippedRow
from runner.data.readers.files import File
from runner.data.readers.hub import HubSplit
from runner.data.readers.paths import strip_url_secrets
from runner.data.records import AmbiguousValue, Place, Record, Tally
from runner.data.reshaping import Reshaper
from runner.data.source_files import FileRow, SourceFiles
from runner.data.transform import Transform
from runner.specs.data import SourceSpec
from runner.specs.rendering import RenderingSpec

_FEEDBACK_SEARCH_ROWS = 10_000
_CHUNK_ROWS = 512
_CHUNK_CHARACTERS = 2**19
_BYTES_PER_CHARACTER = 16  # so that a chunk holds some 8 MiB of embedded images
_LEFT_OUT = "data.transform left out {rows}"


@dataclass(frozen=True)
class Chunk:
    """Records of one file that follow each other. It is the unit of work that is handed to another process."""

    part: int  # the file's index in its source
    parser: ExampleParser
    records: list[Record]
    end: int  # how many of the file's rows have been read with these, as counted before any transform


class Source(SourceFiles):
    """A source's files, read as examples."""

    def __init__(self, spec: SourceSpec, kind: RowKind | None, rendering: RenderingSpec | None = None) -> None:
        """Find the source's files, and refuse a path or setting that cannot work.

        `kind` is the kind of row that the method needs. None keeps each row in the form that its file has. With
        `rendering`, rows of plain text draw a warning for each of its settings that only chats have.
        """
        self.kind = kind
        self._reshaper = Reshaper(spec)
        super().__init__(spec, known_column_names(spec.columns) | self._reshaper.outer_columns)
        self._chat_keys = _chat_only_keys(rendering or RenderingSpec())
        self._decimal_marks: dict[int, set[str]] = {}  # by the file's index, once a score has needed them
        self._file_images: dict[int, FileImages] = {}  # by the file's index

    def identity(self, encoding_settings: Sequence[tuple[str, object]], *, is_lasting: bool = False) -> list[object]:
        """Return the source's part of a cache key: its files' content hashes, its settings and `encoding_settings`.

        Moving local files does not change it. With `is_lasting`, neither does renewing a URL's signature or naming a
        hub stream's commit. `data.threshold` is not in it, as it only chooses among answers that are tokenized.
        """
        spec = self.spec
        content = [self._part_identity(part, is_lasting) for part in self.parts]
        reading = [spec.text.encoding, spec.text.unit, spec.skip_bad_rows, self.kind == "prompts"]

        # Stored runs hold a stream's identity, so each of these keys is in it only where it is set.
        settings: list[tuple[str, object]] = []
        if spec.input_separator != SourceSpec.input_separator:
            settings.append(("input_separator", spec.input_separator))
        if spec.winner_values:
            settings.append(("winner_values", spec.winner_values))
        if spec.label_values:
            settings.append(("label_values", spec.label_values))
        if spec.system:
            settings.append(("system", spec.system))
        if spec.dataset_info:
            settings.append(("dataset_info", sorted(spec.dataset_info.items())))
        if spec.transform:
            settings.append(("transform", code_identity(self._trusted_transform())))
        settings += encoding_settings
        settings += self._selection.settings
        # These keep the cache's entries apart. A stored stream's identity does not hold them.
        if not spec.reads_feedback and not spec.streaming:
            settings.append(("unread_feedback", True))
        if not spec.reads_providers and not spec.streaming:
            settings.append(("literal_chats", True))
        if not spec.reads_images and not spec.streaming:
            settings.append(("unread_images", True))
        if not spec.reads_class_names and not spec.streaming:
            settings.append(("unnamed_classes", True))
        if spec.ignores_media and not spec.streaming:
            settings.append(("ignores_media", True))
        if spec.text.guess_encoding and not spec.streaming:
            settings.append(("guess_encoding", True))
        return [content, sorted(spec.columns.items()), spec.as_chat, reading, *settings]

    def _part_identity(self, part: File | HubSplit, is_lasting: bool) -> str:
        """Return a string that identifies one part's content."""
        if isinstance(part, HubSplit):
            return part.identity(quick=self.spec.streaming, with_revision=not is_lasting)
        identity = part.identity(quick=self.spec.streaming)
        if is_lasting:
            return strip_url_secrets(identity)
        return identity

    # From parts to records.

    def check_layouts(self) -> None:
        """Detect each file's column layout, and refuse one that cannot give the method's rows.

        This is needed even when another method has already cached the file's tokens.
        """
        transform = self._load_transform()
        for index in range(len(self.parts)):
            with self._refusing_read_errors(index):
                self._open_part(index, True, Tally(), transform)

    def chunks(
        self, has_template: bool, tally: Tally, order: Sequence[int] | None = None, skip: int = 0
    ) -> Iterator[Chunk]:
        """Yield the records in chunks, file by file in `order` if given, skipping `skip` records of the first file."""
        if order is None:
            order = range(len(self.parts))
        transform = self._load_transform()
        for index in order:
            with self._refusing_read_errors(index):
                yield from self._read_part_in_chunks(index, has_template, tally, skip, transform)
            skip = 0

    def _read_part_in_chunks(
        self, index: int, has_template: bool, tally: Tally, skip: int, transform: Transform | None
    ) -> Iterator[Chunk]:
        """Yield the records of the file at `index` in chunks, after its first `skip` rows."""
        parser, file_rows = self._open_part(index, has_template, tally, transform)
        if parser is None:
            self._note_unusable_rows(index, file_rows, tally)
            return
        self._note_layout_and_selection(parser, tally)
        if skip:
            # The transform is loaded again, since it must not have seen the first rows.
            file_rows = self._file_rows(index, tally, self._load_transform(), skip)

        pending: list[Record] = []
        size = 0
        for end, (line, rows) in enumerate(file_rows, start=skip + 1):
            if not rows:
                tally.add(_LEFT_OUT, (index, line))
                continue
            for row in rows:
                pending.append((line, row))
                size += _approximate_size(row)
            # A malformed row ends its chunk, so that it is reported before any fault further on.
            is_fatal = isinstance(rows[0], RowError) and not self.spec.skip_bad_rows
            if len(pending) >= _CHUNK_ROWS or size >= _CHUNK_CHARACTERS or is_fatal:
                yield Chunk(index, parser, pending, end)
                pending = []
                size = 0
        if pending:
            yield Chunk(index, parser, pending, end)

    def _note_unusable_rows(self, index: int, file_rows: Iterator[FileRow], tally: Tally) -> None:
        """Count the rows of a file that has no usable one, or else remark that it is empty."""
        is_left_out = False
        for line, rows in file_rows:
            if not rows:
                tally.add(_LEFT_OUT, (index, line))
                is_left_out = True
            for row in rows:
                is_left_out |= not isinstance(row, RowError)
                self._ordinary_rows((index, line), row, tally)
        if not is_left_out and not self._selection.is_sliced and self._selection.max_rows is None:
            tally.remark("A file has no rows.")

    def _open_part(
        self, index: int, has_template: bool, tally: Tally, transform: Transform | None
    ) -> tuple[ExampleParser | None, Iterator[FileRow]]:
        """Detect a file's column layout, and return a parser for it and an iterator over the selected rows.

        The parser is None if no row is usable. Refuse a layout that does not fit the method or the settings.
        """
        file_rows = self._file_rows(index, tally, transform)
        first: list[FileRow] = []
        as_read = []
        sound_rows: list[dict[str, Any]] = []
        for line, rows in file_rows:
            first.append((line, rows))
            for row in rows[:LAYOUT_ROWS]:
                # These rows are counted when they are parsed.
                reshaped = self._ordinary_rows((index, line), row, Tally())
                if reshaped and not isinstance(row, RowError):
                    as_read.append(row)
                    sound_rows += reshaped
            if len(sound_rows) >= LAYOUT_ROWS:
                break
        if not sound_rows:
            return None, iter(first)

        self._reshaper.check_paths(self.parts[index].name, as_read)
        if self.spec.reads_feedback and len(sound_rows) >= LAYOUT_ROWS and (empty := undecided_columns(sound_rows)):
            sound_rows += self._first_judged_rows(index, empty)
        if self.spec.reads_images:
            sound_rows = self._images_of(index).rows_for_detection(sound_rows)
        sound_rows, spec = self._reshaper.for_detection(sound_rows)
        name = self.parts[index].name
        layout = detect(name, sound_rows, spec, self.kind)
        bad_number = bad_label_number(layout, self.spec, sound_rows)
        image_reader = None
        if self.spec.reads_images:
            image_reader = self.image_reader(index)
        parser = ExampleParser(layout, self.spec, has_template, self.kind == "prompts", bad_number, image_reader)
        return parser, chain(first, file_rows)

    def _first_judged_rows(self, index: int, columns: Sequence[str]) -> list[dict[str, Any]]:
        """Return the first rows of a file that fill one of these columns. Few of an export's rows may have a thumb."""
        judged: list[dict[str, Any]] = []
        for line, rows in islice(self._file_rows(index, Tally(), self._load_transform()), _FEEDBACK_SEARCH_ROWS):
            for row in rows:
                if not isinstance(row, RowError) and not all(is_unjudged(row.get(name)) for name in columns):
                    judged += self._ordinary_rows((index, line), row, Tally())
            if len(judged) >= LAYOUT_ROWS:
                break
        return judged

    def _images_of(self, index: int) -> FileImages:
        """Return what knows whether a file has images."""
        if index not in self._file_images:
            self._file_images[index] = FileImages(
                self.parts[index], self.spec.columns, partial(self._read_ahead, index)
            )
        return self._file_images[index]

    def _read_ahead(self, index: int) -> Iterator[dict[str, Any]]:
        """Yield a file's first several thousand rows, reshaped. Faults are left to the real reading."""
        with suppress(ReadError):
            for _, rows in islice(self._file_rows(index, Tally(), self._load_transform()), _FEEDBACK_SEARCH_ROWS):
                for row in rows:
                    if not isinstance(row, RowError):
                        with suppress(RowError):
                            yield from self._reshaper.reshape(row)

    def _note_layout_and_selection(self, parser: ExampleParser, tally: Tally) -> None:
        """Record in `tally` how a file's columns are understood, and which of its rows are read."""
        tally.remark(f"Layout: {parser.layout}.")
        if parser.layout.remark:
            tally.remark(parser.layout.remark)
        if parser.layout.warning:
            tally.warn(parser.layout.warning)
        if parser.layout.image_warning:
            tally.warn(parser.layout.image_warning)
        for name in parser.layout.container_columns:
            tally.remark(f"The column {excerpt(name)} names containers, so it is not read as images.")
        if self._selection.is_sliced:
            tally.remark(f"Only the slice {self.spec.split} of its rows is read.")
        if self._selection.max_rows:
            tally.remark(f"Reading stops after {counted(self._selection.max_rows, 'row')} (data.max_rows).")

    # From records to examples.

    def examples(self, has_template: bool, tally: Tally) -> Iterator[tuple[Place, Example]]:
        """Yield (place, example) for each row, in file order."""
        for chunk in self.chunks(has_template, tally):
            yield from self.parse_chunk(chunk, tally)

    def parse_chunk(self, chunk: Chunk, tally: Tally) -> Iterator[tuple[Place, Example]]:
        """Parse a chunk's records, and yield (place, example) for each. A malformed row is refused or skipped.

        A skipped row whose prompt is readable yields an empty example, so that it still counts in the split.
        """
        has_prefetched = False
        for number, (line, record) in enumerate(chunk.records, start=1):
            place = (chunk.part, line)
            for row in self._ordinary_rows(place, record, tally):
                example = self._parse_row(chunk.parser, place, row, tally)
                if example is not None:
                    yield place, example
                    if not has_prefetched and _has_downloads(example):
                        _prefetch_images(chunk.parser, chunk.records[number:])
                        has_prefetched = True

    def _ordinary_rows(self, place: Place, row: dict[str, Any] | RowError, tally: Tally) -> list[dict[str, Any]]:
        """Return the rows that a record stands for once it is reshaped. A malformed one is refused or skipped."""
        if isinstance(row, RowError):
            self.reject(place, row, tally)
            return []
        try:
            rows = self._reshaper.reshape(row)
        except SkippedRow as reason:
            tally.add(f"Dropped {{rows}} in which {reason}, as LLaMA-Factory does", place)
            return []
        except RowError as error:
            self.reject(place, error, tally)
            return []
        if not rows:
            tally.add("Dropped {rows} whose logged response failed or was cut off", place)
        return rows

    def _parse_row(self, parser: ExampleParser, place: Place, row: dict[str, Any], tally: Tally) -> Example | None:
        """Return a row's example. For a malformed row that is skipped, return an empty example or None."""
        try:
            example = parser.parse(row)
            self._images_of(place[0]).check_marks(example, parser.layout)
        except AmbiguousValue as error:
            raise Refusal(f"{self.describe(place)}: {error}.") from None
        except RowError as error:
            self.reject(place, error, tally)
            return _key_only_example(parser, row)
        for note in example.notes:
            tally.add(note, place)
        self._check_thousands(example, place)
        self._check_chat(example, parser.has_template, place, tally)
        return example

    def _check_thousands(self, example: Example, place: Place) -> None:
        """Refuse a score such as 1.200 unless its file shows the mark to be decimal. Skipping would lose the best."""
        index = place[0]
        for cell in example.score_cells:
            mark = doubtful_mark(cell)
            if mark is None:
                continue
            if index not in self._decimal_marks:
                self._decimal_marks[index] = decimal_marks(self._first_score_cells(index))
            if mark not in self._decimal_marks[index]:
                raise Refusal(f"{self.describe(place)}: {describe_doubt(cell, example.score_role)}.")

    def _first_score_cells(self, index: int) -> Iterator[Any]:
        """Yield the scores of a file's first rows as they are written. Malformed rows are left to the real reading."""
        parser, file_rows = self._open_part(index, True, Tally(), self._load_transform())
        assert parser is not None
        for _, rows in islice(file_rows, _FEEDBACK_SEARCH_ROWS):
            for row in rows:
                if isinstance(row, RowError):
                    continue
                with suppress(RowError, AmbiguousValue):
                    for reshaped in self._reshaper.reshape(row):
                        yield from parser.parse(reshaped).score_cells

    def _check_chat(self, example: Example, has_template: bool, place: Place, tally: Tally) -> None:
        """Refuse an example that conflicts with `as_chat` or with the model, and warn of settings that it ignores."""
        if isinstance(example.prompt, list):
            if not has_template:
                raise Refusal(
                    f"{self.describe(place)} is read as a chat, but the model has no chat template. Choose one with "
                    "model.chat_template=chatml (or plain, a .jinja file, or another model's id). "
                    "For columns of strings, data.as_chat=false joins them as plain text instead."
                )
            if self.spec.as_chat is False:
                raise Refusal(
                    f"{self.describe(place)} holds chat turns, which need a template. Remove data.as_chat=false."
                )
            return

        if example.form == "text" and self.spec.as_chat:
            raise Refusal(f"{self.describe(place)} holds raw text, which has no turns. Remove data.as_chat=true.")
        for key in self._chat_keys:
            tally.warn(f"data.{key} has no effect on the rows that are plain text.")
        if has_template and example.form != "text" and self.spec.as_chat is None:
            tally.remark("Strings are joined as they are; data.as_chat=true would apply the model's chat template.")


def _chat_only_keys(rendering: RenderingSpec) -> list[str]:
    """Return the keys of `data` that are set and that apply to chats alone."""
    is_set = {
        "chat_template_kwargs": bool(rendering.template_arguments),
        "fold_system": rendering.fold_system,
        "history": rendering.history == "per_turn",
        "mask_answer_prefix": rendering.mask_answer_prefix,
    }
    return [key for key in is_set if is_set[key]]


def _approximate_size(value: object) -> int:
    """Return about how many characters a cell or a row holds."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, bytes) and looks_like_image(value):
        return len(value) // _BYTES_PER_CHARACTER
    if isinstance(value, dict):
        return sum(map(_approximate_size, value.values()))
    if isinstance(value, list):
        return sum(map(_approximate_size, value))
    return 1


def _has_downloads(example: Example) -> bool:
    """True if any of an example's images came from the web."""
    return any(is_download(image.path) for image in example.images)


def _prefetch_images(parser: ExampleParser, records: Sequence[Record]) -> None:
    """Download the images of the rows that come next side by side, since each would otherwise be waited for in turn."""
    assert parser.image_reader is not None
    rows = [row for _, row in records if not isinstance(row, RowError)]
    parser.image_reader.prefetch(value for row in rows for value in named_images(row, parser.layout))


def _key_only_example(parser: ExampleParser, row: dict[str, object]) -> Example | None:
    """Return an empty example with a skipped row's split key, or None if its prompt cannot be parsed either.

    Such a row then counts in the split, as it does for the methods that read only prompts.
    """
    if parser.prompts_only:
        return None
    try:
        return replace(parser.for_prompts().parse(row), prompt="", form="prompts")
    except RowError:
        return None
