"""Writes a row as bytes, for the cache and for a stream's buffers, and reads it back.

Checkpoints hold these bytes and runs hold digests of them, so the same row must always give the same bytes.
"""

import json
import struct
from array import array
from dataclasses import replace
from typing import Any

from runner.core.group import Completion, Group
from runner.core.prompt import Prompt
from runner.data.encode import Encoded
from runner.data.trees import TurnInContext

_SIZES = struct.Struct("<II")  # the header's length in bytes, and the number of token ids


def group_to_bytes(group: Group) -> bytes:
    """Serialize a group."""
    return _serialize(group, None, b"")


def group_from_bytes(blob: bytes) -> Group:
    """Deserialize a group that `group_to_bytes` wrote."""
    return _deserialize(blob)[0]


def encoded_to_bytes(row: Encoded) -> bytes:
    """Serialize an encoded row, without its key. An unused row gives b""."""
    if row.group is None:
        return b""
    group = row.group
    if row.turns:
        # Each turn is stored as two more completions: what its prompt adds, and its answer.
        completions = list(group.completions)
        for turn in row.turns:
            completions += [Completion(turn.added), turn.answer]
        group = replace(group, completions=completions)
    details = [row.place, row.form, row.prompt_tails, [turn.kept for turn in row.turns], row.loses_reasoning]
    return _serialize(group, details, row.extras)


def encoded_from_bytes(key: int, blob: bytes) -> Encoded:
    """Deserialize a row that `encoded_to_bytes` wrote, and give it `key`."""
    group, details, extras = _deserialize(blob)
    place, form, prompt_tails, kept_counts, loses_reasoning = details
    answer_count = len(group.completions) - 2 * len(kept_counts)
    turn_parts = group.completions[answer_count:]
    del group.completions[answer_count:]
    turns = [
        TurnInContext(kept, added.ids, answer)
        for kept, added, answer in zip(kept_counts, turn_parts[::2], turn_parts[1::2], strict=True)
    ]
    return Encoded(tuple(place), key, form, group, prompt_tails, extras, turns, loses_reasoning)


def _serialize(group: Group, details: object, attachment: bytes) -> bytes:
    """Return a JSON header that holds `details`, followed by the token ids, the loss masks and the attachment."""
    shapes = [
        [len(completion.ids), completion.label, completion.trained is not None] for completion in group.completions
    ]
    header = json.dumps([len(group.prompt), shapes, group.extras, details]).encode()
    ids = array("i", group.prompt.to_bytes())
    for completion in group.completions:
        ids.fromlist(completion.ids)
    masks = b"".join(bytes(completion.trained) for completion in group.completions if completion.trained)
    return _SIZES.pack(len(header), len(ids)) + header + ids.tobytes() + masks + attachment


def _deserialize(blob: bytes) -> tuple[Group, Any, bytes]:
    """Return the group, the details and the attachment that `_serialize` was given."""
    header_size, id_count = _SIZES.unpack_from(blob)
    ids_start = _SIZES.size + header_size
    prompt_length, shapes, extras, details = json.loads(blob[_SIZES.size : ids_start])
    mask_start = ids_start + 4 * id_count
    ids = array("i", blob[ids_start:mask_start]).tolist()

    completions = []
    position = prompt_length
    for length, label, has_mask in shapes:
        trained = None
        if has_mask:
            trained = list(map(bool, blob[mask_start : mask_start + length]))
            mask_start += length
        completions.append(Completion(ids[position : position + length], label, trained))
        position += length
    return Group(Prompt(ids[:prompt_length]), completions, extras), details, blob[mask_start:]
