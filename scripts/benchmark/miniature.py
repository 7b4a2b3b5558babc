"""A narrow copy of a model, on which a step's FLOPs are counted in a fraction of the time.

If every width and the adapter's rank are divided by the same number, each product in a layer shrinks by its square.
The head and attention shrink by known factors too, so the count scales back exactly. The weights are random.
"""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from runner.config.schema import RunConfig
from scripts.benchmark.flops import Flops
from scripts.benchmark.workload import Workload, by_key

# A layer of these models is four projections for attention and three for a gated MLP.
PLAIN_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# Other keys, such as `adapter.targets` or a reward model's, may add products that would not shrink with the rest.
HARMLESS_KEYS = ("model", "model.path", "adapter", "adapter.r", "rl_method.teacher")
HARMLESS_PREFIXES = ("data.", "train.", "hardware", "kernels.", "rl_method.num_", "rl_method.max_", "rl_method.beta")
MIN_HEAD_WIDTH = 8
MIN_VOCABULARY = 8192  # with fewer tokens, random completions would often stop early


@dataclass(frozen=True)
class Shape:
    """The sizes that decide what a token costs in a Llama with LoRA on every projection."""

    hidden: int
    intermediate: int
    query_width: int  # of all heads together
    key_width: int
    rank: int
    layers: int
    vocabulary: int

    @property
    def layer_weights(self) -> int:
        """The weights of all layers' projections and their adapters."""
        outer_widths = 2 * self.query_width + 2 * self.key_width + 3 * self.intermediate
        return self.layers * (self.hidden * outer_widths + self.rank * (7 * self.hidden + outer_widths))


LLAMA_8B = Shape(4096, 14336, query_width=4096, key_width=1024, rank=16, layers=32, vocabulary=128256)


def rescale(flops: Flops, counted_on: Shape, wanted: Shape) -> Flops:
    """Return what the same step costs at another shape.

    It is exact between a model and its miniature. Otherwise the work that the first and last layer skip is taken to be
    the same share of all layers' work, which is near enough between models of similar depth.
    """
    in_layers = flops.products - flops.head - flops.batched
    in_attention = flops.attention + flops.batched  # our sampling attends by batched products
    layers = in_layers * wanted.layer_weights // counted_on.layer_weights
    head = flops.head * wanted.hidden * wanted.vocabulary // (counted_on.hidden * counted_on.vocabulary)
    attention = in_attention * wanted.layers * wanted.query_width // (counted_on.layers * counted_on.query_width)
    return Flops(layers + head, attention, head)


@dataclass(frozen=True)
class Miniature:
    """A saved miniature of a run's model."""

    folder: Path
    shape: Shape
    full_shape: Shape

    def replace_model(self, config: RunConfig) -> None:
        """Make the config train this miniature."""
        config.model.path = str(self.folder)
        config.model.revision = None
        config.adapter.r = self.shape.rank
        method: Any = config.rl_method
        if getattr(method, "teacher", None):
            method.teacher = str(self.folder)


def make_miniature(workload: Workload, config: RunConfig, folder: Path) -> Miniature | None:
    """Save a miniature of the workload's model in `folder`, or return None if its count would not scale back."""
    if not _is_plain_run(workload, config):
        return None
    source = {"pretrained_model_name_or_path": config.model.path, "revision": config.model.revision}
    try:
        full = AutoConfig.from_pretrained(**source, trust_remote_code=False)
    except (OSError, ValueError):  # the run itself says what is wrong with its model
        return None
    if full.model_type not in PLAIN_MODEL_TYPES or hasattr(full, "quantization_config"):
        return None

    full_shape = _shape_of(full, config.adapter.r)
    factor = _shrink_factor(full_shape)
    tokenizer = AutoTokenizer.from_pretrained(**source)
    narrow = deepcopy(full)
    narrow.hidden_size //= factor
    narrow.intermediate_size //= factor
    narrow.num_attention_heads //= full.num_key_value_heads
    narrow.num_key_value_heads = 1
    narrow.head_dim = full_shape.key_width // factor
    narrow.vocab_size = min(full.vocab_size, max(len(tokenizer), MIN_VOCABULARY))

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(narrow, dtype=torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Miniature(folder, _shape_of(narrow, config.adapter.r // factor), full_shape)


def _is_plain_run(workload: Workload, config: RunConfig) -> bool:
    """True if the run trains LoRA on every projection, and computes with no other model."""
    has_harmless_keys = all(
        key in HARMLESS_KEYS or key.startswith(HARMLESS_PREFIXES) for key in by_key(workload.overrides)
    )
    has_one_model = getattr(config.rl_method, "teacher", None) in (None, config.model.path)
    adds_no_tokens = config.model.chat_template is None
    return has_harmless_keys and has_one_model and adds_no_tokens and config.adapter.name in ("lora", "qlora")


def _shape_of(model_config: Any, rank: int) -> Shape:
    """Return the shape of a model with an adapter of this rank."""
    heads = model_config.num_attention_heads
    head_width = getattr(model_config, "head_dim", None) or model_config.hidden_size // heads
    return Shape(
        model_config.hidden_size,
        model_config.intermediate_size,
        query_width=heads * head_width,
        key_width=model_config.num_key_value_heads * head_width,
        rank=rank,
        layers=model_config.num_hidden_layers,
        vocabulary=model_config.vocab_size,
    )


def _shrink_factor(shape: Shape) -> int:
    """Return the largest number that divides the rank and every width, and leaves a head that RoPE can rotate."""
    widths = (shape.rank, shape.hidden, shape.intermediate, shape.key_width // 2)
    for factor in range(shape.key_width // MIN_HEAD_WIDTH, 1, -1):
        if all(width % factor == 0 for width in widths):
            return factor
    return 1
