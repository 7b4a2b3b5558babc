"""Rules on batches, packs, evaluation and the reference."""

from collections.abc import Iterator

from runner.config.rules.base import Facts, Problem, rule
from runner.config.schema import RunConfig


@rule("reentrant-qlora")
def reentrant_qlora(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """An RL or preference method with QLoRA uses reentrant checkpointing on more than one process."""
    train = config.train
    if (
        config.rl_method.row_kind not in ("completions", "text")
        and config.adapter.is_4bit
        and train.gradient_checkpointing
        and train.use_reentrant
        and config.hardware.world_size > 1
    ):
        yield Problem(
            f"rl_method={config.rl_method.name} with QLoRA and reentrant gradient checkpointing cannot run on "
            f"{config.hardware.world_size} processes: the nested backward pass makes DDP mark an adapter weight as "
            "ready twice.",
            "train.use_reentrant=false",
        )


@rule("batch-below-processes")
def batch_below_processes(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A step has fewer rows than there are processes to share them."""
    processes = config.hardware.data_parallel_size
    if config.train.batch_size < processes:
        yield Problem(
            f"train.batch_size={config.train.batch_size} counts rows over all processes, so some of the {processes} "
            "would have none.",
            f"train.batch_size={processes}",
        )


@rule("one-row-statistic", warns=True)
def one_row_statistic(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """KTO has one row a step, so no other row's completion to estimate its KL from."""
    if config.rl_method.has_statistic and config.train.batch_size == 1:
        yield Problem("With one row a step there is no mismatched completion, and the KL is 0.", "train.batch_size=8")


@rule("no-evaluation-data")
def no_evaluation_data(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.eval_every` is set, and no rows are held out."""
    if config.train.eval_every and (not config.data.evaluates or facts.eval_rows == 0):
        yield Problem(
            f"train.eval_every={config.train.eval_every} asks for evaluation, and there are no rows to evaluate on.",
            "data.eval_fraction=0.1, data.eval_path=FILE or train.eval_every=0",
        )


@rule("pack-too-small")
def pack_too_small(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.pack_tokens` cannot hold the data's longest row: its prompt and all its completions."""
    budget, longest = config.train.pack_tokens, facts.longest_row
    if isinstance(budget, int) and longest is not None and budget < longest:
        yield Problem(
            f"train.pack_tokens={budget} is too small: a row is never split, and the longest has {longest} tokens.",
            f"train.pack_tokens={longest}, train.pack_tokens=auto or a smaller data.max_length",
        )


@rule("engine-attention")
def engine_attention(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`model.attention` belongs to the other engine, or is `flex` without a GPU."""
    attention, engine = config.model.attention, config.engine.name
    if attention in ("flash", "eager") and engine == "packed":
        yield Problem(
            f"model.attention={attention} cannot express shared prompts.", "model.attention=auto or engine=trl"
        )
    elif attention == "flex" and engine == "trl":
        yield Problem("model.attention=flex is the packed engine's.", "model.attention=auto or engine=packed")
    elif attention == "flex" and config.hardware.device == "cpu":
        yield Problem("FlexAttention has no backward pass on a CPU.", "model.attention=auto")
    elif attention == "flex" and config.model.keep_dropout:
        yield Problem("FlexAttention has no dropout.", "model.attention=auto or model.keep_dropout=false")


@rule("paged-on-cpu")
def paged_on_cpu(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A paged optimizer, which moves state between GPU and host, is asked for on a CPU."""
    optimizer = config.train.optimizer
    if optimizer.startswith("paged_") and config.hardware.device == "cpu":
        yield Problem(
            f"train.optimizer={optimizer} pages GPU memory, and this run has no GPU.",
            f"train.optimizer={optimizer.removeprefix('paged_')}",
        )
