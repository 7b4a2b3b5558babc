"""Writes the policy's LoRA adapter in the form that vLLM loads.

peft's own files would not do. vLLM knows layers by their names in the checkpoint, which transformers may have changed.
It also tells the experts' two projections apart by their order alone, and needs both. And it takes the factors of
Phi-3's and GLM-4's joint projections only part by part.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import Embedding, LoraLayer, ParamWrapper
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from runner.core.errors import Refusal
from runner.models.adapters.attaching import TRAINED
from runner.models.adapters.names import PREFIX
from runner.models.experts.stacks import has_inputs_first, stack_names
from runner.rollout.vllm.server import LoraSupport
from runner.specs.rollout import VLLM_LORA_RANKS

# vLLM takes one adapter for all experts of these as it is. For other models that needs a flag.
FUSED_EXPERTS_BY_DEFAULT = (
    "Gemma4ForCausalLM",
    "Gemma4ForConditionalGeneration",
    "Gemma4UnifiedForConditionalGeneration",
    "GptOssForCausalLM",
    "InternS1ProForConditionalGeneration",
    "Qwen3OmniMoeForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)
# These have joint projections, such as `gate_up_proj`, which vLLM knows by their parts. Each has the model class that
# vLLM must be told to use, if any. Its own for Phi-3 has no LoRA on `qkv_proj`, and Mistral's has the same layers.
SPLIT_ARCHITECTURES = {"Glm4ForCausalLM": None, "Phi3ForCausalLM": "MistralForCausalLM"}
JOINT_PROJECTIONS = ("self_attn.qkv_proj", "mlp.gate_up_proj")
EXPERTS = "experts"  # the kind of every layer of the routed experts
PROBED_LAYERS = 4  # of each kind. Factors for all experts of a large model would take gigabytes

# The factors A [..., rank, inputs] and B [..., outputs, rank] of one layer. B includes the scaling.
Factors = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class AdaptedLayer:
    """One module, or one stacked weight of a mixture's experts, that has LoRA factors."""

    name: str  # of the module, in the model without an adapter
    wrapper: Any  # peft's layer around it
    parameters: tuple[str, str]  # the names of its two factors in the model with the adapter

    @property
    def stack(self) -> str | None:
        """Return the name of the experts' stacked weight that is adapted, or None for any other layer."""
        if isinstance(self.wrapper, ParamWrapper) and stack_names(self.wrapper.get_base_layer()):
            return str(self.wrapper.parameter_name)
        return None

    @property
    def kind(self) -> str:
        """Return the name that the layer shares with those in the other blocks, such as `self_attn.q_proj`."""
        if EXPERTS in self.name.split("."):
            return EXPERTS
        in_block = re.search(r"\.\d+\.(.+)", self.name)
        if in_block:
            return in_block[1]
        return self.name.rpartition(".")[2]

    def factors(self, weights: Mapping[str, Tensor]) -> Factors:
        """Return the layer's factors among the model's `weights`. Those of a stack have the experts on a first axis."""
        a, b = (weights[name].detach() for name in self.parameters)
        b = b * self.wrapper.scaling[TRAINED]
        if self.stack is None:
            return a, b
        count = self.wrapper.num_experts
        a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
        experts = self.wrapper.get_base_layer()
        if has_inputs_first(experts) and not hasattr(experts, "is_transposed"):
            return b.mT, a.mT  # peft has taken the stack to have its outputs first
        return a, b

    def random_weights(self, generator: torch.Generator, scale: float) -> dict[str, Tensor]:
        """Return random values for the layer's two parameters, which add about `scale` times the size of its input."""
        wrapper = self.wrapper
        rank = wrapper.r[TRAINED]
        rows = rank * getattr(wrapper, "num_experts", 1)
        a = torch.randn(rows, wrapper.in_features, generator=generator)
        if not isinstance(wrapper, Embedding):  # which reads one column, and sums none
            a *= wrapper.in_features**-0.5
        b = torch.randn(wrapper.out_features, rows, generator=generator) * rank**-0.5
        return dict(zip(self.parameters, (a, b * (scale / wrapper.scaling[TRAINED])), strict=True))


class AdapterWriter:
    """Writes the adapter of a PEFT model for vLLM. Making one refuses an adapter that is more than LoRA factors."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.base = model.get_base_model()
        self.dtype = dtype
        self.layers = _adapted_layers(model)
        self.rank = max(layer.wrapper.r[TRAINED] for layer in self.layers)
        if self.rank > VLLM_LORA_RANKS[-1]:
            raise Refusal(
                f"The adapter has a layer of rank {self.rank}, and vLLM takes up to {VLLM_LORA_RANKS[-1]}. "
                "Set rollout.backend=native."
            )
        stacks = [layer for layer in self.layers if layer.stack]
        architecture = next(iter(self.base.config.architectures or ()), "")
        self.can_split_experts = bool(stacks) and architecture not in FUSED_EXPERTS_BY_DEFAULT
        # Whether all experts share two pairs of tensors, which load fast, instead of each having its own. vLLM has that
        # form only for experts with a gate.
        self.fuses_experts = any("gate_up_proj" in stack_names(layer.wrapper.get_base_layer()) for layer in stacks)

        has_joint_projections = any(kind in JOINT_PROJECTIONS for kind in self.kinds)
        self.splits_projections = has_joint_projections and architecture in SPLIT_ARCHITECTURES
        self.served_as = SPLIT_ARCHITECTURES[architecture] if self.splits_projections else None

    @property
    def kinds(self) -> list[str]:
        """Return the kinds of layers that are adapted."""
        return list(dict.fromkeys(layer.kind for layer in self.layers))

    @property
    def needs(self) -> LoraSupport:
        """Return what a server has to be started with to load this adapter."""
        return LoraSupport(
            rank=self.rank,
            mixed_expert_formats=self.fuses_experts and self.can_split_experts,
            embeddings=any(isinstance(layer.wrapper, Embedding) or layer.kind == "lm_head" for layer in self.layers),
            architecture=self.served_as,
        )

    def write_probe(self, kind: str, scale: float, folder: Path) -> None:
        """Write an adapter with random factors on the first layers of one kind, and none on the others."""
        layers = [layer for layer in self.layers if layer.kind == kind]
        names = list(dict.fromkeys(layer.name for layer in layers))  # a block's two stacks of experts share one
        generator = torch.Generator().manual_seed(0)
        weights: dict[str, Tensor] = {}
        for layer in layers:
            if layer.name in names[:PROBED_LAYERS]:
                weights |= layer.random_weights(generator, scale)
        self.write(weights, folder)

    def write(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        """Write the adapter whose factors are among `weights`, which are named as the PEFT model's parameters."""
        tensors: dict[str, Tensor] = {}
        stacks: dict[str, dict[str, Factors]] = {}
        for layer in self.layers:
            if layer.parameters[0] not in weights:
                continue
            a, b = (factor.to("cpu", self.dtype) for factor in layer.factors(weights))
            if layer.stack:
                stacks.setdefault(layer.name, {})[layer.stack] = (a, b)
            elif isinstance(layer.wrapper, Embedding):
                tensors |= {f"{layer.name}.lora_embedding_A": a, f"{layer.name}.lora_embedding_B": b}
            elif self.splits_projections and layer.kind in JOINT_PROJECTIONS:
                tensors |= self._split_tensors(layer.name, (a, b))
            else:
                tensors |= _named(layer.name, (a, b))
        for name, factors in stacks.items():
            tensors |= self._expert_tensors(name, factors)

        # safetensors refuses views of one tensor.
        stored = {
            PREFIX + name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in revert_weight_conversion(self.base, tensors).items()
        }
        # Each layer's scaling is already in its B, and vLLM reads each layer's rank from its shape.
        settings = {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.rank, "target_modules": self.kinds}
        folder.mkdir(parents=True)
        save_file(stored, folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
        (folder / CONFIG_NAME).write_text(json.dumps(settings), encoding="utf-8")

    def _split_tensors(self, name: str, factors: Factors) -> dict[str, Tensor]:
        """Return the tensors of a joint projection's parts. Each has the whole of A, and its own rows of B."""
        a, b = factors
        parent, _, projection = name.rpartition(".")
        shares = {"gate_proj": 1, "up_proj": 1}
        if projection == "qkv_proj":
            heads, key_value_heads = self.base.config.num_attention_heads, self.base.config.num_key_value_heads
            shares = {"q_proj": heads, "k_proj": key_value_heads, "v_proj": key_value_heads}
        share_rows = len(b) // sum(shares.values())
        tensors: dict[str, Tensor] = {}
        for part, rows in zip(shares, b.split([share * share_rows for share in shares.values()]), strict=True):
            tensors |= _named(f"{parent}.{part}", (a, rows))
        return tensors

    def _expert_tensors(self, name: str, factors: dict[str, Factors]) -> dict[str, Tensor]:
        """Return the tensors of one block's experts, given the factors of one or both of their stacks."""
        experts = self.base.get_submodule(name).get_base_layer()
        up_name, down_name = stack_names(experts)
        is_gated = up_name == "gate_up_proj"
        up, down = _both_projections(factors.get(up_name), factors.get(down_name), is_gated)
        if self.fuses_experts:
            return _named(f"{name}.base_layer", _fused(up)) | _named(name, _fused(down))

        projections = {"up_proj": up, "down_proj": down}
        if is_gated:
            gate_b, up_b = up[1].chunk(2, dim=1)
            projections |= {"gate_proj": (up[0], gate_b), "up_proj": (up[0], up_b)}
        stored_as = self._stored_projection_names(name)
        tensors: dict[str, Tensor] = {}
        for projection, (a, b) in projections.items():
            for index in range(len(a)):
                tensors |= _named(f"{name}.{index}.{stored_as.get(projection, projection)}", (a[index], b[index]))
        return tensors

    def _stored_projection_names(self, name: str) -> dict[str, str]:
        """Return the checkpoint's names for the projections of the experts `name`, where they differ from the usual."""
        stored = revert_weight_conversion(self.base, {f"{name}.down_proj": torch.empty(1, 1, 1, device="meta")})
        if any(key.endswith(".w2.weight") for key in stored):
            return {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
        return {}


def _adapted_layers(model: Any) -> list[AdaptedLayer]:
    """Return the layers of the trained adapter. Refuse it if it trains anything else, which vLLM would not get."""
    layers = []
    for name, module in model.named_modules():
        if not isinstance(module, LoraLayer) or TRAINED not in module.r:
            continue
        plain_name = name.removeprefix(PREFIX).replace(".base_layer", "")
        if isinstance(module, Embedding):
            parameters = (f"{name}.lora_embedding_A.{TRAINED}", f"{name}.lora_embedding_B.{TRAINED}")
        elif isinstance(module.lora_A[TRAINED], nn.Linear):
            parameters = (f"{name}.lora_A.{TRAINED}.weight", f"{name}.lora_B.{TRAINED}.weight")
        else:
            continue  # a convolution, which is refused below
        layers.append(AdaptedLayer(plain_name, module, parameters))

    sent = {name for layer in layers for name in layer.parameters}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name not in sent:
            raise Refusal(
                "vLLM takes plain LoRA on linear layers, experts and embeddings, and this run also trains "
                f"{name.removeprefix(PREFIX)}. Set rollout.backend=native."
            )
    return layers


def _named(module: str, factors: Factors) -> dict[str, Tensor]:
    """Return a linear layer's factors under their names in an adapter's file."""
    return {f"{module}.lora_A.weight": factors[0], f"{module}.lora_B.weight": factors[1]}


def _fused(factors: Factors) -> Factors:
    """Return the factors of a stack as [experts * rank, inputs] and [outputs, rank * experts]."""
    a, b = factors
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def _both_projections(up: Factors | None, down: Factors | None, is_gated: bool) -> tuple[Factors, Factors]:
    """Return the factors of the experts' up and down projections, with zeros for one that is not adapted."""
    parts = 2 if is_gated else 1
    if up is None:
        assert down is not None
        (count, rank, inner), hidden = down[0].shape, down[1].shape[1]
        up = (down[0].new_zeros(count, rank, hidden), down[0].new_zeros(count, parts * inner, rank))
    if down is None:
        (count, rank, hidden), inner = up[0].shape, up[1].shape[1] // parts
        down = (up[0].new_zeros(count, rank, inner), up[0].new_zeros(count, hidden, rank))
    return up, down
