"""Which dtype each tensor of a model is stored in, and how to change a model's dtype without narrowing the wide ones.

A 16-bit checkpoint often holds a few tensors in fp32, such as a router's bias or a state-space layer's `A_log`.
transformers rounds some of these as it loads the model, and `model.to(dtype)` rounds all of them.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from runner.core.errors import Refusal
from runner.core.files import read_json
from runner.models.files import DEQUANTIZED, read_model_config, stored_quantization
from runner.models.loading import DTYPES, META, load_base, plain_model
from runner.models.start import Start

CONFIG_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
SAFETENSORS_DTYPES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)\b")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    dtype: str
    size: int

    def read(self) -> Tensor:
        with safe_open(self.file, "pt") as opened:
            return opened.get_tensor(self.key)


def _safetensors_files(path: str, revision: str | None) -> list[Path]:
    def fetch(name: str) -> Path:
        return Path(cached_file(path, name, revision=revision) or name)

    with suppress(OSError):
        return [fetch(SAFE_WEIGHTS_NAME)]
    with suppress(OSError):
        shards = set(read_json(fetch(SAFE_WEIGHTS_INDEX_NAME))["weight_map"].values())
        return [fetch(shard) for shard in sorted(shards)]
    return []


def stored_tensors(path: str, revision: str | None) -> list[StoredTensor]:
    """List a model's 16-bit and 32-bit tensors from its files' headers. Empty if it has no safetensors files."""
    found = []
    for file in _safetensors_files(path, revision):
        # Loading the model says what is wrong with a damaged file.
        with suppress(SafetensorError), safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                header = opened.get_slice(key)
                if dtype := SAFETENSORS_DTYPES.get(header.get_dtype()):
                    found.append(StoredTensor(file, key, dtype, math.prod(header.get_shape())))
    return found


def _commonest_dtype(tensors: list[StoredTensor]) -> str:
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0]


def own_dtype(path: str, revision: str | None) -> str:
    """Return the dtype of most of a model's weights. The files are asked first, because config.json can be wrong."""
    try:
        config = read_model_config(path, revision)
    except Refusal as error:
        raise Refusal(f"The base model's dtype cannot be looked up; --dtype names one. {error}") from error
    quantization = stored_quantization(config)
    if not quantization and (tensors := stored_tensors(path, revision)):
        return _commonest_dtype(tensors)
    unnamed = "bf16" if quantization in DEQUANTIZED else "fp32"
    return CONFIG_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), unnamed)


def _wide_tensors(model: Any, start: Start) -> dict[str, StoredTensor]:
    """Return the tensors that a 16-bit checkpoint holds in another dtype, by the names that they have in `model`."""
    tensors = stored_tensors(start.base, start.revision)
    if not tensors or (own := own_dtype(start.base, start.revision)) == "fp32":
        return {}
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    names = {PEFT_WRAPPERS.sub("", name): True for name in model.state_dict()}
    wide = {}
    for tensor in tensors:
        if tensor.dtype != own:
            name, _ = rename_source_key(tensor.key, renamings, converters, model.base_model_prefix, names)
            wide[name if name in names else tensor.key] = tensor
    return wide


@torch.no_grad()
def restore_wide_tensors(model: Any, start: Start, tensors: Mapping[str, Tensor] | None = None) -> None:
    """Give back its stored value, in fp32, to each tensor that was rounded when `model` was loaded from `start`.

    A tensor that training or a plugin has changed is left alone. `tensors` stands in for a sharded model's own.
    """
    model = plain_model(model)
    wide = _wide_tensors(model, start)
    for name, tensor in (tensors or model.state_dict(keep_vars=True)).items():
        source = wide.get(PEFT_WRAPPERS.sub("", name))
        if source is None:
            continue
        stored = source.read().to(tensor.device)
        if any(torch.equal(stored.to(dtype).float(), tensor.float()) for dtype in (torch.bfloat16, torch.float16)):
            tensor.data = stored.float()


def kept_in_fp32(model: Any, dtype: str, origin: Start) -> set[str]:
    """Name the tensors of `model` that stay in fp32 when the others get `dtype`.

    They are those that the checkpoint `origin` stores wider than its others, and those that transformers itself keeps
    in fp32. `model` comes from `load_base`, and has no adapter.
    """
    if dtype == "fp32":
        return set()
    empty = load_base(replace(model.loaded_as, dtype=DTYPES[dtype], towers=True, quantization=None), META)
    by_transformers = {name for name, tensor in empty.state_dict().items() if tensor.dtype == torch.float32}
    return (by_transformers | _wide_tensors(model, origin).keys()) & model.state_dict().keys()


def cast_model(model: Any, dtype: str, kept: set[str]) -> None:
    """Like `model.to(dtype)`, except that the tensors named in `kept` get fp32."""
    tensors = model.state_dict(keep_vars=True)
    wide = {id(tensors[name]) for name in kept if name in tensors}  # a tied weight has two names
    for tensor in tensors.values():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.float32 if id(tensor) in wide else DTYPES[dtype])
    for name in model.config.sub_configs:  # a server may take its dtype from the text model's config
        if (part := getattr(model.config, name, None)) is not None:
            part.dtype = DTYPES[dtype]
