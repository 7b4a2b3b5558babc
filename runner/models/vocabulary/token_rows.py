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
    """The token rows that a run trains, with their starting values.

    The base is given these values, so the model with its adapter off is the policy as it starts.
    """

    size: int  # of the embedding
    ids: list[int]
    values: Tables  # a row for each id; the head's are the embedding's where the base ties them

    def to_bytes(self) -> bytes:
        """Serialize the rows in the safetensors format."""
        return save({"size": torch.tensor(self.size), "ids": torch.tensor(self.ids, dtype=torch.long), **self.values})

    @classmethod
    def from_bytes(cls, data: bytes) -> "TokenRows":
        """Deserialize rows that `to_bytes` has serialized."""
        stored = load(data)
        return cls(int(stored.pop("size")), stored.pop("ids").tolist(), stored)

    @torch.no_grad()
    def write_into(self, model: Any) -> None:
        """Resize the model's embedding and head, and write the rows into them."""
        resize(model, self.size)
        for role, layer in _table_layers(model).items():
            if self.ids and not layer.weight.is_meta:
                layer.weight[self.ids] = self.values.get(role, self.values[EMBEDDING]).to(layer.weight)

    def set_trainable_indices(self, settings: Any, model: Any) -> None:
        """Set `trainable_token_indices` in the LoraConfig `settings` to these rows, except for fully trained layers.

        Refuse LoRA on the embedding or the head, and full training of only one of the two where they are tied.
        """
        if not self.ids:
            settings.trainable_token_indices = None
            return
        names = {module: name for name, module in model.named_modules()}
        untied = [names[layer] for layer in _table_layers(model).values()]
        head = model.get_output_embeddings()
        is_tied = head is not None and names[head] not in untied
        layers = list(untied)
        if is_tied:
            layers.append(names[head])

        endings = tuple(f".{name}" for name in settings.modules_to_save or ())
        fully_trained = [name for name in layers if f".{name}".endswith(endings)]
        if fully_trained and settings.ensure_weight_tying and is_tied:  # one copy serves as both
            fully_trained = layers

        for name in layers:
            if settings.target_modules and check_target_module_exists(settings, name):
                raise Refusal(
                    f"Some tokens need their own rows of {name} trained, which peft cannot do under LoRA on that "
                    "layer. Take it out of adapter.targets, or set adapter=none."
                )
        if is_tied and len(fully_trained) == 1:
            fix = override("adapter.full_modules", [name.rpartition(".")[2] for name in layers])
            raise Refusal(
                f"Some tokens need their own rows trained, and only {fully_trained[0]} of two tied layers is trained "
                f"whole. Set {fix}, or leave it out."
            )
        rows = {name.rpartition(".")[2]: self.ids for name in untied if name not in fully_trained}
        settings.trainable_token_indices = rows or None

    def check_trained(self, model: Any) -> None:
        """Refuse full tuning that leaves the layers with these rows frozen."""
        if self.ids and not all(layer.weight.requires_grad for layer in _table_layers(model).values()):
            raise Refusal(
                "Some tokens are new to the model, and adapter.freeze or adapter.unfreeze leaves its embedding or "
                "head frozen. Let those train, or set adapter=lora, which trains single rows."
            )


def _table_layers(model: Any) -> dict[str, Any]:
    """Return the embedding, and a language model's head unless it is tied, by role."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head is None or head.weight is embedding.weight:
        return {EMBEDDING: embedding}
    return {EMBEDDING: embedding, HEAD: head}


@torch.no_grad()
def resize(model: Any, size: int) -> None:
    """Resize the embedding and the head to `size` rows, in place.

    The caller sets the new rows' values. Refuse a model in which another parameter depends on the vocabulary's size
    too.
    """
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


def resize_for_adapter(model: Any, settings: Any, folder: Path) -> None:
    """Resize the model's embedding and head for the tokens that the adapter in `folder` adds, before peft loads it.

    Under a scalar head, the rows of the language model's head are also taken out of peft's `settings`.
    """
    table_sizes = [len(table) for table in adapter_tables(folder).values()]
    row_ends = [max(rows) + 1 for rows in adapter_rows(folder).values() if rows]
    if table_sizes:
        resize(model, max(table_sizes))
    elif row_ends:
        resize(model, max(len(model.get_input_embeddings().weight), *row_ends))
    indices = getattr(settings, "trainable_token_indices", None)
    if isinstance(indices, dict) and model.get_output_embeddings() is None:  # under a new scalar head
        settings.trainable_token_indices = {k: ids for k, ids in indices.items() if table_role(f"{k}.weight") != HEAD}


def replace_token_rows(stored: dict[str, Tensor], initial: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a continued adapter's `stored` weights, with the token rows of the new adapter's `initial` ones.

    `TokenRows` has already carried the stored rows over into those.
    """

    def holds_rows(key: str) -> bool:
        """True for single rows, and for a whole table that only one of the two adapters has."""
        if ".token_adapter." in key:
            return True
        if key in stored and key in initial:
            return False
        weight = re.sub(r"\.(original_module|modules_to_save)", "", key).replace(".bias", ".weight")
        return table_role(weight) is not None

    kept = {key: value for key, value in stored.items() if not holds_rows(key)}
    return kept | {key: value for key, value in initial.items() if holds_rows(key)}


def trained_rows(layer: Any) -> tuple[Any, list[int], Tensor] | None:
    """Return the layer inside peft's wrapper, the ids of the trained tokens, and their rows under the active adapter.

    Return None for a layer that has no such wrapper.
    """
    tokens: Any = getattr(layer, "token_adapter", layer)
    if not isinstance(tokens, TrainableTokensLayer):
        return None
    base: Any = tokens.get_base_layer()
    active = [name for name in tokens.active_adapters if name in tokens.trainable_tokens_delta]
    if not active or tokens.merged:
        return base, [], base.weight[:0]
    ids = tokens.token_indices[active[0]]
    if tokens.disable_adapters:
        rows = base.weight[ids]
    else:
        rows = tokens.trainable_tokens_delta[active[0]]
    return base, ids, rows.to(base.weight.dtype)


def find_token_slots(tokens: Tensor, ids: list[int]) -> tuple[Tensor, Tensor]:
    """Return two tensors shaped like `tokens`: whether each token is in `ids`, and its index in `ids` if so."""
    is_row, slot = (tokens[..., None] == torch.tensor(ids).to(tokens.device, non_blocking=True)).max(-1)
    return is_row, slot


class RowEmbedding(nn.Module):
    """An embedding with trained rows, which looks tokens up in the base and in the rows, and picks between the two.

    peft's own layer copies the whole matrix for each pass, and forms a gradient of that size.
    """

    def forward(self, tokens: Tensor) -> Tensor:
        """Embed `tokens`, using the trained row of each token that has one, and otherwise the base's."""
        layer: Any = self
        plain = layer.get_base_layer()(tokens)  # first, as a sharded weight is gathered by calling its layer
        if layer.disable_adapters:
            return plain
        found = trained_rows(layer)
        if found is None:
            return plain
        base, ids, rows = found
        if not ids:
            return plain

        is_row, slot = find_token_slots(tokens, ids)
        padding_slot = None
        if base.padding_idx in ids:
            padding_slot = ids.index(base.padding_idx)
        trained = F.embedding(slot, rows, padding_slot)
        scale = getattr(base, "embed_scale", None)
        if scale is not None:
            trained = trained * torch.as_tensor(scale).to(trained)
        return torch.where(is_row[..., None], trained, plain)


class WithBias(nn.Module):
    """A mixin that exposes `bias` on peft's wrapper of a head, which hides it.

    TRL reads it without calling the head.
    """

    @property
    def bias(self) -> Tensor | None:
        """Return the bias of the wrapped head."""
        wrapper: Any = self
        return wrapper.original_module.bias


def patch_token_row_layers(model: Any, *, packed: bool) -> None:
    """Patch peft's token-row layers in place: a faster embedding if `packed`, and otherwise the head's `bias` for TRL.

    TRL computes with peft's own layers, and so cross-checks ours.
    """
    tokens = getattr(model.get_input_embeddings(), "token_adapter", None)
    head = model.get_output_embeddings()
    if packed and tokens is not None and isinstance(tokens.get_base_layer(), nn.Embedding):
        mix_in(tokens, RowEmbedding)
    if not packed and hasattr(head, "token_adapter"):
        mix_in(head, WithBias)
