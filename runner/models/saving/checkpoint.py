"""Writes a checkpoint's weights as final/ would hold them, so that every reader of models can take it."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock

from runner.config.plugins import Plugins
from runner.config.sections.model import ModelConfig
from runner.core.errors import Refusal
from runner.core.files import atomic_folder
from runner.models.policy import PolicyLoader
from runner.models.saving.writing import save_model
from runner.models.start import as_trained, find_start
from runner.models.vocabulary.tokens import START, as_it_started
from runner.rendering.tokenizer import has_tokenizer, load_tokenizer
from runner.runs.checkpoints import read_checkpoint
from runner.runs.opening import SavedModel
from runner.specs.from_config import tokenizer_spec

log = logging.getLogger(__name__)


def write_as_model(saved: SavedModel, plugins: Plugins) -> None:
    """Inside the checkpoint, so that it is pruned with it."""
    assert saved.checkpoint is not None
    try:
        with FileLock(saved.checkpoint / ".lock"):  # the jobs of a sweep may all start from it
            if not saved.path.is_dir():
                with atomic_folder(saved.path) as folder, torch.random.fork_rng(devices=[]):
                    _write(saved, plugins, folder)
                log.info("Wrote the checkpoint as a model to %s", saved.path)
    except OSError as error:
        raise Refusal(
            f"A checkpoint is opened by writing {saved.path}, which failed: {error.strerror}. "
            "Copy the run folder to a place that has room and can be written to."
        ) from error


def _write(saved: SavedModel, plugins: Plugins, folder: Path) -> None:
    assert saved.checkpoint and saved.run and saved.config
    checkpoint, config = read_checkpoint(saved.checkpoint), saved.config
    names = [key.removeprefix("weights/") for key in checkpoint if key.startswith("weights/")]
    start = as_it_started(as_trained(find_start(config), saved.run), saved.run)
    kept = next((path for path in (saved.run.final, saved.run.path / START) if has_tokenizer(path)), None)
    source = ModelConfig(path=str(kept), trust_remote_code=config.model.trust_remote_code) if kept else config.model
    tokenizer = load_tokenizer(tokenizer_spec(source))

    # An adapter needs the base's layers, and neither their values nor their quantization.
    adapter = config.adapter
    if adapter.base_quantization != "none":
        adapter = replace(adapter, quantization="none")
    is_empty = adapter.is_lora and not plugins.change_models
    hardware = replace(config.hardware, device="cpu", strategy="fsdp")  # which leaves the files mapped
    loader = PolicyLoader(replace(config, adapter=adapter, hardware=hardware), start, plugins, tokenizer)
    model = loader.load(torch.device("meta" if is_empty else "cpu"), None)

    parameters = dict(model.named_parameters())
    trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
    lacks_plugins = bool(config.plugins) and not plugins.entries
    keeps_frozen_weights = adapter.trains_base and len(names) < len(parameters)
    if trained != set(names) or (lacks_plugins and keeps_frozen_weights):
        fix = "Open it once with generate --trust-code, for its plugins" if lacks_plugins else "Check its config.yaml"
        raise Refusal(f"{saved.checkpoint} does not hold the weights of the model that its run describes. {fix}.")
    values = {parameters[name]: checkpoint[f"weights/{name}"].float() for name in names}
    weights = None
    if is_empty:  # a tied weight is in the checkpoint once, and in the adapter under each of its names
        every = model.named_parameters(remove_duplicate=False)
        weights = {name: values[parameter] for name, parameter in every if parameter in values}
    else:
        for parameter, value in values.items():
            parameter.data = value
    save_model(folder, model, tokenizer, config, weights)
