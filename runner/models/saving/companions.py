"""What a checkpoint holds beside the weights that transformers loads, and a server needs in the saved model too."""

import json
import logging
import re
import shutil
from contextlib import suppress
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from runner.core.files import read_json
from runner.models.base.files import config_file, read_model_config
from runner.models.start import Start

log = logging.getLogger(__name__)

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
DRAFT_FILE = "model-draft.safetensors"


def copy_processor(start: Start, folder: Path) -> None:
    """As files, because building a processor needs torchvision. Its chat template is the tokenizer's."""
    if "text_config" not in read_model_config(start.base, start.revision):
        return
    sources = []
    for name in PROCESSOR_FILES:
        with suppress(OSError):  # no model has all of them
            sources.append(Path(str(cached_file(start.base, name, revision=start.revision))))
    for source in sources:
        shutil.copyfile(source, folder / source.name)
    if not sources:
        log.warning("No processor files of %s were found, so a server may need them copied in.", start.base)


def _weight_map(folder: Path) -> dict[str, str]:
    if (folder / SAFE_WEIGHTS_NAME).is_file():
        with safe_open(folder / SAFE_WEIGHTS_NAME, "pt") as stored:
            return dict.fromkeys(stored.keys(), SAFE_WEIGHTS_NAME)
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    return read_json(index)["weight_map"] if index.is_file() else {}


def copy_draft_layers(start: Start, folder: Path) -> None:
    """Layers for multi-token prediction, which servers use and transformers does not load."""
    config, source = read_model_config(start.base, start.revision), config_file(start.base, start.revision).parent
    if config.get("quantization_config"):  # they would be the only quantized weights, and nothing would say so
        return
    layers, saved = config.get("num_hidden_layers"), _weight_map(folder)

    def is_draft(name: str) -> bool:
        place = re.match(r"model\.(language_model\.)?layers\.(\d+)\.", name)
        return bool(re.search(r"(^|\.)mtp", name) or (place and layers and int(place[2]) >= layers))

    tensors = {}
    for name, file in _weight_map(source).items():
        if is_draft(name) and name not in saved:
            with safe_open(source / file, "pt") as stored:
                tensors[name] = stored.get_tensor(name)
    if not tensors:
        return
    save_file(tensors, folder / DRAFT_FILE, {"format": "pt"})
    if (single := folder / SAFE_WEIGHTS_NAME).is_file():  # beside it, an index would not be read
        saved = dict.fromkeys(saved, single.rename(folder / "model-00001-of-00001.safetensors").name)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    index = {"metadata": {"total_size": size}, "weight_map": saved | dict.fromkeys(tensors, DRAFT_FILE)}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2), encoding="utf-8")
