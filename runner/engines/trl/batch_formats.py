"""Our token ids, in the form that each of TRL's collators and losses reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from runner.core.row import Branch, Row

IGNORED = -100

Batch = dict[str, Any]
Collator = Callable[[list[dict[str, Any]]], Batch]


def _labels(row: Row, branch: Branch) -> list[int]:
    targets = set(row.targets(branch))
    return [token if position in targets else IGNORED for position, token in enumerate(row.prompt.ids + branch.ids)]


def _target_mask(like: torch.Tensor, sequences: Sequence[tuple[Row, Branch]]) -> torch.Tensor:
    """TRL's collators would train every token of a completion, also a later user turn's."""
    mask = torch.zeros_like(like)
    for index, (row, branch) in enumerate(sequences):
        mask[index, row.targets(branch)] = 1
    return mask


def _texts(rows: Sequence[Row], collate: Collator) -> Batch:
    return collate([{"input_ids": r.prompt.ids + b.ids, "labels": _labels(r, b)} for r in rows for b in r.branches])


def _pairs(rows: Sequence[Row], collate: Collator) -> Batch:
    batch = collate(
        [{"prompt_ids": r.prompt.ids, "chosen_ids": r.branches[0].ids, "rejected_ids": r.branches[1].ids} for r in rows]
    )
    sequences = [(row, row.branches[side]) for side in (0, 1) for row in rows]
    return batch | {"completion_mask": _target_mask(batch["completion_mask"], sequences)}


def _labelled_pairs(rows: Sequence[Row], collate: Collator) -> Batch:
    examples: list[dict[str, Any]] = [{} for _ in rows]
    for example, row in zip(examples, rows, strict=True):
        for side, branch in zip(("chosen", "rejected"), row.branches, strict=False):
            ids = example[f"{side}_input_ids"] = row.prompt.ids + branch.ids
            example[f"{side}_attention_mask"], example[f"{side}_labels"] = [1] * len(ids), _labels(row, branch)
    return collate(examples)


def _scored_pairs(rows: Sequence[Row], collate: Collator) -> Batch:
    return collate(
        [
            {
                "chosen_ids": row.prompt.ids + row.branches[0].ids,
                "rejected_ids": row.prompt.ids + row.branches[1].ids,
                "margin": row.branches[0].values.get("margin", 0.0),
            }
            for row in rows
        ]
    )


def _unpaired(rows: Sequence[Row], collate: Collator) -> Batch:
    # A lone row has no other row's completion. An empty one makes its KL 0.
    own = [(row, row.branches[0]) for row in rows]
    others = [(row, row.branches[1] if len(row.branches) > 1 else Branch("mismatched", [])) for row in rows]
    batch = collate(
        [
            {
                "prompt_ids": row.prompt.ids,
                "completion_ids": branch.ids,
                "KL_completion_ids": other.ids,
                "label": bool(branch.values["desirable"]),
            }
            for (row, branch), (_, other) in zip(own, others, strict=True)
        ]
    )
    masks = {"completion_mask": own, "KL_completion_mask": others}
    return batch | {name: _target_mask(batch[name], sequences) for name, sequences in masks.items()}


@dataclass(frozen=True)
class BatchFormat:
    batch: Callable[[Sequence[Row], Collator], Batch]
    # A trainer cannot be built without a data set, which it tokenizes. It never trains on this one.
    stand_in: list[dict[str, Any]]
    sequences: Callable[[Row], int] = lambda row: 2  # in one forward pass
    weight: Callable[[Row], int] = lambda row: 1  # in the mean that is the loss


_PAIR = [{"prompt": "a", "chosen": " b", "rejected": " c"}]
_LABELLED = [{"prompt": "a", "completion": " b", "label": label} for label in (True, False)]

BATCH_FORMATS = {
    "SFT": BatchFormat(
        _texts,
        [{"text": "a b"}],
        sequences=lambda row: len(row.branches),
        weight=lambda row: sum(len(row.targets(branch)) for branch in row.branches),
    ),
    "DPO": BatchFormat(_pairs, _PAIR),
    "ORPO": BatchFormat(_labelled_pairs, _PAIR),
    "CPO": BatchFormat(_labelled_pairs, _PAIR),
    "Reward": BatchFormat(_scored_pairs, _PAIR),
    "KTO": BatchFormat(_unpaired, _LABELLED, sequences=lambda row: 1),
}


def padded_tokens(batch: Batch) -> int:
    """What the policy's forward passes compute."""
    if "chosen_input_ids" in batch:  # the trainer pads the two sides to one length
        return 2 * max(batch["chosen_input_ids"].numel(), batch["rejected_input_ids"].numel())
    return sum(batch[key].numel() for key in ("input_ids", "KL_input_ids") if key in batch)
