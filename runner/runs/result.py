"""What result.json says of a run."""

from importlib.metadata import version
from typing import Any

from runner.config.schema import RunConfig
from runner.runs.folder import RunFolder

LIBRARIES = ("espalier-runner", "torch", "transformers", "peft", "trl", "bitsandbytes", "accelerate", "datasets")


def summarize(folder: RunFolder, config: RunConfig, status: str, **details: Any) -> dict[str, Any]:
    """Everything comes from metrics.jsonl, so that it holds for a run that was resumed or killed."""
    lines = folder.read_metrics()
    steps = [line for line in lines if "loss" in line]
    evaluations = {line.pop("step"): line for line in lines if "loss" not in line}
    before = evaluations.pop(0, {})
    return {
        "status": status,
        "steps": steps[-1]["step"] if steps else 0,
        "world_size": config.hardware.world_size,
        "train_seconds": sum(line["seconds"] + line.get("precompute_seconds", 0) for line in steps),
        "peak_memory_mib": None,
        "eval": evaluations[max(evaluations)] if evaluations else {},
        "eval_before": before,
        **details,
        "versions": {name: version(name) for name in LIBRARIES},
    }
