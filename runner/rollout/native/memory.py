"""How many sequences are decoded at once."""

import math
import os
from collections.abc import Sequence

import psutil
import torch

from runner.core.machine import GIB, detect_machine
from runner.rollout.generator import MAX_SEQUENCES
from runner.rollout.native.batch import Capacity
from runner.rollout.native.cache import Shapes

# The cache's share of the free memory. The rest is for the passes over prompts, and on a CPU for other programs.
CACHE_SHARE = {"cuda": 0.8, "cpu": 0.5}
# Copies of the weights that make each token cheaper may take this share of the free memory first.
COPIES_SHARE = 1 / 3


def free_bytes(device: torch.device, limit_gib: float | None) -> float:
    """What this process can take now, if it may hold `limit_gib` in all."""
    free: float
    if device.type == "cuda":
        used = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used
    else:
        used, processes = psutil.Process().memory_info().rss, int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        # The system's figure knows nothing of a container's limit.
        free = min(psutil.virtual_memory().available / processes, detect_machine().memory_gib * GIB / processes - used)
    return max(min(free, (limit_gib or math.inf) * GIB - used), 0)


def capacity(shapes: Shapes, room: float, counts: Sequence[int], prompt_tokens: int, new_tokens: int) -> Capacity:
    """For groups of these sizes, if every sequence were to reach the limit. One sequence is always let in."""
    sequences, prompts = sum(counts), len(counts)
    own, given = shapes.sequence_bytes(prompt_tokens, new_tokens), shapes.token_bytes(prompt_tokens)
    if sequences > MAX_SEQUENCES or sequences * own + prompts * given > room:
        # A prompt stays until the last of its group has ended, by when about half of the group's rows are free.
        per_sequence = min(2 * prompts / sequences, 1)
        sequences = max(min(int(room / (own + per_sequence * given)), MAX_SEQUENCES, sequences), 1)
        prompts = min(math.ceil(per_sequence * sequences), prompts)
    return Capacity(sequences, new_tokens, prompts, prompt_tokens)
