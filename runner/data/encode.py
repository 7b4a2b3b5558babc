"""Examples to token ids, whatever the method and the length limit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from runner.data.examples import Example
from runner.data.records import Place, RowError, Tally, shared_length
from runner.data.render import Rendered, Renderer
from runner.data.sources import Source
from runner.data.tokenizer import leading_ids
from runner.data.turns import Turn, is_assistant
from runner.errors import Refusal
from runner.group import Completion, Group, RowKind

# A batch for the tokenizer's threads. Its working memory is about a hundred times the text.
_BATCH_CHARACTERS = 2**19
_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Encoded:
    """A row in its richest form. Without a `group` it is not used, but its key still counts in the split."""

    place: Place
    key: int
    form: RowKind
    group: Group | None = None
    # Per completion, its first tokens that would be prompt were it not for the other side of the pair.
    leads: list[int] = field(default_factory=list)
    extras: bytes = b"{}"


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._renderer = Renderer(tokenizer)
        self._leading = leading_ids(tokenizer)
        self.bos_id: int | None = self._leading[0] if self._leading else tokenizer.bos_token_id
        self.has_template = bool(tokenizer.chat_template)

    def encode(self, source: Source, examples: Iterable[tuple[Place, Example]], tally: Tally) -> Iterator[Encoded]:
        batch: list[tuple[Place, Example, list[Rendered]]] = []
        size = 0
        for place, example in examples:
            try:
                rendered = self._render(example, place, tally)
            except RowError as error:
                source.reject(place, error, tally)
                rendered = []
            batch.append((place, example, rendered))
            size += sum(len(each.text) + len(each.context) for each in rendered)
            if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_ROWS:
                yield from self._tokenize(batch, tally)
                batch, size = [], 0
        yield from self._tokenize(batch, tally)

    def _render(self, example: Example, place: Place, tally: Tally) -> list[Rendered]:
        """One text for each answer, or one for a lone prompt, or none for a row that is not used."""
        renderer, prompt, arguments = self._renderer, example.prompt, example.template_arguments
        example = replace(example, answers=[self._without_stops(answer) for answer in example.answers])
        if flaw := example.flaw:
            tally.add(f"Dropped {{rows}}: {flaw}", place)
            return []
        if isinstance(prompt, str):
            alone = [Rendered(prompt, prompt)] if prompt else []
            return [Rendered(f"{prompt}{answer}", prompt) for answer in example.answers] or alone
        context = renderer.text(prompt, arguments, to_answer=True)
        rendered, changes = [], set()
        for answer in example.answers:
            assert isinstance(answer, list)
            end = max(index for index, turn in enumerate(answer) if is_assistant(turn)) + 1
            if end < len(answer):
                changes.add("Cut the turns after the last assistant turn from {rows}")
            rendered.append(renderer.answer(prompt, context, answer[:end], arguments))
            if _leaves_out(rendered[-1].text, prompt + answer[:end]):
                changes.add("The chat template leaves out part of a turn, such as its reasoning, in {rows}")
        names = [tool.get("function", tool) for tool in arguments.get("tools") or []]
        if any(isinstance(tool, dict) and str(tool.get("name", "")) not in context for tool in names):
            changes.add("The chat template does not show the model the tools of {rows}")
        for change in sorted(changes):
            tally.add(change, place)
        return rendered or [Rendered(context, context)]

    def _without_stops(self, answer: str | list[Turn]) -> str | list[Turn]:
        strip = self._renderer.without_stops
        if isinstance(answer, list):
            return [{**turn, "content": strip(turn["content"])} if is_assistant(turn) else turn for turn in answer]
        # Text that was templated beforehand keeps the one terminator that it came with.
        bare = strip(answer)
        ending = answer[len(bare) :].lstrip()
        stops = self._tokenizer.convert_ids_to_tokens(self._renderer.stop_ids) if ending and bare.strip() else []
        return bare + next((stop for stop in stops if ending.startswith(stop)), "")

    def _tokenize(self, batch: list[tuple[Place, Example, list[Rendered]]], tally: Tally) -> Iterator[Encoded]:
        every = [each for _, _, rendered in batch for each in rendered]
        texts = list(dict.fromkeys(text for each in every for text in (each.context, each.text)))
        output = self._tokenizer(texts or [""], add_special_tokens=False, return_attention_mask=False, verbose=False)
        index = {text: i for i, text in enumerate(texts)}
        for place, example, rendered in batch:
            encoded = Encoded(place, example.key, example.form)
            if not rendered:
                yield encoded
                continue
            leading = self._leading if isinstance(example.prompt, str) else []
            sequences = []
            for each in rendered:
                bare = output["input_ids"][index[each.text]]
                ids = self._one_bos(leading + bare)
                start = shared_length(self._one_bos(leading + output["input_ids"][index[each.context]]), ids)
                trained = None
                if each.spans is not None:
                    if output.encodings is None:
                        raise Refusal(
                            "Chats of several turns need a tokenizer with a tokenizer.json. Convert this one."
                        )
                    trained = _overlaps(output.encodings[index[each.text]].offsets, each.spans)[len(bare) - len(ids) :]
                sequences.append((ids, start, trained))
            if example.form == "prompts":
                yield replace(encoded, group=Group(sequences[0][0], []), extras=example.extras)
            elif grouped := self._group(example, sequences):
                yield replace(encoded, group=grouped[0], leads=grouped[1], extras=example.extras)
            else:
                tally.add("Dropped {rows} whose tokens leave nothing to learn", place)
                yield encoded

    def _one_bos(self, ids: list[int]) -> list[int]:
        start = 0
        while ids[start : start + 2] == [self.bos_id, self.bos_id]:
            start += 1
        return ids[start:] if start else ids

    def _group(
        self, example: Example, sequences: list[tuple[list[int], int, list[bool] | None]]
    ) -> tuple[Group, list[int]] | None:
        first, last = sequences[0][0], sequences[-1][0]
        # A token that merges across the prompt's end belongs to the answer. The very first has no context.
        starts = [0 if example.form == "text" else max(start, 1) for _, start, _ in sequences]
        boundary = min(*starts, shared_length(first, last))
        completions = []
        for (ids, _, trained), start in zip(sequences, starts, strict=True):
            if len(ids) <= start or (trained is not None and not any(trained[start:])):
                return None
            tail, mask = ids[boundary:], trained and [True] * (start - boundary) + trained[start:]
            while mask and not mask[-1]:
                del tail[-1], mask[-1]
            if not self._is_terminated(tail, is_chat=isinstance(example.prompt, list)):
                tail, mask = [*tail, self._tokenizer.eos_token_id], mask and [*mask, True]
            completions.append(Completion(tail, example.label, mask if mask and not all(mask) else None))
        if (not boundary and example.form != "text") or (len(sequences) == 2 and first == last):
            return None
        if boundary + len(completions[0].ids) < 2:
            return None
        extras = {} if example.margin is None else {"margin": example.margin}
        return Group(first[:boundary], completions, extras), [start - boundary for start in starts]

    def _is_terminated(self, ids: list[int], *, is_chat: bool) -> bool:
        stops = self._renderer.stop_ids
        if ids[-1] in stops or not is_chat:
            return ids[-1] in stops
        # After its stop token a template may add a line break, and after a tool call it may use another token.
        last_stop = next((i for i in range(len(ids) - 1, max(len(ids) - 8, -1), -1) if ids[i] in stops), None)
        if last_stop is not None:
            return True
        return ids[-1] in self._tokenizer.added_tokens_decoder and self._tokenizer.added_tokens_decoder[ids[-1]].special


def _leaves_out(text: str, turns: list[Turn]) -> bool:
    said = [turn["content"].strip() for turn in turns if turn["role"] != "tool"]
    said += [str(turn[key]).strip() for turn in turns for key in ("reasoning_content", "thinking") if key in turn]
    return any(part not in text and "".join(part.split()) not in "".join(text.split()) for part in said)


def _overlaps(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> list[bool]:
    """For each token, whether any of its characters lies in a span."""
    mask, current = [], 0
    for start, end in offsets:
        # Tokenizers that trim white space from offsets give a lone space no width, at the position after it.
        start = min(start, end - 1)
        while current < len(spans) and spans[current][1] <= start:
            current += 1
        mask.append(current < len(spans) and end > spans[current][0])
    return mask
