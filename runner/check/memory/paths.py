"""Counts how often a pack's tokens pass through a mixer, which runs each path of a shared prompt by itself."""

from collections.abc import Iterable
from dataclasses import dataclass

from runner.config.schema import RunConfig
from runner.core.pack import Indices
from runner.methods.online import OnlineMethod
from runner.scoring.mixer_calls import KEPT_PER_TOKEN, MIN_TOKENS_SAVED, plan_calls, repeats_too_much


@dataclass(frozen=True, kw_only=True)
class PathLoad:
    """The tokens in a mixer's calls, as multiples of the tokens in the largest pack."""

    sequence: int  # the tokens of the longest path
    kept: float = 1  # in all calls of a pack that keeps its activations
    largest_call: float = 1  # of such a pack
    largest_recomputed_call: float = 0  # of a pack whose paths repeat too much to be kept
    scan_padding: float = 1  # how many times as long the paths become if they are padded to whole chunks


def assumed_load(config: RunConfig, sequence: int | None = None) -> PathLoad:
    """Return the load of rows that are not known, whose prompts are taken to be much longer than their completions."""
    method = config.rl_method
    paths = 1
    if config.engine.name == "packed":
        if isinstance(method, OnlineMethod):
            paths = min(method.num_generations, KEPT_PER_TOKEN)
        elif method.row_kind == "pairs" or method.has_statistic:
            paths = 2
    return PathLoad(sequence=sequence or config.data.max_length, kept=paths, largest_call=paths)


def counted_load(config: RunConfig, forests: Iterable[Indices], sequence: int, chunk: int) -> PathLoad:
    """Return the load of the packs whose `end`s are `forests`, for a scan that works in chunks of `chunk` tokens."""
    one_call = config.hardware.strategy == "zero3"
    tokens = kept = largest_call = largest_recomputed_call = 0
    unpadded = padded = 0
    for end in forests:
        calls = plan_calls(end, MIN_TOKENS_SAVED[config.hardware.device], one_call=one_call)
        sizes = [call.paths.size for call in calls]
        unpadded += sum(sizes)
        padded += sum(paths * (length + -length % chunk) for paths, length in (call.paths.shape for call in calls))
        tokens = max(tokens, len(end))
        if repeats_too_much(calls, len(end)) and not one_call:
            largest_recomputed_call = max(largest_recomputed_call, *sizes)
        else:
            kept = max(kept, sum(sizes))
            largest_call = max(largest_call, *sizes)
    return PathLoad(
        sequence=sequence,
        kept=kept / tokens,
        largest_call=largest_call / tokens,
        largest_recomputed_call=largest_recomputed_call / tokens,
        scan_padding=padded / unpadded,
    )
