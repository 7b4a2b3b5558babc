"""What cached data and streams have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.core.group import Group, RowKind
from runner.data.encode import Encoded, Encoder
from runner.data.fit import Fitter
from runner.data.records import Tally
from runner.data.sources import Source
from runner.rendering.renderer import Renderer
from runner.rendering.tokenizer import tokenizer_identity
from runner.specs.from_config import rendering_spec


class PreparedData(ABC):
    """A run's rows. The counts that are None are not known on a stream."""

    _pipeline: "Pipeline"
    eval: Sequence[Group]
    longest_row: int  # the largest `Group.tokens`; on a stream, a bound
    longest_sequence: int  # a prompt with one completion
    fingerprint: str  # of what is trained on, wherever it lies
    train_rows: int | None = None
    steps_per_epoch: int | None = None
    train_tokens: int | None = None
    label_counts: tuple[int, int] | None = None  # desirable, undesirable

    @abstractmethod
    def batches(self, start_step: int = 0) -> Iterator[list[Group]]:
        """The rows of each step after the first `start_step`, epoch after epoch without end."""

    def has_fingerprint(self, stored: object) -> bool:
        """True if a run that stored this fingerprint trained on this data."""
        return stored == self.fingerprint

    @property
    def stream_marks(self) -> dict[str, str]:
        """Return a mark of each file of a stream, whose fingerprint sees only their sizes and their ends."""
        return {}

    def starts_with_chat(self) -> bool:
        """True if the first source's prompts go into the chat template."""
        examples = self._pipeline.sources[0].examples(self._pipeline.encoder.has_template, Tally())
        return next((isinstance(example.prompt, list) for _, example in examples if example.prompt), True)

    def share_reading(self, rank: int, size: int, gather: Callable[[Any], list[Any]]) -> None:  # noqa: B027
        """From now on these processes draw the same batches at the same time, and a stream divides its work."""

    def save_position(self, batches: int, folder: Path) -> None:  # noqa: B027
        """Where a stream stood after that many batches, which must be among the last few drawn."""

    def load_position(self, folder: Path) -> None:  # noqa: B027
        """Lets a stream start at a saved position, instead of reading up to it."""

    @abstractmethod
    def rows(self) -> Iterator[Group]:
        """Every kept row once, the held-out ones too, in file order."""

    @property
    @abstractmethod
    def notes(self) -> list[str]:
        """Sentences on what was read, kept, dropped and cut."""


class Pipeline:
    """The stages from files to a method's rows. `sources` ends with the evaluation source, if there is one."""

    def __init__(self, config: RunConfig, tokenizer: Any, kind: RowKind | None) -> None:
        self.config, self.data, self.kind = config, config.data, kind
        if kind != "completions":  # as when the held-out rows are read, which are the same for every method
            history = "final" if self.data.history == "per_turn" else self.data.history
            self.data = replace(self.data, history=history, train_on_prompts=False)
        renderer = Renderer(tokenizer, rendering_spec(self.data))
        self.encoder = Encoder(renderer, refuses_fractional_weights=self.data.fractional_weights == "error")
        self.tokenizer_identity = tokenizer_identity(tokenizer)
        self.fitter = Fitter(self.data, kind or "pairs", config.rl_method.reserved_tokens, self.encoder.bos_id)
        self.train_sources = [Source(spec, self.data, kind, max_rows=self.data.max_rows) for spec in self.data.sources]
        self.eval_source = Source(spec, self.data, kind) if (spec := self.data.eval_source) else None
        if self.eval_source and self.data.eval_path not in (None, self.data.path):
            self.eval_source.encoding_key = "data.eval_encoding"  # data.encoding would garble the training files
        self.sources = self.train_sources + ([self.eval_source] if self.eval_source else [])
        weights = [spec.weight or 1.0 for spec in self.data.sources]
        self.weights = weights if any(spec.weight is not None for spec in self.data.sources) else None
        if unused := [key for key in self.data.chat_template_kwargs if not renderer.template_mentions(key)]:
            raise Refusal(
                f"data.chat_template_kwargs sets {unused[0]}, which "
                f"{'the chat template does not read' if self.encoder.has_template else 'needs a chat template'}. "
                "Remove it, or choose another model.chat_template."
            )
        for key, is_set in (("encoding", self.data.encoding), ("text_unit", self.data.text_unit != "line")):
            if is_set and all(source.ignored_keys[key] for source in self.sources):
                raise Refusal(f"data.{key} applies to none of the files of {self.sources[0].name}. Remove it.")

    @property
    def settings(self) -> list[object]:
        """All beside the sources' content that decides the rows."""
        split = [self.eval_source is not None, self.data.eval_fraction, self.data.max_eval_rows]
        return [self.tokenizer_identity, self.fitter.settings, split]

    def no_rows(self, name: str, notes: Sequence[str]) -> Refusal:
        return Refusal("\n  ".join([f"No training row is left of {name}.", *(notes or ["It has no rows."])]))


def is_second_side(row: Encoded, group: Group) -> bool:
    """Whether the group is the rejected half of a pair that was taken apart."""
    return row.form == "pairs" and group.completions[0].label is False if group.completions else False
