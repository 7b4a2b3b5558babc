"""Single rows of the embedding and the head: their values at the start, and peft's layers that train them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import check_target_module_exists
from safetensors.torch import load, save
from torch import Tensor, nn

from runner.core.errors import Refusal
from runner.core.overrides import override
from runner.models.subclass import mix_in
from runner.models.vocabulary.embeddings import EMBEDDING, HEAD, Tables, adapter_rows, adapter_tables, table_role


@dataclass(frozen=True, eq=False)
class TokenRows:
    """The base is given these values, so the model with its adapter off is the policy as it starts."""

    size: int  # of the embedding
    ids: list[int]
    values: Tables  # a row for each id; the head's are the embedding's where the base ties them

    def to_bytes(self) -> bytes:
        return save({"size": torch.tensor(self.size), "ids": torch.tensor(self.ids, dtype=torch.long), **self.values})

    @classmethod
    def from_bytes(cls, data: bytes) -> "TokenRows":
        stored = load(data)
        return cls(int(stored.pop("size")), stored.pop("ids").tolist(), stored)

    @torch.no_grad()
    def put_into(self, model: Any) -> None:
        resize(model, self.size)
        for role, layer in _layers(model).items():
            if self.ids and not layer.weight.is_meta:
                layer.weight[self.ids] = self.values.get(role, self.values[EMBEDDING]).to(layer.weight)

    def train_in(self, settings: Any, model: Any) -> None:
        """Gives a LoraConfig its `trainable_token_indices`. A layer that is trained whole needs none."""
        names = {module: name for name, module in model.named_modules()}
        layers = [names[layer] for layer in _layers(model).values()] if self.ids else []
        head = model.get_output_embeddings()
        every = list(dict.fromkeys([*layers, names[head]])) if layers and head is not None else layers
        endings = tuple(f".{name}" for name in settings.modules_to_save or ())
        whole = [name for name in every if f".{name}".endswith(endings)]
        if whole and settings.ensure_weight_tying and len(every) > len(layers):  # one copy serves as both
            whole = every
        for name in (name for name in every if settings.target_modules and check_target_module_exists(settings, name)):
            raise Refusal(
                f"Some tokens need their own rows of {name} trained, which peft cannot do under LoRA on that layer. "
                "Take it out of adapter.targets, or set adapter=none."
            )
        if len(every) > len(layers) and len(whole) == 1:
            raise Refusal(
                f"Some tokens need their own rows trained, and only {whole[0]} of two tied layers is trained whole. "
                f"Set {override('adapter.full_modules', [n.rpartition('.')[2] for n in every])}, or leave it out."
            )
        rows = {name.rpartition(".")[2]: self.ids for name in layers if name not in whole}
        settings.trainable_token_indices = rows or None

    def check_trained(self, model: Any) -> None:
        """For full tuning."""
        if self.ids and not all(layer.weight.requires_grad for layer in _layers(model).values()):
            raise Refusal(
                "Some tokens are new to the model, and adapter.freeze or adapter.unfreeze leaves its embedding or "
                "head frozen. Let those train, or set adapter=lora, which trains single rows."
            )


def _layers(model: Any) -> dict[str, Any]:
    """The embedding, and a language model's head unless it is tied."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return {EMBEDDING: embedding} | ({} if head is None or head.weight is embedding.weight else {HEAD: head})


@torch.no_grad()
def resize(model: Any, size: int) -> None:
    """The caller gives the new rows their values."""
    before = len(model.get_input_embeddings().weight)
    if size == before:
        return
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(size, mean_resizing=False)
    for name, parameter in model.named_parameters():
        if parameter.shape != shapes.get(name, parameter.shape) and not table_role(name.replace(".bias", ".weight")):
            raise Refusal(
                f"This model's vocabulary cannot grow, because {name} has a row for each token too. "
                "Use tokens that it has in reserve, such as <unused0>."
            )
    bias = getattr(model.get_output_embeddings(), "bias", None)
    if bias is not None:  # no adapter holds it, so it has to be what transformers gives it when peft resizes the base
        bias[before:] = bias[:before].float().mean()


def fit_to_adapter(model: Any, settings: Any, folder: Path) -> None:
    """Before peft loads the adapter in `folder` with its `settings`: makes room for the tokens that it has added."""
    whole = [len(table) for table in adapter_tables(folder).values()]
    needed = [token + 1 for rows in adapter_rows(folder).values() for token in rows]
    if whole or needed:
        resize(model, max(whole or [len(model.get_input_embeddings().weight), *needed]))
    indices = getattr(settings, "trainable_token_indices", None)
    if isinstance(indices, dict) and model.get_output_embeddings() is None:  # under a new scalar head
        settings.trainable_token_indices = {k: ids for k, ids in indices.items() if table_role(f"{k}.weight") != HEAD}


def replace_token_rows(stored: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    """A continued adapter's weights with the new one's token rows, which `TokenRows` has carried over."""

    def is_rows(key: str) -> bool:
        weight = re.sub(r"\.(original_module|modules_to_save)", "", key).replace(".bias", ".weight")
        return ".token_adapter." in key or (not (key in stored and key in own) and table_role(weight) is not None)

    kept = {key: value for key, value in stored.items() if not is_rows(key)}
    return kept | {key: value for key, value in own.items() if is_rows(key)}


def trained_rows(layer: Any) -> tuple[Any, list[int], Tensor] | None:
    """For a layer that peft has wrapped: the layer inside, the tokens, and their rows under the active adapter."""
    tokens: Any = getattr(layer, "token_adapter", layer)
    if not isinstance(tokens, TrainableTokensLayer):
        return None
    base: Any = tokens.get_base_layer()
    active = [name for name in tokens.active_adapters if name in tokens.trainable_tokens_delta]
    if not active or tokens.merged:
        return base, [], base.weight[:0]
    ids = tokens.token_indices[active[0]]
    rows = base.weight[ids] if tokens.disable_adapters else tokens.trainable_tokens_delta[active[0]]
    return base, ids, rows.to(base.weight.dtype)


def find_token_slots(tokens: Tensor, ids: list[int]) -> tuple[Tensor, Tensor]:
    """Whether each token is among `ids`, and where."""
    is_row, slot = (tokens[..., None] == torch.tensor(ids).to(tokens.device, non_blocking=True)).max(-1)
    return is_row, slot


class RowEmbedding(nn.Module):
    """peft copies the whole matrix for each pass, and forms a gradient of that size. This looks up rows twice."""

    def forward(self, tokens: Tensor) -> Tensor:
        layer: Any = self
        plain = layer.get_base_layer()(tokens)  # first, as a sharded weight is gathered by calling its layer
        if layer.disable_adapters or not (found := trained_rows(layer)) or not found[1]:
            return plain
        base, ids, rows = found
        is_row, slot = find_token_slots(tokens, ids)
        own = F.embedding(slot, rows, ids.index(base.padding_idx) if base.padding_idx in ids else None)
        scale = getattr(base, "embed_scale", None)
        return torch.where(is_row[..., None], own if scale is None else own * torch.as_tensor(scale).to(own), plain)


class WithBias(nn.Module):
    """TRL reads a head's weight and bias without calling it, and peft's wrapper passes on the weight only."""

    @property
    def bias(self) -> Tensor | None:
        wrapper: Any = self
        return wrapper.original_module.bias


def prepare_rows(model: Any, *, packed: bool) -> None:
    """The TRL engine computes with peft's own layers, and so cross-checks ours."""
    tokens, head = getattr(model.get_input_embeddings(), "token_adapter", None), model.get_output_embeddings()
    if packed and tokens is not None and isinstance(tokens.get_base_layer(), nn.Embedding):
        mix_in(tokens, RowEmbedding)
    if not packed and hasattr(head, "token_adapter"):
        mix_in(head, WithBias)
