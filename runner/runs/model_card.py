"""The README.md that goes with a trained model."""

import re
from pathlib import Path

import yaml

from runner.config.schema import RunConfig
from runner.config.storage import to_yaml


def _code(text: str, *, block: bool = False) -> str:
    """A Markdown code span or block that its own text cannot close."""
    fence = "`" * max([3 if block else 1, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}" if block else f"{fence} {' '.join(text.splitlines())} {fence}"


def write_model_card(folder: Path, config: RunConfig) -> None:
    is_adapter = (folder / "adapter_config.json").exists()
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["espalier", config.rl_method.name]}
    if not Path(config.model.path).is_dir():  # the hub rejects a card whose base is not a hub id
        header["base_model"] = config.model.path
    text = (
        f"---\n{yaml.safe_dump(header)}---\n\n"
        f"# {'Adapter' if is_adapter else 'Model'} trained with Espalier\n\n"
        f"- Base model: {_code(config.model.path)}\n"
        f"- Method: {_code(config.rl_method.name)}, with adapter {_code(config.adapter.name)}\n"
        f"- Data: {_code(config.data.path)}\n\n"
        f"## Settings\n\n{_code(to_yaml(config), block=True)}\n"
    )
    (folder / "README.md").write_text(text, encoding="utf-8")
