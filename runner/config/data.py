"""The `data` section."""

from dataclasses import dataclass

from runner.config.fields import option


@dataclass
class DataConfig:
    path: str = "builtin:demo"
    eval_path: str | None = option(None, source=True)
    columns: dict[str, str] = option(dict, source=True)
    max_length: int = option(2048, at_least=2)
    overlong: str = option("drop", choices=("drop", "truncate", "error"))
    eval_fraction: float = option(0.1, at_least=0, below=1)
    shuffle: bool = True
    streaming: bool = False
    skip_bad_rows: bool = False

    @property
    def evaluates(self) -> bool:
        return self.eval_path is not None or self.eval_fraction > 0
