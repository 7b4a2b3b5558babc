"""Describes a run's data: where its rows come from, and how they are read, split, cut and ordered."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from runner.core.group import RowKind
from runner.specs.frozen import FrozenMap
from runner.specs.rendering import RenderingSpec

# What becomes of a row that is longer than the limit.
#   drop_few: it is left out, but a source that would lose more than `MAX_OVERLONG_SHARE` of its rows is refused.
#   drop:     it is left out.
#   truncate: it is cut.
#   error:    the run is refused.
OverlongPolicy = Literal["drop_few", "drop", "truncate", "error"]

# Which pairs a list of answers gives: all that do not tie, or only the best answer against the worst.
PairPolicy = Literal["all", "best_worst"]
# Which repeated rows are left out: none, identical ones, or also those that are nearly the same.
DedupePolicy = Literal["none", "exact", "near"]


@dataclass(frozen=True, kw_only=True)
class TextSpec:
    """How the bytes of a JSON, CSV or text file become text, and how a text file is divided into rows."""

    encoding: str | None = None  # None: the form of Unicode that the file's first bytes declare
    # The key that an error offers for naming the encoding. None: the user has no such key for these files.
    encoding_key: str | None = "data.encoding"
    # Chooses the encoding from a file's first bytes where none is named. Only some stored runs have one.
    guess_encoding: Callable[[bytes], str] | None = None
    unit: str = "line"  # line, paragraph or file: one row of a text file


@dataclass(frozen=True, kw_only=True)
class SourceSpec:
    """The files or the hub data set that one path names, and how their rows are read."""

    # Which rows.
    path: str
    hub_config: str | None = None
    revision: str | None = None  # of a hub data set
    split: str | None = None  # perhaps with a slice, as in train[:2%]; None: train
    max_rows: int | None = None  # only so many from the start
    weight: float | None = None  # its share of a mix; None: the share that its size gives it

    # How they are read.
    streaming: bool = False
    text: TextSpec = TextSpec()
    skip_bad_rows: bool = False
    transform: str | None = None  # the user's function, from a row as read to any number of rows
    is_trusted: bool = field(default=True, compare=False)  # whether the user lets `transform` run

    # What their cells mean.
    dataset_info: FrozenMap = field(default_factory=FrozenMap)  # LLaMA-Factory's description of the rows, if any
    columns: FrozenMap = field(default_factory=FrozenMap)  # role -> column, or None if the role has no column
    as_chat: bool | None = None  # whether strings become chat turns; None: by each file's columns
    input_separator: str = "\n\n"  # between a question and its `input`
    separator_is_inherited: bool = False  # it is a trained model's, so rows without an `input` are no mistake
    winner_values: tuple[str, ...] = ()  # what `winner` holds when `first` or `second` is better
    label_values: tuple[str, ...] = ()  # what `label` holds for a good answer and for a bad one
    threshold: float | None = None  # the lowest score that is desirable; None: answers are judged within their prompt
    system: str | None = None  # the system text of the rows that have none
    is_evaluation: bool = False  # it inherits the settings on feedback, for which it may have no use
    reads_providers: bool = True  # False only in stored runs: see `CompatConfig.literal_chats`
    reads_feedback: bool = True  # False only in stored runs: see `CompatConfig.unread_feedback`
    reads_images: bool = True  # False only in stored runs: see `CompatConfig.unread_images`
    reads_class_names: bool = True  # False only in stored runs: see `CompatConfig.unnamed_classes`
    ignores_media: bool = False  # True only in runs of the first release, in which no column made a row malformed

    # Where downloaded and embedded images are copied to. None: the default cache.
    cache_dir: Path | None = field(default=None, compare=False, repr=False)

    @property
    def has_config_keys(self) -> bool:
        """True if config keys say how it is read, so that an error may offer them. A file of `compare` has none."""
        return self.text.encoding_key is not None


@dataclass(frozen=True, kw_only=True)
class SplitSpec:
    """How many rows are held out for evaluation."""

    eval_fraction: float  # of the training sources' prompts, unless there is an evaluation source
    max_eval_rows: int
    by_exact_prompt: bool = False  # True only in stored runs: see `CompatConfig.exact_split`


@dataclass(frozen=True, kw_only=True)
class LengthSpec:
    """The limits on a row's length, in tokens, and what becomes of a row beyond them."""

    max_length: int  # of a prompt with one completion
    max_prompt_length: int | None = None
    reserved_tokens: int = 0  # the part of `max_length` that is kept for what the policy will sample
    overlong: OverlongPolicy = "drop_few"
    overlap: int = 0  # between the windows that a long document is split into


@dataclass(frozen=True, kw_only=True)
class OrderSpec:
    """How training rows are ordered and divided into steps."""

    batch_size: int
    shuffle: bool
    seed: int
    shuffle_buffer: int  # the rows of a stream that are shuffled among each other


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """All that decides which rows each step gets, other than the tokenizer."""

    sources: tuple[SourceSpec, ...]  # of the training rows
    eval_source: SourceSpec | None  # None: rows are held out of `sources`
    has_shared_encoding: bool  # `data.encoding` is set, so some source must hold text

    row_kind: RowKind  # what the method trains on
    pairs: PairPolicy
    dedupe: DedupePolicy
    rendering: RenderingSpec
    refuses_fractional_weights: bool  # otherwise a turn's weight that is neither 0 nor 1 counts as 1
    identity_omits: FrozenMap  # keys of `data`, each with the value at which a source's identity leaves it out

    split: SplitSpec
    lengths: LengthSpec
    order: OrderSpec
    cache_dir: Path

    @property
    def streaming(self) -> bool:
        """True if the rows are read as they are needed, instead of being cached. All sources agree on it."""
        return self.sources[0].streaming

    @property
    def all_sources(self) -> tuple[SourceSpec, ...]:
        """Return the training sources, followed by the evaluation source if there is one."""
        if self.eval_source is None:
            return self.sources
        return (*self.sources, self.eval_source)

    @property
    def evaluates(self) -> bool:
        """True if the run asks for any rows to be held out."""
        return self.eval_source is not None or self.split.eval_fraction > 0

    @property
    def has_transform(self) -> bool:
        """True if the rows of a source come from the user's own function."""
        return any(source.transform for source in self.all_sources)

    @property
    def system(self) -> str | None:
        """Return the system text that training gives to rows without one, or None if the sources differ in that."""
        texts = {source.system for source in self.sources}
        if len(texts) > 1:
            return None
        return texts.pop()

    def with_trust(self, is_trusted: bool) -> "DataSpec":
        """Return the same data, with the transforms of its sources allowed to run or not."""
        eval_source = self.eval_source
        if eval_source is not None:
            eval_source = replace(eval_source, is_trusted=is_trusted)
        sources = tuple(replace(source, is_trusted=is_trusted) for source in self.sources)
        return replace(self, sources=sources, eval_source=eval_source)


@dataclass(frozen=True, kw_only=True)
class RetainSpec:
    """The prompts outside the task, on which forgetting is measured and prevented."""

    source: SourceSpec | None  # None: the built-in prompts, or a base model's own samples
    weight: float  # of the KL from the start on those prompts, in each step's loss
    limit: float | None  # the forgetting that flags a run; None: the default for its kind of start

    # The prompts are tokenized as the run's own are.
    strings_as_chat: bool  # a prompt that is a plain string becomes a user's turn
    rendering: RenderingSpec
    max_length: int
