"""Examples to token ids, whatever the method and the length limit."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

from runner.config.data import DataConfig
from runner.core.errors import Refusal
from runner.core.group import Completion, Group, RowKind
from runner.core.row import shared_length
from runner.data.chats import Chats
from runner.data.cuts import Cuts
from runner.data.examples import Example, Text, is_continued, template_arguments, unwrapped
from runner.data.layouts import NAMES
from runner.data.records import Place, RowError, Tally, plain_name
from runner.data.render import Rendered
from runner.data.sources import Source
from runner.data.spans import Span
from runner.data.tokenizer import leading_ids
from runner.data.turns import Turn

# A batch for the tokenizer's threads. Its working memory is about a hundred times the text.
_BATCH_CHARACTERS = 2**19
_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Encoded:
    """A row in its richest form. Without a `group` it is not used, but its key still counts in the split.

    With `data.history=per_turn` the group has no prompt, and a whole sequence for each trained turn.
    """

    place: Place
    key: int
    form: RowKind
    group: Group | None = None
    # Per completion, its first tokens that would be prompt were it not for the group's other completions.
    leads: list[int] = field(default_factory=list)
    extras: bytes = b"{}"


@dataclass(frozen=True)
class _Sequence:
    ids: list[int]
    start: int  # of the answer
    trained: list[bool] | None
    context: str


@dataclass(frozen=True)
class _Pending:
    place: Place
    example: Example
    rendered: list[Rendered]  # none for a row that is not used
    sequences: list[_Sequence] | None = None  # for a row that cannot be tokenized in a batch


class Encoder:
    def __init__(self, tokenizer: Any, data: DataConfig | None = None) -> None:
        """`data` is the run's section, whose `chat_template_kwargs` and `fold_system` shape every chat."""
        self._tokenizer, self._data = tokenizer, data or DataConfig()
        self._chats = Chats(tokenizer, self._data)
        self.template = self._chats.template
        self._leading = leading_ids(tokenizer)
        self.bos_id: int | None = self._leading[0] if self._leading else tokenizer.bos_token_id
        self.has_template = bool(tokenizer.chat_template)

    def encode(self, source: Source, examples: Iterable[tuple[Place, Example]], tally: Tally) -> Iterator[Encoded]:
        batch: list[_Pending] = []
        size = 0
        for place, example in examples:
            notes: set[str] = set()
            try:
                batch.append(self._render(place, example, notes))
            except RowError as error:
                source.reject(place, error, tally)
                batch.append(_Pending(place, example, []))
                continue
            for note in sorted(notes):
                tally.add(note, place)
            size += sum(len(each.text) + len(each.context) for each in batch[-1].rendered)
            if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
                yield from self._tokenize(batch, tally)
                batch, size = [], 0
        yield from self._tokenize(batch, tally)

    def prompt_ids(self, prompt: Text, arguments: Mapping[str, Any] | None = None) -> list[int]:
        """What the model is given before it answers, exactly as in training. Raises RowError."""
        if isinstance(prompt, str):
            return self._plain_ids(prompt)
        chat = self._chats.prepared(prompt, [], arguments or {})
        return self._chat_ids(
            self._chats.renderer.prompt(chat.prompt, chat.arguments, continues=is_continued(prompt)).text
        )

    def answered_ids(self, prompt: Text, answer: Text) -> list[int]:
        """A prompt with its answer and one terminator, as a reward model was trained to read them."""
        if isinstance(prompt, str) or isinstance(answer, str):
            ids = own = self._plain_ids(f"{prompt}{answer}")
        else:
            chat = self._chats.prepared(prompt, [answer], {}, continues=is_continued(prompt))
            texts = self._chats.renderer.finished(chat.prompt + chat.answers[0], {})
            try:
                context, ids = map(self._chat_ids, texts)
            # A vocabulary of whole words cannot spell a control token, and a sample that holds one still needs a score.
            except RowError:
                context, ids = (self._chat_ids(self._chats.literals.restored(text)) for text in texts)
            own = ids[shared_length(context, ids) :]
        return (
            ids if self._is_terminated(own, is_chat=isinstance(prompt, list)) else [*ids, self._tokenizer.eos_token_id]
        )

    def tool_result_ids(self, results: list[Turn], arguments: Mapping[str, Any] | None = None) -> list[int]:
        """What the model is given between the token that ends its tool call and its next answer. Raises RowError."""
        chat = self._chats.prepared(results, [], arguments or {})
        # Alone, the text would be tokenized as the start of a document.
        stop = self.template.call_end or self.template.stops[0]
        return self._chats.literals.ids(stop + self._chats.renderer.after_call(chat.prompt, chat.arguments))[1:]

    def row_arguments(self, extras: Mapping[str, Any]) -> dict[str, Any]:
        """The template arguments of the row whose columns a prompt's group holds."""
        columns = next((source.columns for source in self._data.sources if source.columns), {})
        values = {}
        for role in ("prompt", "question", "tools", "chat_template_kwargs"):
            names = [columns[role]] if role in columns else [*NAMES[role], *["input"] * (role == "question")]
            values[role] = next((extras[key] for name in names if name and (key := plain_name(name)) in extras), None)
        return template_arguments(
            unwrapped({role: cell for role, cell in values.items() if isinstance(cell, str | list | dict)})
        )

    def _plain_ids(self, text: str) -> list[int]:
        bare = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return self._one_bos(self._leading + bare)

    def _chat_ids(self, text: str) -> list[int]:
        return self._one_bos(self._chats.literals.ids(text))

    def _render(self, place: Place, example: Example, notes: set[str]) -> _Pending:
        typed = example.answers
        example = replace(example, answers=[*map(self._without_stops, typed)])
        if flaw := example.flaw:
            notes.add(f"Dropped {{rows}}: {flaw}")
            return _Pending(place, example, [])
        if self._data.history == "per_turn" and example.form == "pairs":
            example, typed = replace(example, form="completions", answers=example.answers[:1]), typed[:1]
        if example.answers != typed:
            notes.add("Took the stop token typed at the end of an answer as its one terminator, in {rows}")
        if isinstance(prompt := example.prompt, str):
            context = "" if self._data.train_on_prompts else prompt
            rendered = [Rendered(f"{prompt}{answer}", context) for answer in example.answers]
            if any(self._chats.literals.pattern.search(each.text) for each in rendered):
                notes.add(
                    "Read the control tokens in the plain text of {rows} as tokens, as in text rendered beforehand"
                )
            return _Pending(place, example, rendered or ([Rendered(prompt, prompt)] if prompt else []))
        rendered, has_literals = self._chats.render(example, notes)
        return _Pending(place, example, rendered, [*map(self._with_literals, rendered)] if has_literals else None)

    def _without_stops(self, answer: Text) -> Text:
        if isinstance(answer, list):
            return self._chats.without_stops(answer)
        # Text that was templated beforehand keeps the one terminator that it came with.
        bare = self.template.without_stops(answer)
        ending = answer[len(bare) :].lstrip()
        stops = self.template.stops if ending and bare.strip() else ()
        return bare + next((stop for stop in stops if ending.startswith(stop)), "")

    def _with_literals(self, each: Rendered) -> _Sequence:
        """This way of tokenizing gives no offsets, so each span's edge is found from the text before it."""
        ids, trained = self._chat_ids(each.text), None

        def position(text: str) -> int:
            return shared_length(self._chat_ids(text), ids)

        if each.spans is not None:
            trained = [False] * len(ids)
            for start, end in each.spans:
                low, high = position(each.text[:start]), position(each.text[:end])
                trained[low:high] = [True] * (high - low)
        return _Sequence(ids, position(each.context), trained, each.context)

    def _tokenize(self, batch: list[_Pending], tally: Tally) -> Iterator[Encoded]:
        every = [each for row in batch if row.sequences is None for each in row.rendered]
        pieces = {id(each): self._pieces(each) for each in every}
        texts = list(dict.fromkeys(chain.from_iterable(pieces.values())))
        output = self._tokenizer(texts or [""], add_special_tokens=False, return_attention_mask=False, verbose=False)
        index, tokens = {text: i for i, text in enumerate(texts)}, output["input_ids"]

        def sequence(each: Rendered, leading: list[int]) -> _Sequence:
            shared, *own = pieces[id(each)]
            head = tokens[index[shared]] if shared else []  # some tokenizers make a token of the empty text
            context, rest = (tokens[index[piece]] for piece in own)
            ids, trained = self._one_bos(leading + head + rest), None
            if each.spans is not None:
                if output.encodings is None:
                    raise Refusal("Chats of several turns need a tokenizer with a tokenizer.json. Convert this one.")
                trained = _overlaps(output.encodings[index[each.text]].offsets, each.spans)[len(rest) - len(ids) :]
            return _Sequence(ids, shared_length(self._one_bos(leading + head + context), ids), trained, each.context)

        for row in batch:
            example, encoded = row.example, Encoded(row.place, row.example.key, row.example.form)
            leading = self._leading if isinstance(example.prompt, str) else []
            sequences = row.sequences or [sequence(each, leading) for each in row.rendered]
            if not sequences:
                yield encoded
            elif example.form == "prompts":
                yield replace(encoded, group=Group(sequences[0].ids, []), extras=example.extras)
            elif grouped := (self._turns if self._data.history == "per_turn" else self._group)(example, sequences):
                yield replace(encoded, group=grouped[0], leads=grouped[1], extras=example.extras)
            else:
                tally.add("Dropped {rows} whose tokens leave nothing to learn", row.place)
                yield encoded

    @cached_property
    def _cuts(self) -> Cuts:
        return Cuts(self._tokenizer, self.template.frame)

    def _pieces(self, each: Rendered) -> tuple[str, str, str]:
        """A start that the context and the text share, and the rest of each. Spans need the offsets of a whole text."""
        cut = self._cuts.shared(each.context, each.text) if each.spans is None else 0
        return each.text[:cut], each.context[cut:], each.text[cut:]

    def _one_bos(self, ids: list[int]) -> list[int]:
        start = 0
        while ids[start : start + 2] == [self.bos_id, self.bos_id]:
            start += 1
        return ids[start:] if start else ids

    def _turns(self, example: Example, sequences: list[_Sequence]) -> tuple[Group, list[int]] | None:
        rows = [grouped[0] for sequence in sequences if (grouped := self._group(example, [sequence]))]
        whole = [row.completions[0].after(row.prompt_ids) for row in rows]
        return (Group([], whole), [len(row.prompt_ids) for row in rows]) if rows else None

    def _group(self, example: Example, sequences: list[_Sequence]) -> tuple[Group, list[int]] | None:
        first, last = sequences[0], sequences[-1]
        # A token that merges across the prompt's end belongs to the answer. The very first has no context.
        starts = [0 if example.form == "text" else max(each.start, 1) for each in sequences]
        boundary = min(*starts, shared_length(first.ids, last.ids))
        # Otherwise the template laid out the prompt itself differently for the two sides.
        is_one_prompt = first.context.startswith(last.context) or last.context.startswith(first.context)
        completions = []
        for each, start in zip(sequences, starts, strict=True):
            own = [True] * (len(each.ids) - start) if each.trained is None else each.trained[start:]
            if not any(own):
                return None
            tail, mask = each.ids[boundary:], [is_one_prompt] * (start - boundary) + own
            end = len(mask) - mask[::-1].index(True)
            own_start = end - mask[:end][::-1].index(False) if False in mask[:end] else 0
            if self._is_terminated(tail[own_start:end], is_chat=isinstance(example.prompt, list)):
                tail, mask = tail[:end], mask[:end]
            else:
                tail, mask = [*tail, self._tokenizer.eos_token_id], [*mask, True]
            completions.append(Completion(tail, example.label, None if all(mask) else mask))
        if (not boundary and example.form != "text") or (len(sequences) == 2 and first.ids == last.ids):
            return None
        if boundary + len(completions[0].ids) < 2:
            return None
        extras = {} if example.margin is None else {"margin": example.margin}
        return Group(first.ids[:boundary], completions, extras), [start - boundary for start in starts]

    def _is_terminated(self, ids: list[int], *, is_chat: bool) -> bool:
        """`ids` are those of the last answer."""
        template = self.template
        if not ids or ids[-1] in template.stop_ids or not is_chat:
            return bool(ids) and ids[-1] in template.stop_ids
        # After its stop token a template may add a line break, or other control tokens.
        return not template.closes_by_opening and (
            any(token in template.stop_ids for token in ids[-7:])
            or self._tokenizer.convert_ids_to_tokens(ids[-1]) in template.control_tokens
        )


def _overlaps(offsets: list[tuple[int, int]], spans: list[Span]) -> list[bool]:
    """For each token, whether any of its characters lies in a span."""
    mask, current = [], 0
    for start, end in offsets:
        # Tokenizers that trim white space from offsets give a lone space no width, at the position after it.
        start = min(start, end - 1)
        while current < len(spans) and spans[current][1] <= start:
            current += 1
        mask.append(current < len(spans) and end > spans[current][0])
    return mask
