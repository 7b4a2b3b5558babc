"""The `wandb` section."""

from dataclasses import dataclass

from runner.config.fields import option


@dataclass
class WandbConfig:
    mode: str = option("disabled", choices=("online", "offline", "disabled"))
