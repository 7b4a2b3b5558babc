"""Converts the checkpoints that a run is about to load. Checking a run only describes them, and writes nothing."""

from pathlib import Path

from runner.check.model_files import ModelFiles
from runner.check.resolution import Resolution
from runner.check.resolve import resolve
from runner.config.schema import RunConfig
from runner.methods.distill import Distill
from runner.methods.online import OnlineMethod
from runner.runs.opening import checkpoint_at, open_model


def check_and_convert(config: RunConfig, *, launching: bool, files: ModelFiles | None = None) -> Resolution:
    """Resolve a run, convert the checkpoints that it loads as models, and return its `Resolution`.

    Resolving first puts most refusals before the slow conversion. After a conversion the run is resolved again, against
    the files that it will read.
    """
    resolution = resolve(config, launching=launching, files=files)
    opened = [open_model(path) for path in _named_checkpoints(resolution.config)]
    unconverted = [saved for saved in opened if saved.is_unconverted]
    if not unconverted:
        return resolution

    from runner.models.saving.checkpoint import convert_checkpoint

    for saved in unconverted:
        convert_checkpoint(saved, None, trust_remote_code=config.model.trust_remote_code)
    return resolve(config, launching=launching, files=files)


def _named_checkpoints(config: RunConfig) -> list[Path]:
    """Return the checkpoints that the run names as its start, its teacher or its reward models."""
    names = [config.init_from]
    method = config.rl_method
    if isinstance(method, OnlineMethod):
        names += method.rewards
    if isinstance(method, Distill):
        names.append(method.teacher)

    # A name may be that of a checkpoint's model/, which does not exist until it is converted.
    checkpoints = [checkpoint_at(Path(name)) for name in names if name]
    return [checkpoint for checkpoint in checkpoints if checkpoint and checkpoint.is_dir()]
