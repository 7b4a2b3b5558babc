"""One configured source, from its path to its examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice

from runner.config.credentials import is_redacted_url
from runner.config.sections.data import DataConfig, SourceConfig
from runner.config.storage import changed_keys
from runner.core.errors import ReadError, Refusal, RowError
from runner.core.group import RowKind
from runner.core.urls import with_escaped_login
from runner.core.wording import counted, escaped
from runner.data.layouts.detection import detect, known_names
from runner.data.layouts.examples import Example, Parser
from runner.data.readers.files import File
from runner.data.readers.finding import find_files
from runner.data.readers.hub import HubSplit
from runner.data.readers.paths import is_hub_id, public
from runner.data.readers.selection import RowRange, Selection
from runner.data.records import Misread, Place, Record, Tally
from runner.specs.from_config import source_spec

# The layout comes from this many rows, so that one odd first row is blamed and not believed.
_LAYOUT_ROWS = 32
_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 2**19


@dataclass(frozen=True)
class Chunk:
    """Records of one file that follow each other."""

    part: int
    parser: Parser
    records: list[Record]
    end: int  # how many of the file's records have been read with these


class Source:
    """The files or hub split that one path names, read as examples."""

    encoding_key = "data.encoding"  # the key that a refusal offers for text that it cannot decode

    def __init__(
        self, spec: SourceConfig, data: DataConfig, kind: RowKind | None, *, max_rows: int | None = None
    ) -> None:
        """`kind` is what the rows must serve. None asks for the richest form that they have."""
        if spec.encoding:
            data = replace(data, encoding=spec.encoding)
        self.spec, self.data, self.kind = spec, data, kind
        self.parts: Sequence[File | HubSplit]
        self.left_out: list[str] = []
        self._chat_keys = data.chat_keys
        if is_redacted_url(spec.path):
            raise Refusal(
                f"{public(spec.path)} needs its login or signature, which a run folder does not keep. "
                "Give `compare` the whole address again, as --url 'URL'."
            )
        if is_hub_id(spec.path):
            # `datasets` slices what it has downloaded, in more ways than one slice, but it cannot slice a stream.
            split, self._selection = Selection.of(spec.split if data.streaming else None, max_rows)
            self.parts = [HubSplit(source_spec(replace(spec, split=split) if data.streaming else spec, data))]
            if self._selection.needs_total:
                raise Refusal(
                    f"A stream's length is unknown, so {spec.path} cannot be cut to {spec.split}. "
                    "Count rows from the start, as with data.max_rows=1000, or set data.streaming=false."
                )
        else:
            split, self._selection = Selection.of(spec.split, max_rows)
            path = with_escaped_login(spec.path)
            self.parts, self.left_out = find_files(path, split, is_sliced=self._selection.is_sliced)
            if spec.config or spec.revision:
                raise Refusal(f"{self.name} is not a hub data set, so it has no config or revision. Remove that key.")
        formats = {part.format for part in self.parts if isinstance(part, File)}
        self.ignored_keys = {"encoding": not formats & {"json", "table", "text"}, "text_unit": "text" not in formats}

    @property
    def name(self) -> str:
        return self.parts[0].name if len(self.parts) == 1 else public(self.spec.path)

    def identity(self, *, is_lasting: bool = False) -> list[object]:
        """Return all that decides which examples come out, and nothing about where the files lie.

        With `is_lasting`, it stays the same when a URL's signature is renewed, or a hub stream's commit is named.
        """
        content = [self._part_identity(part, is_lasting) for part in self.parts]
        reading = [self.data.encoding, self.data.text_unit, self.data.skip_bad_rows, self.kind == "prompts"]
        # Stored runs hold a stream's identity, so a key is in it only where it is set.
        keys: list[tuple[object, str]] = [
            (self.spec, name) for name in changed_keys(self.spec, "input_separator", "winner_values")
        ]
        keys += [(self.data, name) for name in self.data.rendering_keys]
        keys += [(self._selection, name) for name in changed_keys(self._selection, "start", "stop", "max_rows")]
        if not self.data.streaming:  # it keeps the cache's entries apart; a stored stream's identity does not hold it
            keys += [(self.data, name) for name in changed_keys(self.data, "legacy_decoding")]
        settings = [[name, getattr(section, name)] for section, name in keys]
        return [content, sorted(self.spec.columns.items()), self.spec.as_chat, reading, *settings]

    def _part_identity(self, part: File | HubSplit, is_lasting: bool) -> str:
        if isinstance(part, HubSplit):
            return part.identity(quick=self.data.streaming, with_revision=not is_lasting)
        identity = part.identity(quick=self.data.streaming)
        return public(identity) if is_lasting else identity

    def describe(self, place: Place) -> str:
        part = self.parts[place[0]]
        return f"{part.name}, {part.unit} {place[1]}"

    def notes(self, tally: Tally) -> list[str]:
        notes = [*self.left_out, *(f"{self.name}: {remark}" for remark in tally.remarks)]
        notes += [f"Warning: in {self.name}, {warning}" for warning in tally.warnings]
        for sentence, (count, place, detail) in tally.events.items():
            first = f"{'first: ' if count > 1 else ''}{self.describe(place)}{f': {detail}' if detail else ''}"
            told = sentence.replace("{rows}", counted(count, "row")).replace("{answers}", counted(count, "answer"))
            notes.append(f"{told} ({first}).")
        return [escaped(note) for note in notes]

    def reject(self, place: Place, error: RowError, tally: Tally) -> None:
        if not self.data.skip_bad_rows:
            cause = str(error).replace("data.encoding=", f"{self.encoding_key}=")
            raise Refusal(f"{self.describe(place)}: {cause}, or skip such rows with data.skip_bad_rows=true.") from None
        tally.add("Skipped {rows} as malformed", place, str(error).partition(". ")[0])

    def examples(self, has_template: bool, tally: Tally) -> Iterator[tuple[Place, Example]]:
        for chunk in self.chunks(has_template, tally):
            yield from self.parsed(chunk, tally)

    def chunks(
        self, has_template: bool, tally: Tally, order: Sequence[int] | None = None, skip: int = 0
    ) -> Iterator[Chunk]:
        """The records, in file order or with the files in `order`, after the first `skip` of the first file."""
        for index in range(len(self.parts)) if order is None else order:
            try:
                yield from self._chunks_of(index, has_template, tally, skip)
            except ReadError as error:
                raise Refusal(f"{self.describe((index, error.line))}: {error}.") from None
            skip = 0

    def parsed(self, chunk: Chunk, tally: Tally) -> Iterator[tuple[Place, Example]]:
        for line, row in chunk.records:
            place = (chunk.part, line)
            try:
                if isinstance(row, RowError):
                    raise row
                example = chunk.parser.parse(row)
            except Misread as error:
                raise Refusal(f"{self.describe(place)}: {error}.") from None
            except RowError as error:
                self.reject(place, error, tally)
                yield from ((place, key_only) for key_only in _key_only(chunk.parser, row))
                continue
            self._check_chat(example, chunk.parser.has_template, place, tally)
            yield place, example

    def check_layouts(self) -> None:
        """Refuse a file that cannot serve the method, also when another method has already cached its tokens."""
        for index in range(len(self.parts)):
            try:
                self._open(index, True, Tally())
            except ReadError as error:
                raise Refusal(f"{self.describe((index, error.line))}: {error}.") from None

    @cached_property
    def _windows(self) -> list[RowRange]:
        return self._selection.row_ranges([partial(self._counted, index) for index in range(len(self.parts))])

    def _counted(self, index: int) -> Iterator[Record]:
        try:
            yield from self.parts[index].records(
                source_spec(self.spec, self.data).text, known_names(self.spec.columns), Tally()
            )
        except ReadError as error:
            raise Refusal(f"{self.describe((index, error.line))}: {error}.") from None

    def _records(self, index: int, tally: Tally, skip: int = 0) -> Iterator[Record]:
        start, stop = self._windows[index]
        records = self.parts[index].records(
            source_spec(self.spec, self.data).text, known_names(self.spec.columns), tally, start + skip
        )
        return islice(records, start + skip, stop)

    def _open(self, index: int, has_template: bool, tally: Tally) -> tuple[Parser | None, Iterator[Record]]:
        part, records = self.parts[index], self._records(index, tally)
        first: list[Record] = []
        rows = []
        for line, row in records:
            if not isinstance(row, RowError):
                rows.append(row)
            elif not self.data.skip_bad_rows:
                self.reject((index, line), row, tally)
            first.append((line, row))
            if len(rows) == _LAYOUT_ROWS:
                break
        if not rows:
            return None, iter(first)
        layout = detect(part.name, rows, self.spec.columns, self.kind)
        for key, role in (("winner_values", "winner"), ("input_separator", "input")):
            if changed_keys(self.spec, key) and role not in layout.columns:
                raise Refusal(f"{part.name} holds {layout.title} with no {role}, so {key} has no effect. Remove it.")
        return Parser(layout, self.spec, has_template, self.kind == "prompts"), chain(first, records)

    def _chunks_of(self, index: int, has_template: bool, tally: Tally, skip: int) -> Iterator[Chunk]:
        parser, records = self._open(index, has_template, tally)
        if parser is None:
            for line, error in records:
                self.reject((index, line), RowError(str(error)), tally)
            if not changed_keys(self._selection, "start", "max_rows"):
                tally.remark("A file has no rows.")
            return
        tally.remark(f"Layout: {parser.layout}.")
        if parser.layout.warning:
            tally.warn(parser.layout.warning)
        if self._selection.is_sliced:
            tally.remark(f"Only the slice {self.spec.split} of its rows is read.")
        if limit := self._selection.max_rows:
            tally.remark(f"Reading stops after {counted(limit, 'row')} (data.max_rows).")
        held: list[Record] = []
        size = 0
        for end, record in enumerate(self._records(index, tally, skip) if skip else records, start=skip + 1):
            held.append(record)
            size += _size(record[1])
            # A malformed row ends its chunk, so that it is reported before any fault further on.
            is_fatal = isinstance(record[1], RowError) and not self.data.skip_bad_rows
            if len(held) == _CHUNK_ROWS or size >= _CHUNK_CHARACTERS or is_fatal:
                yield Chunk(index, parser, held, end)
                held, size = [], 0
        if held:
            yield Chunk(index, parser, held, end)

    def _check_chat(self, example: Example, has_template: bool, place: Place, tally: Tally) -> None:
        is_chat = isinstance(example.prompt, list)
        if is_chat and not has_template:
            raise Refusal(
                f"{self.describe(place)} is read as a chat, but the model has no chat template. Choose one with "
                "model.chat_template=chatml (or plain, a .jinja file, or another model's id). "
                "For columns of strings, data.as_chat=false joins them as plain text instead."
            )
        if is_chat and self.spec.as_chat is False:
            raise Refusal(f"{self.describe(place)} holds chat turns, which need a template. Remove data.as_chat=false.")
        if example.form == "text" and self.spec.as_chat:
            raise Refusal(f"{self.describe(place)} holds raw text, which has no turns. Remove data.as_chat=true.")
        for key in () if is_chat else self._chat_keys:
            tally.warn(f"data.{key} has no effect on the rows that are plain text.")
        if not is_chat and has_template and example.form != "text" and self.spec.as_chat is None:
            tally.remark("Strings are joined as they are; data.as_chat=true would apply the model's chat template.")


def _size(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _key_only(parser: Parser, row: object) -> Iterator[Example]:
    """A skipped row whose prompt is sound counts in the split, as it does for methods that read only prompts."""
    if isinstance(row, dict) and not parser.prompts_only:
        try:
            yield replace(parser.for_prompts().parse(row), prompt="", form="prompts")
        except RowError:
            return
