"""Rules on FSDP, DeepSpeed and context parallelism."""

from collections.abc import Iterator

from runner.check.rules.base import Fact, rule
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig


@rule("offload-unsharded")
def offload_unsharded(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`hardware.cpu_offload` is set with `hardware.strategy=ddp`. Offloading needs a sharded strategy."""
    if config.hardware.cpu_offload and config.hardware.strategy == "ddp":
        yield Problem("DDP keeps everything on the device.", "hardware.strategy=fsdp or hardware.cpu_offload=false")


@rule("quantization-storage")
def quantization_storage(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`adapter.quant_storage` is set without a 4-bit base model, or to a dtype that the sharded strategy would cast."""
    if config.adapter.quant_storage != "auto" and not config.adapter.is_4bit:
        yield Problem(
            "adapter.quant_storage applies to a 4-bit base only.", "adapter.quant_storage=auto or adapter=qlora"
        )


@rule("quantization-storage", needs=Fact.DTYPES)
def quantization_storage_is_cast(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The sharded strategy would cast the dtype that holds the 4-bit weights."""
    storage = config.adapter.quant_storage
    hardware = config.hardware
    if storage == "auto" or not config.adapter.is_4bit:
        return
    is_left_alone = storage == hardware.compute_dtype or (storage == "uint8" and hardware.strategy != "zero3")
    if hardware.strategy != "ddp" and hardware.dtypes and not is_left_alone:
        yield Problem(
            f"hardware.strategy={hardware.strategy} gathers weights as {hardware.compute_dtype}, which would garble "
            f"4-bit weights stored as {storage}.",
            "adapter.quant_storage=auto",
        )


@rule("unshardable-weights")
def unshardable_weights(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """FSDP or ZeRO-3 is asked to shard 8-bit or GPTQ weights."""
    if config.adapter.base_quantization == "int8":
        yield from _check_weights_unsharded(config, "8-bit")
    elif config.adapter.needs_gptq_base:
        yield from _check_weights_unsharded(config, "GPTQ")


@rule("unshardable-weights", needs=Fact.MODEL)
def unshardable_stored_weights(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """FSDP or ZeRO-3 is asked to shard a model that is stored in 8 bits."""
    if config.adapter.base_quantization == "int8" or config.adapter.needs_gptq_base:
        return
    stored = (facts.model or {}).get("quantization_config") or {}
    if stored.get("load_in_8bit"):
        yield from _check_weights_unsharded(config, "8-bit")


def _check_weights_unsharded(config: RunConfig, kind: str) -> Iterator[Problem]:
    """Yield a problem if the strategy shards weights, which layers of this `kind` do not allow."""
    strategy = config.hardware.strategy
    if strategy in ("fsdp", "zero3"):
        yield Problem(
            f"{kind} layers keep their weights outside the parameters that "
            f"hardware.strategy={strategy} shards and gathers.",
            "adapter=qlora, hardware.strategy=zero2 or hardware.strategy=ddp",
        )


@rule("unshardable-optimizer")
def unshardable_optimizer(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A paged optimizer is combined with a sharded strategy, or DeepSpeed with a low-bit optimizer or Muon."""
    strategy = config.hardware.strategy
    optimizer = config.train.optimizer
    if strategy != "ddp" and optimizer.startswith("paged_"):
        yield Problem(
            f"train.optimizer={optimizer} keeps its state in pages of whole weights, which cannot be sharded.",
            "train.optimizer=adamw, with hardware.cpu_offload=true if memory is short",
        )
    elif strategy.startswith("zero") and optimizer not in ("adamw", "sgd"):
        yield Problem(
            f"train.optimizer={optimizer} works on each weight by itself, and DeepSpeed joins them into flat slices.",
            "hardware.strategy=fsdp or train.optimizer=adamw",
        )


@rule("context-parallel", needs=Fact.PROCESSES)
def context_parallel(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`hardware.context_parallel` does not divide the number of processes, or is combined with the router loss."""
    hardware = config.hardware
    size = hardware.context_parallel
    if size > 1 and hardware.processes is not None and hardware.world_size % size:
        divisor = max(n for n in range(1, size + 1) if hardware.world_size % n == 0)
        yield Problem(
            f"hardware.context_parallel={size} does not divide the {hardware.world_size} processes into groups.",
            f"hardware.context_parallel={divisor}",
        )


@rule("context-parallel")
def context_parallel_with_router_loss(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Context parallelism is combined with the router loss of a mixture of experts."""
    if config.hardware.context_parallel > 1 and config.model.router_aux_loss_coef:
        yield Problem(
            "The experts' balancing loss needs a whole pack on one process.",
            "model.router_aux_loss_coef=0 or hardware.context_parallel=1",
        )
