"""The README.md that goes with a trained model."""

import re
from pathlib import Path

import yaml

from runner.config.schema import RunConfig
from runner.config.storage import to_yaml, without_secrets


def _code(text: str, *, block: bool = False) -> str:
    """A Markdown code span or block that its own text cannot close."""
    fence = "`" * max([3 if block else 1, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}" if block else f"{fence} {' '.join(text.splitlines())} {fence}"


def write_model_card(folder: Path, config: RunConfig, *, exported_as: str | None = None) -> None:
    """`exported_as` is the dtype of a model that `export` wrote."""
    is_adapter = (folder / "adapter_config.json").exists()
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["espalier", config.rl_method.name]}
    if not Path(config.model.path).is_absolute():  # the hub rejects a card whose base is not a hub id
        header["base_model"] = config.model.path
    facts = [f"Base model: {_code(config.model.path)}"]
    if config.init_from:
        facts.append(f"Continued from: {_code(config.init_from)}")
    facts.append(f"Method: {_code(config.rl_method.name)}, with adapter {_code(config.adapter.name)}")
    facts.append(f"Data: {', '.join(_code(without_secrets(source.path)) for source in config.data.sources)}")
    if exported_as:
        quantization = config.adapter.base_quantization
        into = "the base" if quantization == "none" else f"the dequantized {quantization} base that training saw"
        facts.append(f"Weights: {exported_as}{'' if config.adapter.name == 'none' else f', merged into {into}'}")
    settings = yaml.safe_dump(without_secrets(yaml.safe_load(to_yaml(config))), sort_keys=False, allow_unicode=True)
    text = "\n".join(
        [
            f"---\n{yaml.safe_dump(header)}---\n",
            f"# {'Adapter' if is_adapter else 'Model'} trained with Espalier\n",
            *(f"- {fact}" for fact in facts),
            f"\n## Settings\n\n{_code(settings, block=True)}\n",
        ]
    )
    (folder / "README.md").write_text(text, encoding="utf-8")
