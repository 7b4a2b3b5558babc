"""Takes a run folder back to the checkpoint from which it goes on to another length, and keeps its finished model."""

import shutil

from runner.core.files import atomic_folder, remove_folder
from runner.evaluation.answers import benchmarks
from runner.launch.length_change import LengthChange
from runner.runs import evaluation
from runner.runs.checkpoints import read_checkpoint
from runner.runs.folder import RunFolder
from runner.runs.tracking import prepare_wandb_for_rewind

# What `compare` has stored about final/, which will not hold for the next one.
SCORE_FILES = ("scores.json", "scores-other-data.json", benchmarks.FILE_NAME, evaluation.FILE_NAME)


def apply_length_change(folder: RunFolder, change: LengthChange) -> None:
    """Leave the folder as a run that was stopped at `change.resume_step`. The caller holds the folder's lock.

    The caller writes the new config afterwards. So after a kill at any point here, the same command comes to the same
    checkpoint again. final/ stays in place until the longer run replaces it.
    """
    if change.resume_step:
        read_checkpoint(folder.checkpoint(change.resume_step))  # a damaged one is refused while the run is still whole
    if change.was_finished:
        _copy_finished_run(folder, folder.earlier_run(change.old_total))
    folder.result_file.unlink(missing_ok=True)
    if folder.earlier_lengths():  # which has them
        for name in SCORE_FILES:
            (folder.path / name).unlink(missing_ok=True)

    for step in reversed(folder.checkpoint_steps()):
        if step > change.resume_step:
            remove_folder(folder.checkpoint(step))
    prepare_wandb_for_rewind(folder, change.resume_step)
    folder.rewind(change.resume_step)
    if change.drops_evaluation:
        folder.drop_evaluation(change.resume_step)


def _copy_finished_run(folder: RunFolder, copy: RunFolder) -> None:
    """Copy the run's model, records and scores, so that `copy` is a finished run without checkpoints.

    The files keep their times, by which stored scores are known to be current.
    """
    paths = [folder.config_file, folder.inputs_file, folder.images_file, folder.result_file]
    paths += [folder.metrics_file, folder.samples_file, folder.final, folder.start, folder.quantized]
    paths += [folder.path / name for name in SCORE_FILES]
    with atomic_folder(copy.path) as temporary:
        for path in paths:
            if path.is_dir():
                shutil.copytree(path, temporary / path.name)
            elif path.exists():
                shutil.copy2(path, temporary / path.name)
