"""Scores rows with a model that is not being trained: packed where the model allows it, and else one at a time."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from runner.core.pack import build_pack, split_into_packs
from runner.core.row import Row
from runner.scoring.probe import probe
from runner.scoring.scorer import Scorer

log = logging.getLogger(__name__)

PACK_TOKENS = 2048


class FrozenScorer:
    def __init__(self, model: Any, dtype: torch.dtype, name: str) -> None:
        self.scorer = Scorer(model, model.device, dtype).eval()
        probe(self.scorer)
        self.packs = self.scorer.layout.shared
        if not self.packs:
            log.warning("%s cannot be packed, so it scores %s.", name, self.scorer.layout)

    @torch.no_grad()
    def __call__(self, rows: Sequence[Row]) -> list[list[np.ndarray]]:
        """For each branch of each row, its tokens' log-probs. A reward model gives one score in their place."""
        values: dict[int, np.ndarray] = {}
        for part in split_into_packs(
            [row for row in rows if row.branches], PACK_TOKENS, self.scorer.rope, shared=self.packs
        ):
            pack = build_pack(part, pool_before=self.scorer.pool_before, shared=self.scorer.layout.takes_trees)
            flat = self.scorer(pack)[0].double().cpu().numpy()
            for role in pack.roles.values():
                per_branch = np.split(flat[role.target], np.cumsum(role.tokens)[:-1])
                values.update(zip(map(id, role.branches), per_branch, strict=True))
        return [[values[id(branch)] for branch in row.branches] for row in rows]
