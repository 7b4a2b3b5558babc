"""Opens a run folder for reading, without running any code that it names."""

from pathlib import Path

from runner.config.schema import RunConfig
from runner.errors import Refusal
from runner.runs.folder import RunFolder

UNTRUSTED_PLUGINS = "The run's plugins are not imported. If one of them changed the model, add --trust-code."


def open_finished(path: Path, *, trust_code: bool) -> tuple[RunFolder, RunConfig]:
    """`path` is a run folder or its final/."""
    path = path.expanduser().resolve()
    folder = RunFolder(path.parent if path.name == "final" and RunFolder(path.parent).config_file.is_file() else path)
    if not folder.config_file.is_file():
        inside = sorted(file.parent for file in path.glob("*/config.yaml"))
        hint = f"Name one of the runs in it, such as {inside[0]}." if inside else "Name a run's output_dir."
        raise Refusal(f"{path} is not a run folder: it has no config.yaml. {hint}")
    config = folder.read_config()
    if not folder.final.is_dir():
        raise Refusal(f"{folder.path} has no final/: that run did not finish. Repeat its command to finish it.")
    if not any(folder.final.glob("*.safetensors")):
        raise Refusal(f"{folder.final} has no weights. Copy the whole run folder.")
    if config.model.trust_remote_code and not trust_code:
        raise Refusal(
            f"{folder.path} needs the model's own code (model.trust_remote_code). Add --trust-code to run it."
        )
    return folder, config
