"""`train.batch_tokens`: a step's size given in tokens, as trainers that pack to a fixed length count it."""

from itertools import chain, islice
from typing import Any

from runner.config.schema import RunConfig
from runner.data.prepare import PreparedData, prepare

STREAM_SAMPLE = 1000  # rows


def with_batch_tokens(config: RunConfig, tokenizer: Any, data: PreparedData) -> PreparedData:
    """Sets `train.batch_size` to the rows that hold that many tokens on average. Returns the data in such steps."""
    if data.train_tokens and data.train_rows:
        mean = data.train_tokens / data.train_rows
    else:
        lengths = [row.tokens for row in islice(chain.from_iterable(data.batches()), STREAM_SAMPLE)]
        mean = sum(lengths) / len(lengths)
    config.train.batch_size = max(round((config.train.batch_tokens or 0) / mean), 1)
    return prepare(config, tokenizer)
