"""Assembles the model that a run trains, the same for both engines."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.integrations import unset_hf_deepspeed_config

from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.core.errors import RunFailed
from runner.models.adapters.attaching import with_adapter
from runner.models.base.files import state_of_weights
from runner.models.base.loading import load_base, training_spec
from runner.models.recomputing import recompute
from runner.models.start import Start
from runner.models.vocabulary.token_rows import prepare_rows


class PolicyLoader:
    """Loads the policy as training starts from it, as often as needed, and each time from the same weights."""

    def __init__(self, config: RunConfig, start: Start, plugins: Plugins, tokenizer: Any) -> None:
        self.config, self.start, self.plugins, self.tokenizer = config, start, plugins, tokenizer
        folders = (Path(path) for path in (start.base, start.adapter) if path and Path(path).is_dir())
        self._states = {folder: state_of_weights(folder) for folder in folders}

    def load(self, device: torch.device | None, attention: str | None, *, checkpointing: bool = False) -> Any:
        config, rows = self.config, self.start.tokens
        if rows:  # they are written into whole matrices, which ZeRO-3 shards once its engine starts
            unset_hf_deepspeed_config()
        model = load_base(training_spec(config, self.start, attention), device, self.plugins, self.tokenizer)
        if config.hardware.device == "cpu" and config.hardware.strategy in ("ddp", "zero2"):  # the others copy them
            _detach_from_files(model)
        if rows and not config.adapter.trains_base:
            rows.put_into(model)
        model = with_adapter(model, config, self.start)
        if rows and config.adapter.trains_base:  # after an earlier adapter has been merged
            rows.put_into(model)
            rows.check_trained(model)
        if rows:
            prepare_rows(model, packed=config.engine.name == "packed")
        if checkpointing:
            count = config.train.recomputed_layers
            recompute(model, count if isinstance(count, int) else None, reentrant=config.train.use_reentrant)
        self.check_unchanged()
        return model

    def check_unchanged(self) -> None:
        """Call after reading the files. The reference cache would file other weights' log-probs under these."""
        for folder, state in self._states.items():
            if state_of_weights(folder) != state:
                raise RunFailed(
                    f"The weights in {folder} were written to after this run began, and it has to read them again. "
                    "Put the earlier ones back if they have changed, and repeat the command."
                )


def _detach_from_files(model: nn.Module) -> None:
    """On a CPU, transformers maps the files, so writing to those would change the model in the middle of the run."""
    for tensor in (*model.parameters(), *model.buffers()):
        # What torch allocated itself, as when it converted the dtype, is resizable.
        if type(tensor) in (nn.Parameter, torch.Tensor) and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()
