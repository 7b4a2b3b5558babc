"""Loads the base model, in the dtype and quantization that the run asks for."""

import logging
from typing import Any

import torch
from peft.utils.integrations import gather_params_ctx
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig, GPTQConfig

from runner.config.schema import RunConfig
from runner.errors import Refusal
from runner.models.files import read_model_config
from runner.models.start import Start

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NOISE_ATTRIBUTES = ("dropout", "jitter_noise", "layerdrop")


def compute_dtype(config: RunConfig) -> torch.dtype:
    return DTYPES[config.hardware.compute_dtype]


def weight_dtype(config: RunConfig) -> torch.dtype:
    """Trained weights stay in fp32, where a small update does not round away. Frozen ones need not."""
    return torch.float32 if config.adapter.name == "none" else compute_dtype(config)


def storage_dtype(config: RunConfig) -> torch.dtype:
    """The dtype that holds a 4-bit weight's bytes. ZeRO-3 shards tensors of the compute dtype only."""
    if config.adapter.quant_storage == "auto" and config.hardware.strategy == "zero3":
        return compute_dtype(config)
    return DTYPES.get(config.adapter.quant_storage, torch.uint8)


def quantization_config(config: RunConfig) -> BitsAndBytesConfig | GPTQConfig | None:
    adapter = config.adapter
    if adapter.is_4bit:
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=adapter.base_quantization,
            bnb_4bit_use_double_quant=adapter.double_quant,
            bnb_4bit_compute_dtype=compute_dtype(config),
            bnb_4bit_quant_storage=storage_dtype(config),
        )
    if adapter.name == "gptq_lora":
        return GPTQConfig(bits=4, backend="auto_trainable")  # all but the backend comes from the checkpoint
    if adapter.base_quantization == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=adapter.int8_threshold)
    return None


def load_base(config: RunConfig, start: Start, device: torch.device | None, attention: str | None = None) -> Any:
    """The causal language model, or the sequence classifier for a method with a scalar head."""
    scalar_head = config.rl_method.scalar_head
    options: dict[str, Any] = {"num_labels": 1} if scalar_head else {}
    if quantization := quantization_config(config):
        options["quantization_config"] = quantization
    if device == torch.device("meta") and read_model_config(start.base, start.revision).get("quantization_config"):
        device = torch.device("cpu")  # stored scales cannot be parsed without their data; the files are only mapped
    if attention:
        options["attn_implementation"] = attention
    try:
        model, report = (AutoModelForSequenceClassification if scalar_head else AutoModelForCausalLM).from_pretrained(
            start.base,
            revision=start.revision,
            trust_remote_code=config.model.trust_remote_code,
            dtype=weight_dtype(config),
            device_map=device and {"": device},
            use_kernels=False,  # they would be code from the hub, in place of ours
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, ImportError) as error:
        hint = " Set model.trust_remote_code=true if you trust it." if "trust_remote_code" in str(error) else ""
        raise Refusal(f"Cannot load {start.base}: {error}{hint}") from error
    if missing := sorted(key for key in report["missing_keys"] if not (scalar_head and key.startswith("score."))):
        raise Refusal(
            f"{start.base} lacks {len(missing)} of the model's weights, such as {missing[0]}, which would start "
            "random. Set model.path to a complete causal language model."
        )
    if device == torch.device("meta"):
        _describe_4bit_weights(model)
    if report["missing_keys"]:
        _initialise_scalar_head(model, config.train.seed)
    if not config.model.keep_dropout:
        remove_dropout(model)
    steady_quantized_layers(model)
    return model


def _describe_4bit_weights(model: nn.Module) -> None:
    """bitsandbytes leaves a weight without data unquantized. It needs the shape that it has where it is real."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "quant_storage")]
    for layer in layers:
        from bitsandbytes.functional import quantize_4bit
        from bitsandbytes.nn import Params4bit

        packed, state = quantize_4bit(layer.weight.data, quant_type="nf4", quant_storage=layer.quant_storage)
        layer.weight = Params4bit(packed, False, state, quant_storage=layer.quant_storage, bnb_quantized=True)


def _initialise_scalar_head(model: Any, seed: int) -> None:
    """From the seed alone, however the model was loaded."""
    head, spread = model.score, getattr(model.config.get_text_config(), "initializer_range", 0.02)
    weight = spread * torch.randn(1, head.in_features, generator=torch.Generator().manual_seed(seed))
    with torch.no_grad(), gather_params_ctx(head.weight):
        head.weight.copy_(weight)


def remove_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and any(word in name for word in NOISE_ATTRIBUTES):
                setattr(module, name, 0.0)


def steady_quantized_layers(model: nn.Module) -> None:
    """On a CPU, bitsandbytes' layers compute differently in eval mode, which the reference and evaluation run in.

    A 4-bit one may repack its weight into a form with no backward pass, and an 8-bit one rounds its input too.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        elif type(module).__name__ == "Linear8bitLt":
            module.register_forward_pre_hook(_stay_in_training_mode)


def _stay_in_training_mode(module: nn.Module, inputs: Any) -> None:
    module.train()


def settle_padding(model: Any, tokenizer: Any) -> int:
    """Give a classifier and its tokenizer one padding token: the classifier scores the last token that is not it.

    An adapter reloads on the base's own config. So a padding token named there wins, and otherwise we take one that
    ends no text, which scores the same token as having none.
    """
    text_config = model.config.get_text_config()
    if text_config.pad_token_id is None:
        candidates = [tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id]
        unused = [token for token in candidates if token not in (None, tokenizer.eos_token_id)]
        if not unused:
            log.warning(
                "The end token doubles as padding. After loading this model, set its config.pad_token_id to it."
            )
        text_config.pad_token_id = unused[0] if unused else tokenizer.eos_token_id
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(text_config.pad_token_id)
    return text_config.pad_token_id
