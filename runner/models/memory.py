"""Peak memory per process, estimated from the model's config.json alone."""

import math
from dataclasses import dataclass
from typing import Any

from runner.config.schema import RunConfig

GIB = 2**30
# A CPU gains nothing from long packs; a GPU needs them to keep busy.
PREFERRED_PACK_TOKENS = {"cpu": 1024, "cuda": 16384}


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    key_value: int
    vocabulary: int
    experts: int

    @classmethod
    def of(cls, model: dict[str, Any]) -> "Shape":
        hidden = model.get("hidden_size") or model.get("n_embd") or 1
        heads = model.get("num_attention_heads") or model.get("n_head") or 1
        return cls(
            layers=model.get("num_hidden_layers") or model.get("n_layer") or 1,
            hidden=hidden,
            intermediate=model.get("intermediate_size") or model.get("n_inner") or 4 * hidden,
            key_value=(model.get("num_key_value_heads") or heads) * (model.get("head_dim") or hidden // heads),
            vocabulary=model.get("vocab_size") or 1,
            experts=model.get("num_local_experts") or model.get("num_experts") or 1,
        )

    @property
    def parameters(self) -> int:
        layer = self.hidden * (2 * self.hidden + 2 * self.key_value + 3 * self.intermediate * self.experts)
        return self.layers * layer + 2 * self.vocabulary * self.hidden


def auto_pack_tokens(config: RunConfig, model: dict[str, Any], memory_gib: float, longest_row: int) -> int:
    """The pack size for `train.pack_tokens=auto`."""
    shape, hardware = Shape.of(model), config.hardware
    width = 4 if hardware.compute_dtype == "fp32" else 2
    per_parameter = (20 if config.rl_method.uses_reference else 16) if config.adapter.name == "none" else width
    layer = width * (12 * shape.hidden + 6 * shape.intermediate)
    per_token = 4 * shape.hidden * shape.layers + layer if config.train.gradient_checkpointing else layer * shape.layers
    fitting = int((0.7 * memory_gib * GIB - per_parameter * shape.parameters) / per_token)
    wanted = PREFERRED_PACK_TOKENS[hardware.device]
    if config.rl_method.has_statistic:  # one pack a step spares KTO a second pass over its prompts
        wanted = max(wanted, 2 * longest_row * math.ceil(config.train.batch_size / hardware.data_parallel_size))
    return max(longest_row, min(wanted, fitting))
