"""The `engine` section."""

from dataclasses import dataclass

from runner.config.fields import option


@dataclass
class EngineConfig:
    name: str = option("packed", choices=("packed", "trl"))
