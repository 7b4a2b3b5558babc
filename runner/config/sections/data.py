"""The `data` and `retain` sections: the rows that a run trains on, and the prompts that measure forgetting."""

from dataclasses import dataclass, replace
from typing import Any

from runner.core.options import option

DEFAULT_STRIDE = 256
DEFAULT_SHUFFLE_BUFFER = 1000
DEFAULT_MAX_EVAL_ROWS = 1000

# What `data.columns` can map a column to.
COLUMN_ROLES = (
    "prompt",
    "question",
    "input",
    "system",
    "history",
    "messages",
    "chosen",
    "rejected",
    "completion",
    "label",
    "margin",
    "text",
    "tools",
    "chat_template_kwargs",
    "first",
    "second",
    "winner",
    "answers",
    "score",
    "rank",
    "group",
    "images",
)


@dataclass(kw_only=True)
class SourceConfig:
    """One entry of `data.mix`. Its keys mean what they mean under `data`."""

    path: str = ""
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    weight: float | None = None  # its share of the rows

    encoding: str | None = None  # None: `data.encoding`
    dataset_info: dict[str, Any] = option(dict)
    columns: dict[str, str | None] = option(dict)
    as_chat: bool | None = None
    input_separator: str = "\n\n"
    winner_values: list[str] = option(list)
    label_values: list[str] = option(list)
    threshold: float | None = None
    transform: str | None = None
    system: str | None = None  # None: `data.system`


@dataclass(kw_only=True)
class DataConfig:
    """The rows that a run trains and evaluates on, and how they become tokens."""

    # Where the training rows come from.
    path: str = "builtin:demo"  # a file, folder, glob, URL or hub data set
    config: str | None = option(None, source=True)  # of a hub data set
    split: str | None = option(None, source=True)  # of a hub data set or a folder; None: train
    revision: str | None = option(None, source=True)  # of a hub data set
    mix: list[SourceConfig] = option(list, source=True)  # in place of `path`
    max_rows: int | None = option(None, at_least=1)  # the first rows of each training source

    # The held-out rows: a source of their own, or else a share of the training rows.
    eval_path: str | None = option(None, source=True)
    eval_split: str | None = option(None, source=True)  # of `eval_path`, or else of `path`
    eval_fraction: float = option(0.1, at_least=0, below=1)
    max_eval_rows: int = option(DEFAULT_MAX_EVAL_ROWS, at_least=1)

    # How files are read.
    encoding: str | None = option(None, source=True)  # None: Unicode
    eval_encoding: str | None = option(None, source=True)  # of the evaluation source; None: `encoding`
    text_unit: str = option("line", choices=("line", "paragraph", "file"), source=True)  # a row of a .txt file
    skip_bad_rows: bool = False  # count the rows that cannot be used, instead of refusing the run
    transform: str | None = option(None, source=True)  # file.py:function, from a row as read to any number of rows

    # What the columns mean.
    dataset_info: dict[str, Any] = option(dict, source=True)  # reads rows as LLaMA-Factory does; `convert` writes it
    columns: dict[str, str | None] = option(dict, source=True)  # role -> column or dotted path; None: no column
    as_chat: bool | None = option(None, source=True)  # whether strings become chat turns; None: by layout
    input_separator: str = option("\n\n", source=True)  # between a question and its `input`
    winner_values: list[str] = option(list, source=True)  # what `winner` holds when `first` or `second` is better
    label_values: list[str] = option(list, source=True)  # what `label` holds for a good answer and for a bad one
    system: str | None = None  # the system text of the rows that have none

    # Which answers are trained on.
    threshold: float | None = option(None, source=True)  # the lowest score that is desirable, for KTO and SFT
    pairs: str = option("all", choices=("all", "best_worst"))  # which pairs a list of answers gives
    dedupe: str = option("none", choices=("none", "exact", "near"))

    # How a chat is rendered, and which of its tokens are trained.
    chat_template_kwargs: dict[str, Any] = option(dict)  # a row's own column wins
    fold_system: bool = False  # system text opens the next user turn, for templates without a system role
    # final: one rendering of a chat. per_turn: one for each answer. auto: one, unless that would lose reasoning.
    history: str = option("auto", choices=("auto", "final", "per_turn"))
    train_on_prompts: bool = False
    mask_answer_prefix: bool = False  # leave out of the loss the tags that the template writes before an answer
    # What becomes of a turn's weight that is neither 0 nor 1. ignore: it counts as 1.
    fractional_weights: str = option("error", choices=("error", "ignore"))

    # Larger images are scaled down. None: the model's processor decides.
    max_pixels: int | None = option(None, at_least=1)

    # Lengths, in tokens.
    max_length: int = option(2048, at_least=2)
    max_prompt_length: int | None = option(None, at_least=1)
    # auto: drop the rows that are too long, unless they are more than 2% of a source.
    overlong: str = option("auto", choices=("auto", "drop", "truncate", "error"))
    stride: int | None = option(None, at_least=0)  # the overlap of a long text's windows; None: DEFAULT_STRIDE

    # The order of the rows.
    shuffle: bool = True
    streaming: bool = False  # read the rows as they are needed, instead of into the cache before training
    shuffle_buffer: int = option(DEFAULT_SHUFFLE_BUFFER, at_least=2)  # the rows of a stream that are shuffled together

    @property
    def evaluates(self) -> bool:
        """True if the run has held-out rows."""
        return self.eval_source is not None or self.eval_fraction > 0

    @property
    def overlap(self) -> int:
        """Return the number of tokens that consecutive windows of a long text share."""
        if self.stride is None:
            return DEFAULT_STRIDE
        return self.stride

    @property
    def sources(self) -> list[SourceConfig]:
        """Return the training sources: those of `mix`, or else the one at `path`."""
        return list(self.mix) or [self._source(self.path, self.config, self.split, self.revision)]

    @property
    def all_sources(self) -> list[SourceConfig]:
        """Return the training sources, followed by the evaluation source if there is one."""
        if self.eval_source is None:
            return self.sources
        return [*self.sources, self.eval_source]

    @property
    def eval_source(self) -> SourceConfig | None:
        """Return the source of the held-out rows, or None if they are split off the training rows."""
        if self.eval_path is None and self.eval_split is None:
            return None
        path = self.eval_path or self.path
        if path == self.path:
            source = self._source(path, self.config, self.eval_split, self.revision)
        else:
            source = self._source(path, None, self.eval_split, None)
        return replace(source, encoding=self.eval_encoding)

    def _source(self, path: str, config: str | None, split: str | None, revision: str | None) -> SourceConfig:
        """Return a `SourceConfig` for this location, with the `data` section's column settings."""
        return SourceConfig(
            path=path,
            config=config,
            split=split,
            revision=revision,
            dataset_info=self.dataset_info,
            columns=self.columns,
            as_chat=self.as_chat,
            input_separator=self.input_separator,
            winner_values=self.winner_values,
            label_values=self.label_values,
            threshold=self.threshold,
            transform=self.transform,
        )


@dataclass(kw_only=True)
class RetainConfig:
    """The prompts on which forgetting is measured, and how much the loss resists it."""

    path: str | None = None  # a file of prompts; None: the built-in ones, or a base model's own samples
    encoding: str | None = None  # of `path`; None: Unicode
    weight: float = option(0.0, at_least=0)  # of the KL from the start on those prompts, in each step's loss
    limit: float | None = option(None, above=0, incidental=True)  # the forgetting that flags a run; None: by the start
