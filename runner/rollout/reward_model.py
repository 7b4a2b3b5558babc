"""A trained reward model as a reward function."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.core.pack import common_prefix
from runner.core.row import Branch, Row
from runner.data.encode import Encoder
from runner.models.loading import compute_dtype
from runner.models.trained import TrainedModel
from runner.runs.opening import SavedModel
from runner.scoring.frozen import FrozenScorer

log = logging.getLogger(__name__)


class RewardModel:
    """Loads on the quantized base that it was trained on, and reads text with its own tokenizer and template."""

    def __init__(self, saved: SavedModel, config: RunConfig, device: torch.device, plugins: Plugins) -> None:
        trained = TrainedModel(saved, plugins, config.model.trust_remote_code)
        for entry in trained.config.plugins if saved.adapter else ():
            if entry not in plugins.entries:
                log.warning(
                    "The reward model %s was trained with the plugin %s. If that changed its base, list it in plugins.",
                    *(saved.path, entry["path"]),
                )
        with torch.random.fork_rng(devices=[]):
            model = trained.load(device, config.hardware.compute_dtype)
        self._encoder = Encoder(trained.tokenizer, trained.config.data)
        self._score = FrozenScorer(model, compute_dtype(config), f"The reward model {saved.path}")

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        sequences = [self._encoder.answered_ids(*pair) for pair in zip(prompts, completions, strict=True)]
        rows = []
        for prompt, ids in zip(prompts, sequences, strict=True):
            shared = min(common_prefix(ids, other) for other, p in zip(sequences, prompts, strict=True) if p == prompt)
            rows.append(Row(ids[:shared], [Branch("scored", ids[shared:])]))
        return [score.item() for (score,) in self._score(rows)]
