"""What result.json says of a run."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

from runner.runs.folder import RunFolder
from runner.runs.history import History
from runner.specs.training import StoppingSpec

LIBRARIES = ("espalier-runner", "torch", "transformers", "peft", "trl", "bitsandbytes", "accelerate", "datasets")


def summarize(
    folder: RunFolder, status: str, *, stopping: StoppingSpec, world_size: int, **details: Any
) -> dict[str, Any]:
    """Return the contents of result.json. They come from metrics.jsonl, so they hold for a resumed or killed run."""
    lines = folder.read_metrics()
    steps = [line for line in lines if "loss" in line]
    kept = History(stopping, lines).kept_step
    evaluations = {line.pop("step"): line for line in lines if "loss" not in line}
    before = evaluations.pop(0, {})
    after = {}
    if evaluations:
        after = evaluations[kept or max(evaluations)]
    last_step = 0
    if steps:
        last_step = steps[-1]["step"]

    result: dict[str, Any] = {
        "status": status,
        "steps": last_step,
        "world_size": world_size,
        "train_seconds": sum(line["seconds"] + line.get("precompute_seconds", 0) for line in steps),
        "peak_memory_mib": None,
        "eval": after,
    }
    if kept:
        result["best_step"] = kept
    result["eval_before"] = before
    return result | details | {"versions": {name: _version(name) for name in LIBRARIES}}


def _version(name: str) -> str | None:
    """Return a package's version, or None if it is not installed, as when Espalier runs from a bare checkout."""
    try:
        return version(name)
    except PackageNotFoundError:
        return None
