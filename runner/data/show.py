"""Prints how a run's data is read and tokenized, for `espalier data`."""

import json
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field
from itertools import groupby, islice
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from runner.core.errors import Refusal, counted, escaped
from runner.core.files import atomic_folder
from runner.core.group import Completion, Group, RowKind
from runner.core.hashing import digest
from runner.core.images import ImageToken, TokenizedImage, image_starts, images_of, vocabulary_ids
from runner.data.audit.report import AuditReport
from runner.data.base import LocatedGroup, PreparedData
from runner.data.fitting import longest_sequence
from runner.data.images import ImageCounter, ImageSummary
from runner.data.prepare import prepare
from runner.rendering.tokenizer import load_tokenizer
from runner.specs.data import DataSpec
from runner.specs.rendering import TokenizerSpec

_SHOWN_ROWS = 3
_SHOWN_COMPLETIONS = 3
_SHOWN_ANSWERS = 8  # of a list
_STREAM_SAMPLE = 1000
_EDGE_TOKENS = 60
_BARS = 8
_BAR_WIDTH = 40


def show(spec: DataSpec, tokenizer_spec: TokenizerSpec, *, as_json: bool) -> None:
    """Print a report on the data, or with `as_json` every row's token ids as a line of JSON."""
    output = sys.stdout
    try:
        if as_json:
            with redirect_stdout(sys.stderr):  # progress and notes must not get between the lines of JSON
                _print_json(prepare(spec, load_tokenizer(tokenizer_spec)), output)
            return
        tokenizer = load_tokenizer(tokenizer_spec)
        data = prepare(spec, tokenizer)
        console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        for line in _report_lines(spec, tokenizer, data):
            console.print(line)
    except BrokenPipeError:
        # A reader such as `head` has seen enough. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())


def _print_json(data: PreparedData, output: TextIO) -> None:
    """Print a line of JSON for each row to `output`, and the notes to standard error."""
    names_files = data.has_several_files
    for located in data.located_rows():
        group = located.group
        row = {
            **_origin_as_json(located, names_files),
            "prompt_ids": vocabulary_ids(group.prompt.ids),
            **_images_as_json(group.prompt.ids),
            "completions": [_as_json(completion) for completion in group.completions],
        }
        if group.pairs is not None:
            row["pairs"] = group.pairs
        print(json.dumps(row), file=output)
    output.flush()
    print("\n".join(data.notes), file=sys.stderr)


def _origin_as_json(row: LocatedGroup, names_files: bool) -> dict[str, Any]:
    """Return a row's first line and its side of the split, and all its lines if it was made from several."""
    files = [source.parts[index].name for source, (index, _) in row.origins]
    lines = [line for _, (_, line) in row.origins]
    fields: dict[str, Any] = {}
    if names_files:
        fields["file"] = files[0]
    fields["line"] = lines[0]
    if len(set(files)) > 1:
        fields["files"] = files
    if len(lines) > 1:
        fields["lines"] = lines
    fields["split"] = "eval" if row.is_held else "train"
    return fields


def _images_as_json(ids: list[int]) -> dict[str, Any]:
    """Return the key `images` for the images among some tokens, or nothing if there are none."""
    images = [asdict(image.file) | {"start": start, "tokens": len(image.ids)} for start, image in image_starts(ids)]
    if not images:
        return {}
    return {"images": images}


def _as_json(completion: Completion) -> dict[str, Any]:
    """Return a completion's ids, with its images, its label, its score and its loss mask if it has them."""
    fields: dict[str, Any] = {"ids": vocabulary_ids(completion.ids), **_images_as_json(completion.ids)}
    if completion.label is not None:
        fields["label"] = completion.label
    if completion.score is not None:
        fields["score"] = completion.score
    if completion.trained is not None:
        fields["trained"] = [int(is_trained) for is_trained in completion.trained]
    return fields


@dataclass
class _Totals:
    """Running counts of tokens, lengths and labels for the report, with the first few rows."""

    kind: RowKind
    first_rows: list[Group] = field(default_factory=list)
    lengths: Counter[int] = field(default_factory=Counter)
    labels: Counter[bool | None] = field(default_factory=Counter)
    images: ImageCounter = field(default_factory=ImageCounter)
    tokens: int = 0
    trained_tokens: int = 0
    saved_tokens: int = 0  # by computing what completions share only once
    answers: int = 0  # of the lists that a method of pairs trains on
    pairs: int = 0  # of those lists

    def add(self, group: Group) -> None:
        """Add one row's length, labels and token counts to the totals."""
        if len(self.first_rows) < _SHOWN_ROWS:
            self.first_rows.append(group)
        if group.prompt:
            self.lengths[longest_sequence(group)] += 1
        else:
            self.lengths[group.tokens] += 1
        self.labels.update(completion.label for completion in group.completions)
        self.images.add(group, is_held=False)
        self.tokens += group.tokens
        self.trained_tokens += sum(sum(_loss_mask(group, completion)) for completion in group.completions)

        if group.pairs is not None:
            self.answers += len(group.completions)
            self.pairs += len(group.pairs)
            lengths = [len(group.prompt) + len(completion.ids) for completion in group.completions]
            self.saved_tokens += sum(lengths[better] + lengths[worse] for better, worse in group.pairs) - group.tokens
            return

        scored_completions = len(group.completions)
        if self.kind == "labels":  # each is scored with its neighbour's, which is of the same length on average
            scored_completions *= 2
        prompt_copies = max(scored_completions - 1, 0)
        self.saved_tokens += prompt_copies * len(group.prompt) + group.stored_tokens - group.tokens


def _report_lines(spec: DataSpec, tokenizer: Any, data: PreparedData) -> Iterator[str | Text]:
    """Yield the lines of the report: notes, token totals, the audit, a histogram of lengths, and the first rows."""
    rows = data.rows()
    scope = "In all,"
    if spec.streaming:
        rows = islice(rows, _STREAM_SAMPLE)
        scope = "The stream's first"
    totals = _Totals(spec.row_kind)
    for group in rows:
        totals.add(group)

    yield from data.notes
    yield ""
    row_count = counted(totals.lengths.total(), "row")
    yield f"{scope} {row_count}: {totals.tokens:,} tokens, of which {totals.trained_tokens:,} are trained."
    if data.steps_per_epoch is not None:
        yield f"An epoch is {counted(data.steps_per_epoch, 'step')} of {counted(spec.order.batch_size, 'row')}."
    if images := totals.images.summary():
        yield from _image_lines(images, totals.tokens)
    yield from _label_and_saving_lines(totals)

    yield ""
    yield Text(f"Audit of {data.audit.scope}", "bold")
    yield from data.audit.lines()
    if data.audit.names_rows:
        yield _save_findings(data.audit, spec)

    yield ""
    title = "Length in tokens"
    if totals.first_rows[0].prompt:
        title += " (prompt and longest completion)"
    yield Text(title, "bold")
    yield from _histogram(totals.lengths)

    yield ""
    yield Text.assemble(("First rows", "bold"), ", with ", ("«trained tokens»", "green"), " marked")
    for number, group in enumerate(totals.first_rows, start=1):
        yield Text(f"\nRow {number}", "bold")
        yield from _row_lines(group, tokenizer, spec.row_kind)


def _save_findings(report: AuditReport, spec: DataSpec) -> str:
    """Write every finding into the cache, and return a sentence that says where, or why that failed."""
    # It is written anew each time, as it names the files. Its folder is named like an entry, and so is pruned like one.
    path = spec.cache_dir / "data" / f"findings-v1-{digest([repr(spec.sources), spec.row_kind])}" / "findings.jsonl"
    try:
        with atomic_folder(path.parent) as folder, (folder / path.name).open("w") as file:
            report.write_findings(file)
    except (OSError, Refusal) as error:
        return escaped(f"The list of all findings could not be written: {error}")
    return escaped(f"Every finding, with its line, is in {path}")


def _image_lines(images: ImageSummary, tokens: int) -> Iterator[str]:
    """Yield a line on how many images the rows have, and one on their tokens, of the `tokens` in all."""
    yield (
        f"Images: {images.uses:,} in {counted(images.rows_with_images, 'row')}, {images.distinct:,} of them different, "
        f"and at most {images.most_in_a_row:,} in a row."
    )
    fewest = len(images.smallest.ids)
    most = len(images.largest.ids)
    each = f"{most:,}"
    if fewest < most:
        each = f"{fewest:,} to {most:,}"
    yield f"They take {images.tokens:,} of the tokens ({images.tokens / tokens:.0%}), {each} each, and none is trained."


def _label_and_saving_lines(totals: _Totals) -> Iterator[str]:
    """Yield a line each on the balance of labels, on lists and on what sharing saves, where they apply."""
    desirable = totals.labels[True]
    undesirable = totals.labels[False]
    scored = totals.tokens
    if desirable or undesirable:
        share = desirable / (desirable + undesirable)
        yield f"Labels: {desirable:,} desirable ({share:.0%}), {undesirable:,} undesirable."
        scored += totals.trained_tokens
    factor = (scored + totals.saved_tokens) / scored
    if totals.pairs:
        yield f"Lists: {counted(totals.answers, 'answer')} make {counted(totals.pairs, 'pair')}."
        yield (
            f"Computing each prompt and answer once saves {totals.saved_tokens:,} tokens against separate pairs: "
            f"{factor:.2f} times fewer to compute."
        )
    elif totals.saved_tokens:
        yield f"Sharing prompts saves {totals.saved_tokens:,} tokens: {factor:.2f} times fewer to compute."


def _histogram(lengths: Counter[int]) -> Iterator[str]:
    """Yield a bar for each range of lengths."""
    low = min(lengths)
    high = max(lengths)
    width = (high - low) // _BARS + 1
    counts: Counter[int] = Counter()
    for length, rows in lengths.items():
        counts[(length - low) // width] += rows
    for index in range(max(counts) + 1):
        start = low + index * width
        bar = "█" * math.ceil(_BAR_WIDTH * counts[index] / max(counts.values()))
        yield f"{start:>7,} - {min(start + width - 1, high):<7,}{counts[index]:>9,} {bar}"


def _loss_mask(group: Group, completion: Completion) -> list[bool]:
    """Return whether each token of a completion is trained. Without a prompt, the first has no context."""
    mask = completion.trained or [True] * len(completion.ids)
    if group.prompt:
        return mask
    return [False, *mask[1:]]


def _row_lines(group: Group, tokenizer: Any, kind: RowKind) -> Iterator[Text]:
    """Yield a line for a row's prompt and for each of its first completions."""
    if group.prompt:
        yield _highlighted_line("prompt", ((token, False) for token in group.prompt.ids), tokenizer)
    shown = _SHOWN_COMPLETIONS
    if group.pairs is not None:
        shown = _SHOWN_ANSWERS
    for index, completion in enumerate(group.completions[:shown]):
        if group.pairs is not None:
            name = f"score {completion.score:.4g}"
        elif kind == "pairs":
            name = ("chosen", "rejected")[index]
        elif group.prompt:
            name = {True: "desirable", False: "undesirable", None: "completion"}[completion.label]
        else:
            name = "text"
        line = _highlighted_line(name, zip(completion.ids, _loss_mask(group, completion), strict=True), tokenizer)
        if group.pairs is None and completion.score is not None:
            line.append(f"  (score {completion.score:.4g})", "dim")
        yield line
    if len(group.completions) > shown:
        yield Text(f"  and {len(group.completions) - shown} more", "dim")
    if group.pairs is not None:
        yield Text(f"  {counted(len(group.pairs), 'pair')}", "dim")


def _highlighted_line(name: str, tokens: Iterable[tuple[int, bool]], tokenizer: Any) -> Text:
    """Decode (token id, is trained) pairs into a line labelled `name`, with the trained tokens highlighted."""
    line = Text.assemble((f"  {name:<12}", "bold"))
    for (is_trained, is_image), run in groupby(tokens, lambda pair: (pair[1], isinstance(pair[0], ImageToken))):
        ids = [token for token, _ in run]
        if is_image:
            line.append("".join(_describe_image(image) for image in images_of(ids)), "cyan")
            continue
        text = _shortened_text(ids, tokenizer)
        if is_trained:
            line.append(f"«{text}»", "green")
        else:
            line.append(text, "dim")
    return line


def _describe_image(image: TokenizedImage) -> str:
    """Return what stands for an image's tokens in a row that is shown."""
    file = image.file
    return escaped(f"[image {file.name}, {file.width} x {file.height}, {counted(len(image.ids), 'token')}]")


def _shortened_text(ids: list[int], tokenizer: Any) -> str:
    """Return the text of these tokens on one line, without its middle if it is long."""
    left_out = len(ids) - 2 * _EDGE_TOKENS
    if left_out <= _EDGE_TOKENS:
        return escaped(tokenizer.decode(ids))
    start = escaped(tokenizer.decode(ids[:_EDGE_TOKENS]))
    end = escaped(tokenizer.decode(ids[-_EDGE_TOKENS:]))
    return f"{start} [… {left_out:,} tokens …] {end}"
