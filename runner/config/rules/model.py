"""Rules on the model, its adapter and its quantization."""

from collections.abc import Iterator

from runner.config.rules.base import Facts, Problem, rule
from runner.config.schema import RunConfig
from runner.config.storage import changed_keys

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


@rule("quantized-without-adapter")
def quantized_without_adapter(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The base is quantized, by `adapter.quantization` or in its files, and there is no adapter to train."""
    if config.adapter.name != "none":
        return
    if config.adapter.base_quantization != "none":
        yield Problem("Quantized weights cannot be trained directly.", "adapter=qlora or adapter.quantization=none")
    elif (stored := (facts.model or {}).get("quantization_config")) and stored.get("quant_method") != "gptq":
        yield Problem(
            f"{config.model.path} is stored quantized, and quantized weights cannot be trained directly.",
            "adapter=lora, or a model.path that is not quantized",
        )


@rule("quantization-conflict")
def quantization_conflict(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Quantization settings contradict the adapter's name, each other, or the way the model is stored."""
    adapter = config.adapter
    base = adapter.base_quantization
    if (adapter.name == "qlora" and not adapter.is_4bit) or (adapter.name == "lora8bit" and base != "int8"):
        yield Problem(f"adapter={adapter.name} contradicts adapter.quantization={base}.", "adapter.quantization=auto")
    if adapter.double_quant and not adapter.is_4bit:
        yield Problem(
            "Double quantization applies to a 4-bit base only.", "adapter.double_quant=false or adapter=qlora"
        )
    if changed_keys(adapter, "int8_threshold") and base != "int8":
        yield Problem("adapter.int8_threshold applies to an 8-bit base only.", "remove it, or set adapter=lora8bit")
    stored = (facts.model or {}).get("quantization_config")
    if stored and base != "none" and stored.get("quant_method") != "gptq":  # gptq-mismatch speaks of those
        kind = stored.get("quant_method", "bitsandbytes")
        if kind == "bitsandbytes":
            kind = stored.get("bnb_4bit_quant_type", "fp4") if stored.get("load_in_4bit") else "int8"
        if kind != base or (adapter.double_quant and not stored.get("bnb_4bit_use_double_quant")):
            yield Problem(
                f"{config.model.path} is already quantized ({kind}), and cannot be quantized again as {base}.",
                "adapter=lora to train on it as it is, or a model.path that is not quantized",
            )


@rule("no-targets")
def no_targets(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`adapter.targets` is an empty list."""
    if config.adapter.targets == []:
        yield Problem("An adapter on no layer trains nothing.", "adapter.targets=null for all linear layers")


@rule("router-loss-without-experts")
def router_loss_without_experts(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`model.router_aux_loss_coef` is set for a model that is not a mixture of experts."""
    if config.model.router_aux_loss_coef and facts.model and not any(facts.model.get(k) for k in EXPERT_COUNT_KEYS):
        yield Problem(f"{config.model.path} has no experts to balance.", "model.router_aux_loss_coef=0")


@rule("beyond-context", warns=True)
def beyond_context(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A sequence in the data is longer than the context that a model with rotary positions was built for."""
    limit = (facts.model or {}).get("max_position_embeddings")
    if limit and (facts.longest_sequence or 0) > limit and not _has_position_table(facts):
        yield Problem(
            f"The longest sequence has {facts.longest_sequence} tokens, and the model was built for {limit}.",
            f"data.max_length={limit}",
        )


@rule("beyond-position-table")
def beyond_position_table(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A sequence in the data is longer than the model's table of learned positions, as in GPT-2."""
    model = facts.model or {}
    limit = model.get("n_positions") or model.get("max_position_embeddings")
    if limit and (facts.longest_sequence or 0) > limit and _has_position_table(facts):
        yield Problem(
            f"The longest sequence has {facts.longest_sequence} tokens, and the model has {limit} positions.",
            f"data.max_length={limit}",
        )


def _has_position_table(facts: Facts) -> bool:
    model = facts.model or {}
    return "n_positions" in model or model.get("model_type") in ("opt", "gpt_neo", "biogpt")
