"""Rules for the `kernels` section."""

from collections.abc import Iterator

from runner.check.rules.base import rule
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.config.sections.hardware import KERNELS


@rule("kernels-need-packed-engine")
def kernels_need_packed_engine(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A kernel is `on` with `engine=trl`, which runs the model as transformers wrote it."""
    demanded = [key for key in ("all", *KERNELS) if getattr(config.kernels, key) == "on"]
    if demanded and config.engine.name == "trl":
        yield Problem(
            f"kernels.{demanded[0]} is on, but only the packed engine runs the kernels.",
            "engine=packed, or " + " ".join(f"kernels.{key}=auto" for key in demanded),
        )


@rule("fused-lora-needs-lora")
def fused_lora_needs_lora(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`kernels.lora=on` with anything but plain LoRA without dropout on a dense or 4-bit base."""
    adapter = config.adapter
    if config.kernels.mode("lora") != "on":
        return
    if not adapter.is_plain_lora:
        yield Problem(
            "kernels.lora is on, but it covers only plain LoRA on a dense or 4-bit base.",
            "kernels.lora=off, or adapter=lora",
        )
    elif adapter.dropout:
        yield Problem(
            "kernels.lora is on, but adapter dropout gives each projection its own input.",
            "kernels.lora=off, or adapter.dropout=0",
        )
