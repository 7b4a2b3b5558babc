"""The one place where a base model is loaded: for training, as a reference, as a reward, to generate or to export."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft.utils.integrations import gather_params_ctx
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, BitsAndBytesConfig, FineGrainedFP8Config, GPTQConfig, Mxfp4Config
from transformers.integrations import unset_hf_deepspeed_config

from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.config.sections.adapter import AdapterConfig
from runner.core.errors import Refusal
from runner.models.adapters.stored import StoredAdapter
from runner.models.base.architecture import foreign_parts, lacks_towers, model_class, text_parts
from runner.models.base.dequantizing import dequantized_state, round_like
from runner.models.base.files import DEQUANTIZED, PACKED_FORMATS, own_code_hint, read_model_config, stored_quantization
from runner.models.base.layers import is_inside
from runner.models.base.quantizer import LoadQuantized
from runner.models.start import Start

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NOISE_ATTRIBUTES = ("dropout", "jitter_noise", "layerdrop")
CPU, META = torch.device("cpu"), torch.device("meta")


def compute_dtype(config: RunConfig) -> torch.dtype:
    return DTYPES[config.hardware.compute_dtype]


@dataclass(frozen=True)
class ModelSpec:
    """All that decides which model `load_base` returns."""

    start: Start
    dtype: torch.dtype  # of the weights that are not quantized
    scalar_head: bool = False
    quantization: Any = None  # one of transformers' quantization configs
    attention: str | None = None  # None: transformers' choice, unless that would drop a feature
    trust_remote_code: bool = False
    keep_dropout: bool = False
    seed: int = 0  # of a new scalar head
    towers: bool = False  # whether a multimodal model comes with its vision and audio towers
    legacy_layers: bool = False
    dense: bool = False  # whether a model that is stored in 4 or 8 bits is dequantized


def training_spec(config: RunConfig, start: Start, attention: str | None = None) -> ModelSpec:
    adapter, dtype = config.adapter, compute_dtype(config)
    # ZeRO-3 shards tensors of the compute dtype only.
    storage = DTYPES.get(adapter.quant_storage, dtype if config.hardware.strategy == "zero3" else torch.uint8)
    return ModelSpec(
        start,
        # Trained weights stay in fp32, where a small update does not round away. Frozen ones need not.
        torch.float32 if adapter.trains_base else dtype,
        config.rl_method.scalar_head,
        quantization_config(adapter, dtype, torch.uint8 if adapter.quant_storage == "uint8" else storage),
        attention,
        config.model.trust_remote_code,
        config.model.keep_dropout,
        config.train.seed,
        legacy_layers=adapter.legacy_layers,
        dense=adapter.trains_base,
    )


def quantization_config(
    adapter: AdapterConfig, dtype: torch.dtype, storage: torch.dtype = torch.uint8
) -> BitsAndBytesConfig | GPTQConfig | None:
    """`dtype` is that of the products, and `storage` the one that holds a 4-bit weight's bytes."""
    if adapter.needs_gptq_base:
        return GPTQConfig(bits=4, backend="auto_trainable")  # all but the backend comes from the checkpoint
    if adapter.is_4bit:
        settings = LoadQuantized(
            adapter.full_modules,
            load_in_4bit=True,
            bnb_4bit_quant_type=adapter.base_quantization,
            bnb_4bit_use_double_quant=adapter.double_quant,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage=storage,
        )
    elif adapter.base_quantization == "int8":
        settings = LoadQuantized(adapter.full_modules, load_in_8bit=True, llm_int8_threshold=adapter.int8_threshold)
    else:
        return None
    return settings.plain() if adapter.legacy_layers else settings


def load_base(
    spec: ModelSpec, device: torch.device | None, plugins: Plugins | None = None, tokenizer: Any = None
) -> Any:
    """The causal language model or the sequence classifier, as the plugins leave it, without its adapter.

    A classifier that will score text needs the `tokenizer`, to agree with it on padding.
    """
    model, missing = _from_pretrained(spec, device)
    if lacking := sorted(key for key in missing if not (spec.scalar_head and key.startswith("score."))):
        raise Refusal(
            f"{spec.start.base} lacks {len(lacking)} of the model's weights, such as {lacking[0]}, which would start "
            "random. Set model.path to a complete causal language model."
        )
    model.loaded_as = spec
    model.has_new_head = bool(missing)  # the files lack the scalar head, so it starts random
    if lacks_towers(model):
        log.debug("Not loaded, and so reported as unexpected: %s.", ", ".join(foreign_parts(model)))
    if missing:
        _initialise_scalar_head(model, spec.seed)
    if not spec.keep_dropout:
        remove_dropout(model)
    steady_quantized_layers(model)
    if plugins:
        plugins.model_loaded(model)
    if spec.start.quantized_as and device != META:
        round_like(model, _quantized_twin(spec, spec.start.quantized_as, device, plugins))
    if spec.scalar_head and tokenizer is not None:
        settle_padding(model, tokenizer)
    return model


def _quantized_twin(spec: ModelSpec, run: RunConfig, device: torch.device | None, plugins: Plugins | None) -> Any:
    """Return the same base, quantized as `run` had it."""
    dtype = compute_dtype(run)
    start = replace(spec.start, quantized_as=None)
    twin = replace(spec, start=start, dtype=dtype, quantization=quantization_config(run.adapter, dtype), dense=False)
    return load_base(twin, device, plugins)


def _from_pretrained(spec: ModelSpec, device: torch.device | None) -> tuple[Any, list[str]]:
    """With the names of the weights that the files lack."""
    base, revision = spec.start.base, spec.start.revision
    stored = read_model_config(base, revision)
    method, quantization = stored_quantization(stored), spec.quantization
    options: dict[str, Any] = {"num_labels": 1} if spec.scalar_head else {}
    if spec.attention or stored.get("attn_logit_softcapping"):  # transformers' SDPA ignores the cap
        options["attn_implementation"] = spec.attention or "eager"
    if method in DEQUANTIZED:
        quantization = Mxfp4Config(dequantize=True) if method == "mxfp4" else FineGrainedFP8Config(dequantize=True)
    elif method and isinstance(quantization, LoadQuantized):
        quantization = quantization.plain()
    dequantizes = spec.dense and method in PACKED_FORMATS
    if dequantizes and method == "gptq":
        quantization = quantization_config(AdapterConfig(name="gptq_lora"), spec.dtype)  # layers that can unpack
    if quantization:
        options["quantization_config"] = quantization
    if method and method not in DEQUANTIZED and device == META:
        device = CPU  # stored scales cannot be parsed without their data; the files are only mapped
    # transformers runs one quantizer at a time, so the dequantized weights wait in the host's memory for the second.
    quantizes_again = method in DEQUANTIZED and spec.quantization is not None
    first_device = CPU if quantizes_again and device != META else device
    common = {"dtype": spec.dtype, "use_kernels": False}  # the kernels would be code from the hub, in place of ours
    try:
        config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=spec.trust_remote_code)
        kind = model_class(
            config,
            scalar_head=spec.scalar_head,
            own_code=spec.trust_remote_code,
            towers=spec.towers,
            legacy=spec.legacy_layers,
        )
        model, report = kind.from_pretrained(
            base,
            revision=revision,
            trust_remote_code=spec.trust_remote_code,
            device_map=first_device and {"": first_device},
            output_loading_info=True,
            **common,
            **options,
        )
        if quantizes_again:
            second = common | {"quantization_config": spec.quantization}
            model = _rebuilt(model, model.config, model.state_dict(), device, second)
        elif dequantizes:
            model = _rebuilt(model, *dequantized_state(model), device, common)
    except SafetensorError as error:
        raise Refusal(
            f"The weights of {base} are damaged or cut short ({error}). Copy or download them again."
        ) from error
    except (OSError, ValueError, ImportError) as error:
        hint = "" if spec.trust_remote_code else own_code_hint(base, revision)
        raise Refusal(f"Cannot load {base}: {error}{hint}") from error
    if device == META:
        _describe_4bit_weights(model)
    return model, list(report["missing_keys"])


def _rebuilt(
    first: Any, config: Any, state: dict[str, Any], device: torch.device | None, options: dict[str, Any]
) -> Any:
    """Return a model of the same class and origin as `first`, loaded from `state`."""
    model = type(first).from_pretrained(
        None,
        config=config,
        state_dict=state,
        generation_config=getattr(first, "generation_config", None),
        device_map=device and {"": device},
        **options,
    )
    model.name_or_path = model.config.name_or_path = first.name_or_path
    return model


def with_towers(model: Any) -> Any:
    """A model without an adapter as the whole checkpoint: its own text modules, between the towers from the files.

    An adapter that the model was loaded with has been merged into it, and its part for the towers is merged here.
    """
    if not lacks_towers(model):
        return model
    unset_hf_deepspeed_config()  # or ZeRO-3 would wait for the other processes to load it too
    stored = replace(model.loaded_as, dtype="auto", towers=True, quantization=None)  # in that dtype, files are mapped
    whole, missing = _from_pretrained(stored, CPU)
    towers = foreign_parts(whole)
    if lacking := [name for name in missing if is_inside(name, towers)]:
        log.warning("%s lacks %d of its towers' weights, so those are saved random.", stored.start.base, len(lacking))
    for name in towers:
        whole.get_submodule(name).to(model.dtype)
    start = stored.start
    if start.adapter and getattr(model, "tower_weights", None):
        StoredAdapter(start.adapter, whole, strict=start.strict).merge_into_towers(whole)
    for name in text_parts(model):
        whole.set_submodule(name, model.get_submodule(name))
    whole.config, whole.loaded_as = model.config, model.loaded_as
    if model.can_generate():
        whole.generation_config = model.generation_config
    return whole


def plain_model(model: Any) -> Any:
    """Without PEFT's wrapper. The adapter's layers are inside it all the same."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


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
        text_config.pad_token_id = unused[0] if unused else tokenizer.eos_token_id
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(text_config.pad_token_id)
    return text_config.pad_token_id
