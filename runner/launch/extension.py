"""Takes a run folder back to the checkpoint from which it goes on to another length, and keeps its finished model."""

import shutil
from dataclasses import asdict
from pathlib import Path

from runner.core.files import atomic_folder, is_foreign, link_or_copy, remove_folder
from runner.core.python_inputs import copy_inputs
from runner.evaluation import comparison
from runner.evaluation.answers import benchmarks
from runner.evaluation.measures import scores
from runner.launch.length_change import LengthChange
from runner.models.base.files import hash_weights
from runner.runs import evaluation
from runner.runs.folder import RunFolder, unused_name
from runner.runs.tracking import prepare_wandb_for_rewind

# What `compare` has stored about final/, which will not hold for the next one. Each file begins with its pattern.
SCORE_FILES = {
    scores.FILE_NAME: scores.FILE_OPENING,
    scores.OTHER_DATA_FILE_NAME: scores.FILE_OPENING,
    benchmarks.FILE_NAME: benchmarks.FILE_OPENING,
    evaluation.FILE_NAME: evaluation.OPENING,
    **comparison.OUTPUTS,
}


def apply_length_change(folder: RunFolder, change: LengthChange) -> None:
    """Leave the folder as a run that was stopped at `change.resume_step`. The caller holds the folder's lock.

    The caller writes the new config afterwards. So after a kill at any point here, the same command comes to the same
    checkpoint again. final/ stays in place until the longer run replaces it.
    """
    if change.resume_step:
        from runner.runs.checkpoints import read_checkpoint  # imports torch

        read_checkpoint(folder.checkpoint(change.resume_step))  # a damaged one is refused while the run is still whole
    if change.was_finished:
        _copy_finished_run(folder, folder.earlier_run(change.old_total))
    folder.result_file.unlink(missing_ok=True)
    if folder.earlier_lengths():  # the copy has them, also if a killed attempt made it
        for file in _score_files(folder):
            file.unlink()

    for step in reversed(folder.checkpoint_steps()):
        if step > change.resume_step:
            remove_folder(folder.checkpoint(step))
    prepare_wandb_for_rewind(folder, change.resume_step)
    folder.rewind(change.resume_step)
    if change.drops_evaluation:
        folder.drop_evaluation(change.resume_step)


def _score_files(folder: RunFolder) -> list[Path]:
    """Return the `SCORE_FILES` that the folder holds. A user's file of such a name is not among them."""
    files = [folder.path / name for name in SCORE_FILES]
    return [file for file in files if file.exists() and not is_foreign(file, SCORE_FILES[file.name])]


def _copy_finished_run(folder: RunFolder, copy: RunFolder) -> None:
    """Copy the run's model, records and scores, so that `copy` is a finished run without checkpoints.

    The files keep their times, by which stored scores are known to be current. The model's files are hard links where
    that is possible, which is safe because their folders are replaced whole.
    """
    # A run that was taken back to an earlier length, on another schedule, has finished with a second model of it.
    if copy.final.is_dir() and hash_weights(copy.final) != hash_weights(folder.final):
        copy.path.rename(unused_name(str(copy.path)))

    records = [folder.config_file, folder.inputs_file, folder.images_file, folder.result_file]
    records += [folder.metrics_file, folder.samples_file, *_score_files(folder)]
    model_files = [*folder.final.rglob("*"), *folder.quantized.rglob("*")]
    with atomic_folder(copy.path) as temporary:
        for file in filter(Path.exists, records):
            shutil.copy2(file, temporary / file.name)
        if folder.start.is_dir():
            shutil.copytree(folder.start, temporary / folder.start.name)
        for file in filter(Path.is_file, model_files):
            link_or_copy(file, temporary / file.relative_to(folder.path))
        copy_inputs(asdict(folder.read_config()), temporary)
