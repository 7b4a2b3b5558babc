"""What a run has learned from running out of memory, which its folder keeps for the attempts that follow."""

import json
from dataclasses import asdict, dataclass, field
from typing import TypeVar

from runner.core.errors import Refusal
from runner.core.files import atomic_write, read_json
from runner.runs.folder import RunFolder

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class MemoryLimits:
    """Upper limits on the settings that trade speed for memory. None leaves a setting as the config has it."""

    pack_tokens: int | None = None
    held_tokens: int | None = None
    micro_batch: int | None = None
    cache_gib: float | None = None
    recomputes_all: bool = False

    def __bool__(self) -> bool:
        """True if anything is limited."""
        return self != MemoryLimits()

    def __and__(self, other: "MemoryLimits") -> "MemoryLimits":
        """Return the stricter of the two limits on each setting."""
        return MemoryLimits(
            pack_tokens=_lower(self.pack_tokens, other.pack_tokens),
            held_tokens=_lower(self.held_tokens, other.held_tokens),
            micro_batch=_lower(self.micro_batch, other.micro_batch),
            cache_gib=_lower(self.cache_gib, other.cache_gib),
            recomputes_all=self.recomputes_all or other.recomputes_all,
        )

    def __str__(self) -> str:
        """Return the limits in the form of overrides."""
        by_key = {
            "train.pack_tokens": self.pack_tokens,
            "train.held_tokens": self.held_tokens,
            "engine.micro_batch": self.micro_batch,
            "rollout.cache_gib": self.cache_gib,
        }
        words = [f"{key}={value}" for key, value in by_key.items() if value is not None]
        if self.recomputes_all:
            words.append("train.gradient_checkpointing=true for every layer")
        return ", ".join(words)


def _lower(first: Number | None, second: Number | None) -> Number | None:
    """Return the lower of two limits, where None stands for no limit."""
    return min((limit for limit in (first, second) if limit is not None), default=None)


@dataclass(frozen=True)
class OutOfMemoryRecord:
    """The contents of out_of_memory.json. A run that never ran out of memory has the defaults."""

    limits: MemoryLimits = field(default_factory=MemoryLimits)
    step: int | None = None  # the steps that were done when it last happened
    restart_id: str | None = None  # a new value asks the launchers to start the workers again

    @classmethod
    def read(cls, folder: RunFolder) -> "OutOfMemoryRecord":
        """Return the folder's record, or refuse a damaged one."""
        if not folder.out_of_memory_file.exists():
            return cls()
        try:
            stored = read_json(folder.out_of_memory_file)
            return cls(MemoryLimits(**stored["limits"]), stored["step"], stored["restart_id"])
        except (Refusal, ValueError, KeyError, TypeError) as error:
            raise Refusal(f"{folder.out_of_memory_file} is damaged. Delete it.") from error

    def write(self, folder: RunFolder) -> None:
        """Write the record into the folder."""
        atomic_write(folder.out_of_memory_file, json.dumps(asdict(self)) + "\n")
