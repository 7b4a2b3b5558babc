"""Rules on the features that need an optional package: DeepSpeed, GPTQ, QAT and TensorBoard."""

from collections.abc import Iterator
from importlib.util import find_spec

from runner.check.rules.base import Fact, rule
from runner.check.rules.values import without_effect
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.core.installation import extra_command
from runner.models.base.files import kept_quantization

_QAT_ON_QUANTIZED = Problem(
    "QAT imitates rounding in weights that are not yet rounded, and this base is already quantized.",
    "adapter=none or adapter=lora on a model that is not quantized, or qat.enabled=false",
)


@rule("extra-missing", needs=Fact.MACHINE)
def extra_missing(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """At launch, the optional package for DeepSpeed, GPTQ, QAT or TensorBoard is needed and not installed."""
    if facts.machine is None:
        return
    if config.hardware.strategy in ("zero2", "zero3"):
        yield from _missing_extra("deepspeed", ["deepspeed"])
    if config.qat.enabled:
        yield from _missing_extra("qat", ["torchao"])
    if config.tensorboard:
        yield from _missing_extra("tensorboard", ["tensorboard"])


@rule("extra-missing", needs=Fact.MODEL)
def gptq_extra_missing(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """GPTQ's packages are missing. The check waits for the model, so that nobody installs them for a non-GPTQ model."""
    if facts.machine and config.adapter.needs_gptq_base and kept_quantization(facts.model) == "gptq":
        yield from _missing_extra("gptq", ["gptqmodel", "optimum"])


def _missing_extra(extra: str, packages: list[str]) -> Iterator[Problem]:
    """Yield a problem if any of the packages of this extra is not installed."""
    missing = [name for name in packages if find_spec(name) is None]
    if missing:
        yield Problem(
            f"This run needs {' and '.join(missing)}, which is not installed.",
            extra_command(extra),
        )


@rule("gptq-mismatch")
def gptq_mismatch(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`adapter=gptq_lora` is used on a model that is not GPTQ-quantized, or a GPTQ model is used with another
    adapter or quantized again.
    """
    adapter = config.adapter
    if adapter.needs_gptq_base and adapter.base_quantization != "none":
        yield Problem("A GPTQ model cannot be quantized again.", "adapter.quantization=auto")


@rule("gptq-mismatch", needs=Fact.MODEL)
def gptq_mismatch_with_model(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Only one of the adapter and the model is meant for GPTQ."""
    adapter = config.adapter
    is_gptq = kept_quantization(facts.model) == "gptq"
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
    """Quantization-aware training (QAT) is enabled for a base model that is already quantized."""
    if config.qat.enabled and config.adapter.has_quantized_base:
        yield _QAT_ON_QUANTIZED


@rule("qat-on-quantized", needs=Fact.MODEL)
def qat_on_quantized_model(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """QAT is asked for on a model that is stored quantized."""
    if config.qat.enabled and not config.adapter.has_quantized_base and kept_quantization(facts.model):
        yield _QAT_ON_QUANTIZED


@rule("qat-settings")
def qat_settings(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A `qat` key is set while QAT is off, QAT would start after the last step, or the adapter is DoRA or
    prompt tuning.
    """
    qat = config.qat
    last = config.train.max_steps
    if not qat.enabled:
        keys = ["start_step", "weights", "activations", "group_size"]
        yield from without_effect("qat.", qat, keys, "while QAT is off", "qat.enabled=true")
    elif last is not None and qat.start_step > last:
        yield Problem(f"qat.start_step={qat.start_step} is after the last step, {last}.", "qat.start_step=1")
    elif config.adapter.has_magnitudes or config.adapter.tunes_prompt:
        yield Problem(
            f"adapter={config.adapter.name} is not trained under QAT's rounding.", "adapter=lora or adapter=none"
        )
