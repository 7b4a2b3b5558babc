"""One configured source, from its path to its examples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from runner.config.data import DataConfig, SourceConfig
from runner.data.examples import Example, Parser
from runner.data.files import File, find_files, is_hub_id
from runner.data.hub import HubSplit
from runner.data.layouts import detect, known_names
from runner.data.records import Place, ReadError, Record, RowError, Tally, counted, printable
from runner.errors import Refusal
from runner.group import RowKind

# The layout comes from this many rows, so that one odd first row is blamed and not believed.
_LAYOUT_ROWS = 32


class Source:
    """`kind` is what the rows must serve. None asks for the richest form that they have."""

    def __init__(self, spec: SourceConfig, data: DataConfig, kind: RowKind | None) -> None:
        self.spec, self.data, self.kind = spec, data, kind
        self.parts: Sequence[File | HubSplit]
        self.left_out: list[str] = []
        if is_hub_id(spec.path):
            self.parts = [HubSplit(spec, data.streaming)]
        else:
            self.parts, self.left_out = find_files(spec.path, spec.split)
            if spec.config or spec.revision:
                raise Refusal(f"{spec.path} is not a hub data set, so it has no config or revision. Remove that key.")
        formats = {part.format for part in self.parts if isinstance(part, File)}
        self.ignored_keys = {"encoding": not formats & {"json", "table", "text"}, "text_unit": "text" not in formats}

    @property
    def name(self) -> str:
        return self.parts[0].name if len(self.parts) == 1 else self.spec.path

    def identity(self) -> list[object]:
        """All that decides which examples come out, and nothing about where the files lie."""
        content = [part.identity(quick=self.data.streaming) for part in self.parts]
        reading = [self.data.encoding, self.data.text_unit, self.data.skip_bad_rows, self.kind == "prompts"]
        return [content, sorted(self.spec.columns.items()), self.spec.as_chat, reading]

    def describe(self, place: Place) -> str:
        part = self.parts[place[0]]
        return f"{part.name}, {part.unit} {place[1]}"

    def notes(self, tally: Tally) -> list[str]:
        notes = [*self.left_out, *(f"{self.name}: {remark}" for remark in tally.remarks)]
        for sentence, (count, place, detail) in tally.events.items():
            first = f"{'first: ' if count > 1 else ''}{self.describe(place)}{f': {detail}' if detail else ''}"
            notes.append(f"{sentence.replace('{rows}', counted(count, 'row'))} ({first}).")
        return [printable(note) for note in notes]

    def reject(self, place: Place, error: RowError, tally: Tally) -> None:
        if not self.data.skip_bad_rows:
            raise Refusal(f"{self.describe(place)}: {error}, or skip such rows with data.skip_bad_rows=true.") from None
        tally.add("Skipped {rows} as malformed", place, str(error).partition(". ")[0])

    def examples(
        self, has_template: bool, tally: Tally, order: Sequence[int] | None = None
    ) -> Iterator[tuple[Place, Example]]:
        """In file order, or with the files in `order`."""
        for index in order or range(len(self.parts)):
            try:
                yield from self._examples_of(index, has_template, tally)
            except ReadError as error:
                raise Refusal(f"{self.describe((index, error.line))}: {error}.") from None

    def check_layouts(self) -> None:
        """Refuse a file that cannot serve the method, also when another method has already cached its tokens."""
        for index in range(len(self.parts)):
            try:
                self._open(index, True, Tally())
            except ReadError as error:
                raise Refusal(f"{self.describe((index, error.line))}: {error}.") from None

    def _open(self, index: int, has_template: bool, tally: Tally) -> tuple[Parser | None, Iterator[Record]]:
        part = self.parts[index]
        records = part.records(self.data, known_names(self.spec.columns), tally)
        first, columns = [], dict[str, None]()
        for line, row in records:
            if isinstance(row, RowError):
                self.reject((index, line), row, tally)
                continue
            first.append((line, row))
            columns |= dict.fromkeys(row)
            if len(first) == _LAYOUT_ROWS:
                break
        if not first:
            return None, records
        layout = detect(part.name, list(columns), self.spec.columns, self.kind)
        return Parser(layout, self.spec.as_chat, has_template, self.kind == "prompts"), chain(first, records)

    def _examples_of(self, index: int, has_template: bool, tally: Tally) -> Iterator[tuple[Place, Example]]:
        parser, records = self._open(index, has_template, tally)
        if parser is None:
            tally.remark("A file has no rows.")
            return
        tally.remark(f"Layout: {parser.layout}.")
        for line, row in records:
            try:
                if isinstance(row, RowError):
                    raise row
                example = parser.parse(row)
            except RowError as error:
                self.reject((index, line), error, tally)
                yield from (((index, line), key_only) for key_only in _key_only(parser, row))
                continue
            self._check_chat(example, has_template, (index, line), tally)
            yield (index, line), example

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
        if not is_chat and has_template and example.form != "text" and self.spec.as_chat is None:
            tally.remark("Strings are joined as they are; data.as_chat=true would apply the model's chat template.")


def _key_only(parser: Parser, row: object) -> Iterator[Example]:
    """A skipped row whose prompt is sound counts in the split, as it does for methods that read only prompts."""
    if isinstance(row, dict) and not parser.prompts_only:
        try:
            yield replace(parser.for_prompts().parse(row), prompt="", form="prompts")
        except RowError:
            return
