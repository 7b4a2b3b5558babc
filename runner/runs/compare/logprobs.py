"""A model's log-prob of each token of the given answers: packed where the model allows it, and else plainly."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from runner.data.packing import build_pack, split_into_packs
from runner.errors import Refusal
from runner.group import Group
from runner.methods.base import Branch, Row
from runner.models.probe import probe
from runner.models.scorer import Scorer
from runner.runs.answering import plain_model, virtual_tokens

PACK_TOKENS = 2048


def token_logps(model: Any, groups: Sequence[Group], dtype: torch.dtype) -> list[list[np.ndarray]]:
    """For each group, one array for each completion. A reward model gives one score in place of the log-probs."""
    rows = [Row(group.prompt_ids, [Branch("given", c.ids, c.trained) for c in group.completions]) for group in groups]
    scored = [row for row in rows if row.branches]
    scorer = _packing_scorer(model, dtype) if scored else None
    with torch.no_grad():
        values = _packed(scorer, scored) if scorer else _plainly(model, scored, dtype)
    return [[values[id(branch)] for branch in row.branches] for row in rows]


def _packing_scorer(model: Any, dtype: torch.dtype) -> Scorer | None:
    if virtual_tokens(model):
        return None
    scorer = Scorer(model, model.device, dtype).eval()
    try:
        probe(scorer)
    except Refusal:
        scorer.plain_model.set_attn_implementation("eager")
        return None
    return scorer


def _packed(scorer: Scorer, rows: Sequence[Row]) -> dict[int, np.ndarray]:
    values: dict[int, np.ndarray] = {}
    for part in split_into_packs(rows, PACK_TOKENS, scorer.rope):
        pack = build_pack(part, pool_before=scorer.pool_before)
        role = pack.roles["given"]
        flat = scorer(pack)[0].double().cpu().numpy()[role.target]
        values.update(zip(map(id, role.branches), np.split(flat, np.cumsum(role.tokens)[:-1]), strict=True))
    return values


def _plainly(model: Any, rows: Sequence[Row], dtype: torch.dtype) -> dict[int, np.ndarray]:
    values, is_classifier = {}, plain_model(model).get_output_embeddings() is None
    for row in rows:
        for branch in row.branches:
            ids = torch.tensor([row.prompt_ids + branch.ids], device=model.device)
            with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
                logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
            if not is_classifier:
                targets = torch.tensor(row.targets(branch), dtype=torch.long, device=model.device)
                logits = logits[-ids.shape[1] :][targets - 1]  # virtual tokens come first
                logits = logits.float().log_softmax(-1).gather(-1, ids[0, targets, None])[:, 0]
            values[id(branch)] = logits.double().cpu().numpy()
    return values
