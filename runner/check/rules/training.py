"""Rules on batches, packs, evaluation, the reference and DPO's choice of loss."""

import math
from collections.abc import Iterator
from importlib.util import find_spec

from runner.check.rules.base import Fact, rule
from runner.check.rules.values import without_effect
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.config.storage import changed_keys
from runner.core.installation import extra_command
from runner.methods.base import Method
from runner.methods.dpo import DPO
from runner.methods.dpo_losses import BY_MICRO_BATCH, SMOOTHED
from runner.methods.lists import smallest_pack


@rule("reentrant-qlora", needs=Fact.PROCESSES)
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


@rule("retain-without-text")
def retain_without_text(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A `retain` key is set for a reward model, which generates no text."""
    if config.rl_method.scalar_head:
        for name in changed_keys(config.retain, "path", "weight", "limit"):
            key = f"retain.{name}"
            yield Problem(f"{key} is about a model's answers, and a reward model writes none.", f"remove {key}", key)


@rule("batch-below-processes", needs=Fact.PROCESSES | Fact.BATCH_SIZE)
def batch_below_processes(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.batch_size` is smaller than the number of data-parallel processes."""
    processes = config.hardware.data_parallel_size
    if config.train.batch_size < processes:
        yield Problem(
            f"train.batch_size={config.train.batch_size} counts rows over all processes, so some of the {processes} "
            "would have none.",
            f"train.batch_size={processes}",
        )


@rule("one-row-statistic", needs=Fact.BATCH_SIZE, warns=True)
def one_row_statistic(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """KTO has a batch size of 1. It needs another row's completion to estimate its KL term."""
    if config.rl_method.has_statistic and config.train.batch_size == 1:
        yield Problem("With one row a step there is no mismatched completion, and the KL is 0.", "train.batch_size=8")


@rule("no-evaluation-data")
def no_evaluation_data(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.eval_every` or `train.evals_per_epoch` is set, but the run has no validation rows."""
    if not config.data.evaluates:
        yield from _check_no_evaluations(config)


@rule("no-evaluation-data", needs=Fact.DATA)
def no_evaluation_rows(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Rows were to be held out, and the data has none to spare."""
    if config.data.evaluates and facts.eval_rows == 0:
        yield from _check_no_evaluations(config)


def _check_no_evaluations(config: RunConfig) -> Iterator[Problem]:
    """Yield a problem for each key that asks for evaluations, in a run that has no rows for them."""
    for key, off in (("eval_every", "0"), ("evals_per_epoch", "null")):
        value = getattr(config.train, key)
        if value:
            yield Problem(
                f"train.{key}={value} asks for evaluation, and there are no rows to evaluate on.",
                f"data.eval_fraction=0.1, data.eval_path=FILE or train.{key}={off}",
            )


@rule("cadence")
def cadence(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """An evaluation or save interval is invalid: it is set by two keys, it is set per epoch for streamed
    data, or it is neither a fraction nor a whole number of steps.
    """
    train = config.train
    for every, per_epoch in (("eval_every", "evals_per_epoch"), ("save_every", "saves_per_epoch")):
        value = getattr(train, every)
        if 1 < value < math.inf and value != int(value):
            yield Problem(
                f"train.{every}={value} is neither a fraction nor a count of steps.", f"train.{every}={int(value)}"
            )
        if getattr(train, per_epoch) is None:
            continue
        yield from without_effect("train.", train, [every], f"beside train.{per_epoch}", f"train.{per_epoch}=null")
        if config.data.streaming:
            yield Problem(
                f"A stream has no epochs for train.{per_epoch} to divide.", f"train.{per_epoch}=null train.{every}=0.25"
            )


@rule("best-without-evaluations")
def best_without_evaluations(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.keep_best` or `train.patience` is set, but the run does not evaluate during training."""
    train = config.train
    if not (train.eval_every or train.evals_per_epoch):
        why = "without evaluations during the run"
        yield from without_effect("train.", train, ["keep_best", "patience"], why, "train.eval_every=0.1")


@rule("optimizer-settings")
def optimizer_settings(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.betas` is not two numbers, or a key is set that the chosen optimizer or schedule does not use."""
    train = config.train
    if len(train.betas) != 2:
        yield Problem(f"Adam has two betas, and train.betas has {len(train.betas)}.", "train.betas=[0.9,0.999]")
    if train.optimizer == "sgd":
        yield from without_effect("train.", train, ["betas", "eps"], "with SGD", "train.optimizer=adamw")
    if train.schedule == "constant":
        yield from without_effect("train.", train, ["min_lr_ratio"], "on a constant schedule", "train.schedule=cosine")
    if train.schedule != "wsd":
        yield from without_effect("train.", train, ["decay"], f"on a {train.schedule} schedule", "train.schedule=wsd")
    if not config.adapter.is_lora:
        yield from without_effect("train.", train, ["lora_plus_ratio"], "without LoRA", "adapter=lora")
    if train.max_loss is None:
        yield from without_effect("train.", train, ["max_loss_patience"], "without a limit", "train.max_loss")


@rule("optimizer-missing", needs=Fact.MACHINE)
def optimizer_missing(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """At launch, torchao is not installed, and the run needs it for a 4-bit optimizer or an 8-bit one under FSDP."""
    if facts.machine and config.uses_torchao_optimizer and find_spec("torchao") is None:
        yield Problem(
            f"train.optimizer={config.train.optimizer} needs torchao here, which is not installed.",
            extra_command("torchao"),
        )


@rule("tf32", needs=Fact.DEVICE | Fact.DTYPES)
def tf32(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.tf32` is set, but the run is not in fp32 or its GPU is older than Ampere."""
    hardware = config.hardware
    if not (config.train.tf32 and hardware.dtypes):
        return
    if hardware.device == "cpu" or "bf16" not in hardware.dtypes:
        yield Problem("TF32 needs an Ampere GPU or a later one.", "train.tf32=false", "train.tf32")
    elif hardware.compute_dtype != "fp32":
        why = f"in {hardware.compute_dtype}"
        yield from without_effect("train.", config.train, ["tf32"], why, "hardware.dtype=fp32")


def shrinks_packs_by_default(config: RunConfig) -> bool:
    """True if a run that does not set `train.shrink_packs` goes on in smaller packs after running out of memory.

    One process keeps a size that the user chose. Several do not, as their job may have waited long for its GPUs.
    """
    if _why_packs_are_fixed(config):
        return False
    return config.hardware.world_size > 1 or (config.train.pack_tokens == "auto" and config.engine.name == "packed")


def _why_packs_are_fixed(config: RunConfig) -> str | None:
    """Return why `train.shrink_packs` would change the run's result, or None if it would not."""
    adapter = config.adapter
    model = config.model
    if config.engine.name == "trl" and _depends_on_micro_batch(config.rl_method):
        return "TRL takes a part of this loss over one micro-batch, so the result depends on their size"
    if model.keep_dropout or adapter.dropout or model.router_aux_loss_coef or adapter.int8_threshold:
        return "with dropout, a router's loss or adapter.int8_threshold, the result depends on their size"
    return None


def _depends_on_micro_batch(method: Method) -> bool:
    """True if TRL's loss is no sum over rows: it has KTO's KL, an NLL term over tokens, or sorted pairs."""
    if isinstance(method, DPO):
        return any(method.weights().get(name) for name in ("sft", *BY_MICRO_BATCH))
    return method.has_statistic or method.trl_trainer == "ORPO" or bool(getattr(method, "cpo_alpha", 0))


@rule("shrink-packs")
def shrink_packs(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.shrink_packs` is set for a run whose result depends on the pack size, such as a run with dropout."""
    reason = _why_packs_are_fixed(config)
    if config.train.shrink_packs and reason:
        yield Problem(f"Packs cannot shrink in this run: {reason}.", "train.shrink_packs=null", "train.shrink_packs")


@rule("pack-too-small", needs=Fact.DATA)
def pack_too_small(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.pack_tokens` cannot hold the data's longest row, or one pair of a list of answers."""
    budget, longest = config.train.pack_tokens, facts.longest_row
    if longest is not None and facts.longest_sequence is not None:
        longest = smallest_pack(config.rl_method, longest, facts.longest_sequence)
    if isinstance(budget, int) and longest is not None and budget < longest:
        yield Problem(
            f"train.pack_tokens={budget} is too small: this data needs {longest} tokens in one pack, "
            "because only a list of answers can be split.",
            f"train.pack_tokens={longest}, train.pack_tokens=auto or a smaller data.max_length",
        )


@rule("engine-attention")
def engine_attention(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The engine does not support `model.attention`, or `flex` is used on a CPU or with dropout."""
    attention = config.model.attention
    engine = config.engine.name
    if attention in ("flash", "eager") and engine == "packed":
        yield Problem(
            f"model.attention={attention} cannot express shared prompts.", "model.attention=auto or engine=trl"
        )
    elif attention == "flex" and engine == "trl":
        yield Problem("model.attention=flex is the packed engine's.", "model.attention=auto or engine=packed")
    elif attention == "flex" and config.model.keep_dropout:
        yield Problem("FlexAttention has no dropout.", "model.attention=auto or model.keep_dropout=false")


@rule("engine-attention", needs=Fact.DEVICE)
def flex_on_cpu(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """FlexAttention is asked of the packed engine on a CPU."""
    if config.model.attention == "flex" and config.engine.name != "trl" and config.hardware.device == "cpu":
        yield Problem("FlexAttention has no backward pass on a CPU.", "model.attention=auto")


@rule("paged-on-cpu", needs=Fact.DEVICE)
def paged_on_cpu(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A paged optimizer is chosen for a run on a CPU. Paging moves state between a GPU and the host."""
    optimizer = config.train.optimizer
    if optimizer.startswith("paged_") and config.hardware.device == "cpu":
        yield Problem(
            f"train.optimizer={optimizer} pages GPU memory, and this run has no GPU.",
            f"train.optimizer={optimizer.removeprefix('paged_')}",
        )


@rule("dpo-loss")
def dpo_loss(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """DPO's `loss_type` conflicts with `loss_weights`, `label_smoothing`, `discopop_tau` or the engine."""
    method = config.rl_method
    if not isinstance(method, DPO):
        return
    names = method.loss_types
    weights = method.loss_weights
    if not names or not all(isinstance(name, str) for name in names):
        yield Problem(f"rl_method.loss_type={method.loss_type} names no loss.", "rl_method.loss_type=sigmoid")
        return
    if weights is not None and (len(weights) != len(names) or not any(weights)):
        yield Problem(
            f"rl_method.loss_weights needs one weight for each of the {len(names)} losses, and not all 0.",
            f"rl_method.loss_weights=[{','.join('1' * len(names))}]",
        )
    if "exo_pair" in names and not method.label_smoothing:
        yield Problem("exo_pair is infinite without label smoothing.", "rl_method.label_smoothing=0.001")
    why = f"with rl_method.loss_type={method.loss_type}"
    if not set(names) & set(SMOOTHED):
        yield from without_effect("rl_method.", method, ["label_smoothing"], why, "rl_method.loss_type=robust")
    if "discopop" not in names:
        yield from without_effect("rl_method.", method, ["discopop_tau"], why, "rl_method.loss_type=discopop")
    if config.engine.name == "trl":
        return
    for name in set(names) & set(BY_MICRO_BATCH):
        yield Problem(
            f"{name} sorts the pairs of a micro-batch, so its value would depend on how a step is packed.",
            "engine=trl, or another rl_method.loss_type",
        )
