"""Rules on the features that need an optional package: DeepSpeed, GPTQ, QAT and TensorBoard."""

from collections.abc import Iterator
from importlib.util import find_spec

from runner.check.rules.base import rule
from runner.check.rules.values import without_effect
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.models.base.files import kept_quantization


@rule("extra-missing")
def extra_missing(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """At launch, DeepSpeed, GPTQ, QAT or TensorBoard is asked for, and its optional package is not installed."""
    wanted = {
        "deepspeed": (config.hardware.strategy in ("zero2", "zero3"), ["deepspeed"]),
        # Only once the model is known to be GPTQ, so that nobody installs it to be told that it is not.
        "gptq": (
            config.adapter.needs_gptq_base and kept_quantization(facts.model) == "gptq",
            ["gptqmodel", "optimum"],
        ),
        "qat": (config.qat.enabled, ["torchao"]),
        "tensorboard": (config.tensorboard, ["tensorboard"]),
    }
    for extra, (is_wanted, packages) in wanted.items():
        if facts.machine and is_wanted and (missing := [name for name in packages if find_spec(name) is None]):
            yield Problem(
                f"This run needs {' and '.join(missing)}, which is not installed.",
                f'pip install ".[{extra}]" in the Espalier checkout',
            )


@rule("gptq-mismatch")
def gptq_mismatch(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`adapter=gptq_lora` has a model that is not GPTQ-quantized, or a GPTQ model has another adapter."""
    adapter, is_gptq = config.adapter, kept_quantization(facts.model) == "gptq"
    if adapter.needs_gptq_base and adapter.base_quantization != "none":
        yield Problem("A GPTQ model cannot be quantized again.", "adapter.quantization=auto")
    if facts.model and adapter.needs_gptq_base and not is_gptq:
        yield Problem(
            f"adapter=gptq_lora trains on a GPTQ checkpoint, and {config.model.path} is not one.",
            "adapter=qlora to quantize it as it loads, or a GPTQ model.path",
        )
    elif is_gptq and not adapter.needs_gptq_base:
        yield Problem(
            f"{config.model.path} is GPTQ-quantized, and adapter={adapter.name} is not for it.", "adapter=gptq_lora"
        )


@rule("qat-on-quantized")
def qat_on_quantized(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """QAT is asked for on a base that is already quantized."""
    if config.qat.enabled and (config.adapter.has_quantized_base or kept_quantization(facts.model)):
        yield Problem(
            "QAT imitates rounding in weights that are not yet rounded, and this base is already quantized.",
            "adapter=none or adapter=lora on a model that is not quantized, or qat.enabled=false",
        )


@rule("qat-settings")
def qat_settings(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A `qat` key is set while QAT is off, it starts after the last step, or the adapter is neither none nor LoRA."""
    qat, last = config.qat, config.train.max_steps
    if not qat.enabled:
        keys = ["start_step", "weights", "activations", "group_size"]
        yield from without_effect("qat.", qat, keys, "while QAT is off", "qat.enabled=true")
    elif last is not None and qat.start_step > last:
        yield Problem(f"qat.start_step={qat.start_step} is after the last step, {last}.", "qat.start_step=1")
    elif config.adapter.has_magnitudes or config.adapter.tunes_prompt:
        yield Problem(
            f"adapter={config.adapter.name} is not trained under QAT's rounding.", "adapter=lora or adapter=none"
        )
