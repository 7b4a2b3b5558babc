"""Reads one configured source, from its path to its examples."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice

from runner.config.credentials import is_redacted_url
from runner.core.errors import ReadError, Refusal, RowError, counted, escaped
from runner.core.group import RowKind
from runner.core.urls import with_escaped_login
from runner.core.user_code import code_identity
from runner.data.layouts.columns import known_column_names
from runner.data.layouts.detection import detect
from runner.data.layouts.examples import Example, ExampleParser
from runner.data.readers.files import File
from runner.data.readers.finding import find_files
from runner.data.readers.hub import HubSplit
from runner.data.readers.paths import is_hub_id, strip_url_secrets
from runner.data.readers.selection import RowRange, Selection
from runner.data.records import AmbiguousValue, Place, Record, Tally
from runner.specs.data import SourceSpec
from runner.specs.rendering import RenderingSpec

# The layout comes from this many rows, so that one odd first row is blamed and not believed.
_LAYOUT_ROWS = 32
_CHUNK_ROWS = 512
_CHUNK_CHARACTERS = 2**19


@dataclass(frozen=True)
class Chunk:
    """Records of one file that follow each other. It is the unit of work that is handed to another process."""

    part: int  # the file's index in its source
    parser: ExampleParser
    records: list[Record]
    end: int  # how many of the file's records have been read with these


class Source:
    """The files or the hub split that one path names, read as examples. Each file, or the split, is a part."""

    def __init__(self, spec: SourceSpec, kind: RowKind | None, rendering: RenderingSpec | None = None) -> None:
        """Find the source's files, and refuse a path or setting that cannot work.

        `kind` is the kind of row that the method needs. None keeps each row in the form that its file has. With
        `rendering`, rows of plain text draw a warning for each of its settings that only chats have.
        """
        self.spec = spec
        self.kind = kind
        self._chat_keys = _chat_only_keys(rendering or RenderingSpec())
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

    def identity(self, encoding_settings: Sequence[tuple[str, object]], *, is_lasting: bool = False) -> list[object]:
        """Return the source's part of a cache key: its files' content hashes, its settings and `encoding_settings`.

        Moving local files does not change it. With `is_lasting`, neither does renewing a URL's signature or naming a
        hub stream's commit.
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
        if spec.threshold is not None:
            settings.append(("threshold", spec.threshold))
        if spec.system:
            settings.append(("system", spec.system))
        if spec.transform:
            settings.append(("transform", code_identity(spec.transform)))
        settings += encoding_settings
        settings += self._selection.settings
        # These keep the cache's entries apart. A stored stream's identity does not hold them.
        if not spec.reads_feedback and not spec.streaming:
            settings.append(("unread_feedback", True))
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
            told = sentence.replace("{rows}", counted(count, "row")).replace("{answers}", counted(count, "answer"))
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

    @contextmanager
    def _refusing_read_errors(self, index: int) -> Iterator[None]:
        """Turn a ReadError in this part into a refusal that names its place."""
        try:
            yield
        except ReadError as error:
            raise Refusal(f"{self.describe((index, error.line))}: {error}.") from None

    # From parts to records.

    def check_layouts(self) -> None:
        """Detect each file's column layout, and refuse one that cannot give the method's rows.

        This is needed even when another method has already cached the file's tokens.
        """
        for index in range(len(self.parts)):
            with self._refusing_read_errors(index):
                self._open_part(index, True, Tally())

    def chunks(
        self, has_template: bool, tally: Tally, order: Sequence[int] | None = None, skip: int = 0
    ) -> Iterator[Chunk]:
        """Yield the records in chunks, file by file in `order` if given, skipping `skip` records of the first file."""
        if order is None:
            order = range(len(self.parts))
        for index in order:
            with self._refusing_read_errors(index):
                yield from self._read_part_in_chunks(index, has_template, tally, skip)
            skip = 0

    def _read_part_in_chunks(self, index: int, has_template: bool, tally: Tally, skip: int) -> Iterator[Chunk]:
        """Yield the records of the file at `index` in chunks, after the first `skip`."""
        parser, records = self._open_part(index, has_template, tally)
        if parser is None:
            for line, error in records:
                self.reject((index, line), RowError(str(error)), tally)
            if not self._selection.is_sliced and self._selection.max_rows is None:
                tally.remark("A file has no rows.")
            return
        self._note_layout_and_selection(parser, tally)
        if skip:
            records = self._selected_records(index, tally, skip)

        pending: list[Record] = []
        size = 0
        for end, record in enumerate(records, start=skip + 1):
            pending.append(record)
            size += _approximate_size(record[1])
            # A malformed row ends its chunk, so that it is reported before any fault further on.
            is_fatal = isinstance(record[1], RowError) and not self.spec.skip_bad_rows
            if len(pending) == _CHUNK_ROWS or size >= _CHUNK_CHARACTERS or is_fatal:
                yield Chunk(index, parser, pending, end)
                pending = []
                size = 0
        if pending:
            yield Chunk(index, parser, pending, end)

    def _open_part(self, index: int, has_template: bool, tally: Tally) -> tuple[ExampleParser | None, Iterator[Record]]:
        """Detect a file's column layout, and return a parser for it and an iterator over the selected records.

        The parser is None if no row is readable. Refuse a layout that does not fit the method or the settings.
        """
        records = self._selected_records(index, tally)
        first_records: list[Record] = []
        sound_rows = []
        for line, row in records:
            if not isinstance(row, RowError):
                sound_rows.append(row)
            elif not self.spec.skip_bad_rows:
                self.reject((index, line), row, tally)
            first_records.append((line, row))
            if len(sound_rows) == _LAYOUT_ROWS:
                break
        if not sound_rows:
            return None, iter(first_records)

        name = self.parts[index].name
        layout = detect(name, sound_rows, self.spec, self.kind)
        return ExampleParser(layout, self.spec, has_template, self.kind == "prompts"), chain(first_records, records)

    def _note_layout_and_selection(self, parser: ExampleParser, tally: Tally) -> None:
        """Record in `tally` how a file's columns are understood, and which of its rows are read."""
        tally.remark(f"Layout: {parser.layout}.")
        if parser.layout.warning:
            tally.warn(parser.layout.warning)
        if self._selection.is_sliced:
            tally.remark(f"Only the slice {self.spec.split} of its rows is read.")
        if self._selection.max_rows:
            tally.remark(f"Reading stops after {counted(self._selection.max_rows, 'row')} (data.max_rows).")

    def _selected_records(self, index: int, tally: Tally, skip: int = 0) -> Iterator[Record]:
        """Return the records of a part that the slice and `max_rows` select, after the first `skip` of those."""
        start, stop = self._row_ranges[index]
        records = self.parts[index].records(self.spec.text, known_column_names(self.spec.columns), tally, start + skip)
        return islice(records, start + skip, stop)

    @cached_property
    def _row_ranges(self) -> list[RowRange]:
        """Return the (start, stop) rows that the slice and `max_rows` select in each file."""
        return self._selection.row_ranges([partial(self._all_records, index) for index in range(len(self.parts))])

    def _all_records(self, index: int) -> Iterator[Record]:
        """Yield every record of a part, for counting them."""
        with self._refusing_read_errors(index):
            yield from self.parts[index].records(self.spec.text, known_column_names(self.spec.columns), Tally())

    # From records to examples.

    def examples(self, has_template: bool, tally: Tally) -> Iterator[tuple[Place, Example]]:
        """Yield (place, example) for each row, in file order."""
        for chunk in self.chunks(has_template, tally):
            yield from self.parse_chunk(chunk, tally)

    def parse_chunk(self, chunk: Chunk, tally: Tally) -> Iterator[tuple[Place, Example]]:
        """Parse a chunk's records, and yield (place, example) for each. A malformed row is refused or skipped.

        A skipped row whose prompt is readable yields an empty example, so that it still counts in the split.
        """
        for line, row in chunk.records:
            place = (chunk.part, line)
            if isinstance(row, RowError):
                self.reject(place, row, tally)
                continue
            try:
                example = chunk.parser.parse(row)
            except AmbiguousValue as error:
                raise Refusal(f"{self.describe(place)}: {error}.") from None
            except RowError as error:
                self.reject(place, error, tally)
                key_only = _key_only_example(chunk.parser, row)
                if key_only is not None:
                    yield place, key_only
                continue
            self._check_chat(example, chunk.parser.has_template, place, tally)
            yield place, example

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
    if isinstance(value, dict):
        return sum(map(_approximate_size, value.values()))
    if isinstance(value, list):
        return sum(map(_approximate_size, value))
    return 1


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
