"""`python -m runner data`: how the data is read and tokenized."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from itertools import groupby, islice
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from runner.config.schema import RunConfig
from runner.core.group import Completion, Group
from runner.core.wording import counted, escaped
from runner.data.fit import longest_sequence
from runner.data.prepare import PreparedData, prepare
from runner.rendering.tokenizer import load_tokenizer
from runner.specs.from_config import tokenizer_spec

_SHOWN_ROWS = 3
_SHOWN_COMPLETIONS = 3
_STREAM_SAMPLE = 1000
_EDGE_TOKENS = 60
_BINS, _BAR_WIDTH = 8, 40


def show(config: RunConfig, *, as_json: bool) -> None:
    output = sys.stdout
    try:
        # Progress and notes must not get between the lines of JSON.
        with redirect_stdout(sys.stderr if as_json else output):
            tokenizer = load_tokenizer(tokenizer_spec(config.model))
            data = prepare(config, tokenizer)
            if as_json:
                _print_json(data, output)
                return
        console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        for line in _report(config, tokenizer, data):
            console.print(line)
    except BrokenPipeError:
        # A reader such as `head` has seen enough. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())


def _print_json(data: PreparedData, output: TextIO) -> None:
    def completion(each: Completion) -> dict[str, Any]:
        label = {} if each.label is None else {"label": each.label}
        return {"ids": each.ids, **label, **({} if each.trained is None else {"trained": [*map(int, each.trained)]})}

    for group in data.rows():
        row = {"prompt_ids": group.prompt.ids, "completions": [*map(completion, group.completions)]}
        print(json.dumps(row), file=output)
    output.flush()
    print("\n".join(data.notes), file=sys.stderr)


def _report(config: RunConfig, tokenizer: Any, data: PreparedData) -> Iterator[str | Text]:
    first: list[Group] = []
    lengths: Counter[int] = Counter()
    labels: Counter[bool | None] = Counter()
    tokens = unshared = trained = 0
    for group in islice(data.rows(), _STREAM_SAMPLE if config.data.streaming else None):
        first += [group] if len(first) < _SHOWN_ROWS else []
        lengths[longest_sequence(group) if group.prompt else group.tokens] += 1
        labels.update(completion.label for completion in group.completions)
        tokens += group.tokens
        # A labelled row is scored with a second completion, its neighbour's, of the same length on average.
        copies = 2 if config.rl_method.row_kind == "labels" else 1
        sides = [len(completion.ids) for completion in group.completions] * copies
        unshared += max(len(sides) - 1, 0) * len(group.prompt) + group.stored_tokens - group.tokens
        trained += sum(sum(_mask(group, completion)) for completion in group.completions)

    yield from data.notes
    yield ""
    scope = "The stream's first" if config.data.streaming else "In all,"
    yield f"{scope} {counted(lengths.total(), 'row')}: {tokens:,} tokens, of which {trained:,} are trained."
    if data.steps_per_epoch is not None:
        yield f"An epoch is {counted(data.steps_per_epoch, 'step')} of {counted(config.train.batch_size, 'row')}."
    if labelled := labels[True] + labels[False]:
        yield f"Labels: {labels[True]:,} desirable ({labels[True] / labelled:.0%}), {labels[False]:,} undesirable."
    if unshared:
        scored = tokens + (trained if labelled else 0)
        yield f"Sharing prompts saves {unshared:,} tokens: {(scored + unshared) / scored:.2f} times fewer to compute."
    yield ""
    yield Text("Length in tokens" + (" (prompt and longest completion)" if first[0].prompt else ""), "bold")
    yield from _histogram(lengths)
    yield ""
    yield Text.assemble(("First rows", "bold"), ", with ", ("«trained tokens»", "green"), " marked")
    for number, group in enumerate(first, start=1):
        yield Text(f"\nRow {number}", "bold")
        yield from _row(group, tokenizer, config.rl_method.row_kind == "pairs")


def _histogram(lengths: Counter[int]) -> Iterator[str]:
    low, high = min(lengths), max(lengths)
    width = (high - low) // _BINS + 1
    counts: Counter[int] = Counter()
    for length, rows in lengths.items():
        counts[(length - low) // width] += rows
    for index in range(max(counts) + 1):
        start = low + index * width
        bar = "█" * -(-_BAR_WIDTH * counts[index] // max(counts.values()))
        yield f"{start:>7,} - {min(start + width - 1, high):<7,}{counts[index]:>9,} {bar}"


def _mask(group: Group, completion: Completion) -> list[bool]:
    mask = completion.trained or [True] * len(completion.ids)
    return mask if group.prompt else [False, *mask[1:]]


def _row(group: Group, tokenizer: Any, is_pair: bool) -> Iterator[Text]:
    if group.prompt:
        yield _tokens("prompt", ((token, False) for token in group.prompt.ids), tokenizer)
    for index, completion in enumerate(group.completions[:_SHOWN_COMPLETIONS]):
        name = {True: "desirable", False: "undesirable", None: "completion"}[completion.label]
        name = ("chosen", "rejected")[index] if is_pair else name if group.prompt else "text"
        yield _tokens(name, zip(completion.ids, _mask(group, completion), strict=True), tokenizer)
    if (more := len(group.completions) - _SHOWN_COMPLETIONS) > 0:
        yield Text(f"  and {more} more", "dim")


def _tokens(name: str, marked: Iterable[tuple[int, bool]], tokenizer: Any) -> Text:
    line = Text.assemble((f"  {name:<12}", "bold"))
    for is_trained, run in groupby(marked, lambda pair: pair[1]):
        ids = [token for token, _ in run]
        left_out = len(ids) - 2 * _EDGE_TOKENS
        parts = [ids[:_EDGE_TOKENS], ids[-_EDGE_TOKENS:]] if left_out > _EDGE_TOKENS else [ids]
        text = f" [… {left_out:,} tokens …] ".join(escaped(tokenizer.decode(part)) for part in parts)
        line.append(f"«{text}»" if is_trained else text, "green" if is_trained else "dim")
    return line
