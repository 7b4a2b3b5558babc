"""Examples to token ids, whatever the method and the length limit."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

from runner.config.sections.data import DataConfig
from runner.core.errors import RowError
from runner.core.group import Completion, Group, RowKind
from runner.core.prompt import Prompt
from runner.core.row import shared_length
from runner.data.layouts.detection import NAMES
from runner.data.layouts.examples import Example, Text, is_continued, template_arguments, unwrapped
from runner.data.layouts.turns import Turn
from runner.data.records import Place, Tally, plain_name
from runner.data.sources import Source
from runner.data.trees import OwnTurn
from runner.rendering.chats import Chats, Renderings
from runner.rendering.cuts import Cuts
from runner.rendering.render import Rendered
from runner.rendering.tokenizer import leading_ids
from runner.rendering.tokenizing import BATCH_CHARACTERS, MarkedText, in_windows, prefix_of, tokenize_all

_BATCH_ROWS = 1024
# How many tokens at the end of a text may change when more text follows.
_UNSETTLED_TOKENS = 64


@dataclass(frozen=True)
class Encoded:
    """A row in its richest form. Without a `group` it is not used, but its key still counts in the split.

    With `data.history=per_turn` a chat's group is empty, and it has only `turns`.
    """

    place: Place
    key: int
    form: RowKind
    group: Group | None = None
    # Per completion, its first tokens that would be prompt were it not for the group's other completions.
    leads: list[int] = field(default_factory=list)
    extras: bytes = b"{}"
    turns: list[OwnTurn] = field(default_factory=list)  # of the first completion, each in its own context
    # Per completion, whether the template left out reasoning of a trained turn because later turns follow.
    loses: list[bool] = field(default_factory=list)


@dataclass(frozen=True)
class _Sequence:
    ids: list[int]
    start: int  # of the answer
    trained: list[bool] | None
    context: str
    context_ids: list[int]
    follows_ids: list[int]  # of `Rendered.follows`


@dataclass(frozen=True)
class _Pending:
    place: Place
    example: Example
    rendered: Renderings = field(default_factory=Renderings)  # none for a row that is not used
    sequences: list[_Sequence] | None = None  # for a row that cannot be tokenized in a batch

    @property
    def texts(self) -> list[Rendered]:
        return self.rendered.whole + self.rendered.turns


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
                batch.append(_Pending(place, example))
                continue
            for note in sorted(notes):
                tally.add(note, place)
            size += sum(len(each.text) + len(each.context) for each in batch[-1].texts)
            if size >= BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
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
        bare = in_windows(
            text, lambda part: self._tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]
        )
        return self._one_bos(self._leading + bare)

    def _chat_ids(self, text: str) -> list[int]:
        return self._one_bos(self._chats.literals.ids(text))

    def _render(self, place: Place, example: Example, notes: set[str]) -> _Pending:
        if self._data.fractional_weights == "error" and example.answers and (fractions := example.fractions):
            key = min(fractions)
            raise RowError(
                f"{key} is {fractions[key]:g}, but a turn is either trained at full weight or not at all. "
                "Write 1 or 0, or have it count as 1 with data.fractional_weights=ignore"
            )
        typed = example.answers
        example = replace(example, answers=[*map(self._without_stops, typed)])
        if flaw := example.flaw:
            notes.add(f"Dropped {{rows}}: {flaw}")
            return _Pending(place, example)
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
            return _Pending(place, example, Renderings(rendered or ([Rendered(prompt, prompt)] if prompt else [])))
        row = _Pending(place, example, self._chats.render(example, notes))
        return replace(row, sequences=[*map(self._with_literals, row.texts)]) if row.rendered.has_literals else row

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
        every = self._chats.literals.ids(each.text)
        ids, context_ids, trained = self._one_bos(every), self._chat_ids(each.context), None
        if each.spans is not None:
            prefix, positions = prefix_of(each.text, self._chats.literals.ids), {}
            for edge in sorted(chain.from_iterable(each.spans)):
                prefix.grow_to(edge)
                settled = max(len(prefix.ids) - _UNSETTLED_TOKENS, 0)
                positions[edge] = settled + shared_length(prefix.ids[settled:], every[settled : len(prefix.ids)])
            trained = [False] * len(every)
            for start, end in each.spans:
                low, high = positions[start], positions[end]
                trained[low:high] = [True] * (high - low)
            trained = trained[len(every) - len(ids) :]
        follows_ids = self._chat_ids(each.follows) if each.follows else []
        return _Sequence(ids, shared_length(context_ids, ids), trained, each.context, context_ids, follows_ids)

    def _tokenize(self, batch: list[_Pending], tally: Tally) -> Iterator[Encoded]:
        every = [each for row in batch if row.sequences is None for each in row.texts]
        pieces = {id(each): self._pieces(each) for each in every}
        tokens = tokenize_all(self._tokenizer, chain.from_iterable(pieces.values()))

        def sequence(each: Rendered, leading: list[int]) -> _Sequence:
            shared, context, rest, follows = (tokens[piece] for piece in pieces[id(each)])
            # Some tokenizers make a token of the empty text.
            head = leading + shared.ids if pieces[id(each)][0].text else leading
            follows_ids = self._one_bos(follows.ids) if each.follows else []
            ids, context_ids = self._one_bos(head + rest.ids if head else rest.ids), self._one_bos(head + context.ids)
            trained = rest.trained
            if trained is not None and len(ids) < len(rest.ids):  # without a doubled BOS
                trained = trained[len(rest.ids) - len(ids) :]
            return _Sequence(ids, shared_length(context_ids, ids), trained, each.context, context_ids, follows_ids)

        for row in batch:
            leading = self._leading if isinstance(row.example.prompt, str) else []
            yield self._encoded(row, row.sequences or [sequence(each, leading) for each in row.texts], tally)

    def _encoded(self, row: _Pending, sequences: list[_Sequence], tally: Tally) -> Encoded:
        example, unused = row.example, Encoded(row.place, row.example.key, row.example.form)
        if not sequences:
            return unused
        if example.form == "prompts":
            return replace(unused, group=Group(Prompt(sequences[0].ids), []), extras=example.extras)
        whole = sequences[: len(row.rendered.whole)]
        turns = self._turns(example, sequences[len(whole) :])
        if whole and (grouped := self._group(example, whole)):
            group, leads = grouped
        elif turns and not whole:
            group, leads = Group(Prompt([]), []), []
        else:
            tally.add("Dropped {rows} whose tokens leave nothing to learn", row.place)
            return unused
        return replace(unused, group=group, leads=leads, extras=example.extras, turns=turns, loses=row.rendered.loses)

    @cached_property
    def _cuts(self) -> Cuts:
        return Cuts(self._tokenizer, self.template.frame)

    def _pieces(self, each: Rendered) -> tuple[MarkedText, ...]:
        """Return a start that the context and the text share, the rest of each, and the context that it follows.

        Spans need the offsets of a whole text.
        """
        cut = self._cuts.shared(each.context, each.text) if each.spans is None else 0
        rest = MarkedText(each.text[cut:], None if each.spans is None else tuple(each.spans))
        return MarkedText(each.text[:cut]), MarkedText(each.context[cut:]), rest, MarkedText(each.follows)

    def _one_bos(self, ids: list[int]) -> list[int]:
        start = 0
        while ids[start : start + 2] == [self.bos_id, self.bos_id]:
            start += 1
        return ids[start:] if start else ids

    def _turns(self, example: Example, sequences: list[_Sequence]) -> list[OwnTurn]:
        """Put together the turns' contexts, of which each sequence holds only the end."""
        turns: list[OwnTurn] = []
        context: list[int] = []
        kept = 0  # how many tokens of the latest turn's prompt still open the context
        for each in sequences:
            shared = shared_length(each.follows_ids, each.context_ids)
            # A sequence may start within a token, so its own are right only from where the two contexts part.
            seam = len(context) - len(each.follows_ids) + shared
            context[seam:] = each.context_ids[shared:]
            kept = min(kept, seam)
            if grouped := self._group(example, [each]):
                own = grouped[0]
                length = seam + len(own.prompt) - shared
                kept = min(kept, length)
                added = context[kept : min(seam, length)] + own.prompt.ids[shared:]
                turns.append(OwnTurn(kept, added, own.completions[0]))
                kept = length
        return turns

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
                del tail[end:], mask[end:]
            else:
                tail.append(self._tokenizer.eos_token_id)
                mask.append(True)
            completions.append(Completion(tail, example.label, None if all(mask) else mask))
        if (not boundary and example.form != "text") or (len(sequences) == 2 and first.ids == last.ids):
            return None
        if boundary + len(completions[0].ids) < 2:
            return None
        extras = {} if example.margin is None else {"margin": example.margin}
        return Group(Prompt(first.ids[:boundary]), completions, extras), [start - boundary for start in starts]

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
