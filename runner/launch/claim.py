"""Decides whether a run may use a folder: a new one, its own unfinished one, or its own finished one."""

import errno
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from runner.check.resolution import Resolution
from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.config.storage import training_keys
from runner.core.errors import Refusal
from runner.core.files import atomic_write
from runner.core.overrides import override
from runner.core.python_inputs import copy_inputs
from runner.core.redaction import without_credentials
from runner.engines.steps import count_steps
from runner.evaluation.provenance import changed_image_lines, read_inputs, sources_digest
from runner.launch.length_change import (
    SCHEDULE_KEYS,
    LengthChange,
    code_that_reads_length,
    has_other_length,
    plan_length_change,
)
from runner.launch.memory_limits import forget_outdated_limits
from runner.runs.folder import FORMAT_VERSION, RunFolder, is_finished
from runner.specs.from_config import config_from_run

# Each input is compared by its content, so the keys that only say where it lies may change.
LOCATIONS = {
    "data": ("data.path", "data.eval_path", "data.revision"),
    "model": ("model.path", "model.revision", "init_from"),
}
CHANGED_INPUT = {
    "data": "the data has other rows or other tokens than before",
    "model": "the weights that training starts from are not the same as before",
    "files": "the file of a reward, tool, plugin, template or stream has been edited",
}
MAX_NAMED_FILES = 10


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """Hold the folder's lock, or refuse if another run has it. The system frees it however this process ends."""
    lock = FileLock(folder.path / ".lock", timeout=1)  # `status` holds it for a moment
    try:
        lock.acquire()
    except Timeout as error:
        raise Refusal(f"Another run is using {folder.path}. Wait for it, stop it or set another output_dir.") from error
    except OSError as error:
        raise unwritable_refusal(folder, error) from error
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: RunFolder) -> bool:
    """True if a process holds the folder's lock."""
    if not (folder.path / ".lock").exists():
        return False
    try:
        with FileLock(folder.path / ".lock", timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # another user's folder
        return False


def unwritable_refusal(folder: RunFolder, error: OSError) -> Refusal:
    """Return the refusal for a run folder that cannot be written to."""
    fix = "Set another output_dir"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        fix = "Free some space"
    return Refusal(f"Cannot write to output_dir={folder.path}: {error.strerror}. {fix}.")


def check_folder(folder: RunFolder, resolution: Resolution) -> list[str]:
    """Refuse a folder whose contents this run would overwrite and cannot resume. Otherwise return any warnings."""
    present = [path.name for path in _written_paths(folder, resolution) if path.exists()]
    if not folder.config_file.exists():  # asked last, as another node may be writing it, and writes it first
        if present:
            raise Refusal(
                f"{folder.path} is not a run folder, and a run would overwrite its {', '.join(present)}. "
                "Set another output_dir."
            )
        return []
    try:
        earlier = folder.read_config()
    except Refusal as error:
        raise Refusal(f"{error} A run there would overwrite it. Set another output_dir.") from error
    if not folder.has_trained:
        return []

    differences = _differences(folder, earlier, resolution)
    is_resized = has_other_length(earlier, resolution)
    if is_resized and not _differences(folder, earlier, resolution, ignored=SCHEDULE_KEYS):
        differences = []
    edited = []
    # Without a checkpoint the run starts again, and nothing is left of what the earlier files taught it.
    if folder.checkpoint_steps() or folder.final.exists():
        edited = _edited_files(folder, resolution)
    if differences or (edited and not resolution.config.allow_changed_files):
        lines = [f"{folder.path} holds a run that differs from this one:", *differences, *edited]
        raise Refusal("\n  ".join(lines) + "\n" + _advice_for_conflict(folder, bool(differences), bool(edited)))
    if is_resized:
        plan_length_change(folder, earlier, resolution)
    elif is_finished(folder):
        return []

    warnings = [f"The run goes on from its checkpoint, although {line}." for line in edited]
    if is_resized:
        warnings += [
            f"{file} reads max_steps, and the steps so far saw the old value. If that changes what is learned, the "
            "run will differ from one that had this length from the start."
            for file in code_that_reads_length(resolution)
        ]
    before = earlier.hardware.compute_dtype
    now = resolution.run.hardware.compute_dtype
    if before != now and folder.checkpoint_steps():
        warnings.append(
            f"The run computed in {before} and continues in {now}, so it will differ from an uninterrupted one."
        )
    return warnings


def find_length_change(folder: RunFolder, resolution: Resolution) -> LengthChange | None:
    """Return how the folder's run takes on another length, or None if it has none. `check_folder` has accepted it."""
    if not folder.config_file.exists() or not folder.has_trained:
        return None
    earlier = folder.read_config()
    if not has_other_length(earlier, resolution):
        return None
    return plan_length_change(folder, earlier, resolution)


def describe_folder(folder: RunFolder, resolution: Resolution) -> list[str]:
    """Return the lines that say what training would do with the run in the folder, if any. Refuse as it would."""
    if not folder.config_file.exists() or not folder.has_trained:
        return []
    warnings = check_folder(folder, resolution)
    if change := find_length_change(folder, resolution):
        outcome = change.describe(folder)
    elif is_finished(folder):
        outcome = f"{folder.path} has already finished, and would be left as it is."
    elif steps := folder.checkpoint_steps():
        outcome = f"{folder.path} holds an unfinished run, which goes on from the checkpoint of step {steps[-1]}."
    else:
        outcome = f"{folder.path} holds an unfinished run without a checkpoint, which starts again."
    return [outcome, *warnings]


def check_inputs(resolution: Resolution, expected: Mapping[str, str]) -> None:
    """Refuse a sweep's job whose inputs are not the `expected` ones, with which all its jobs were checked."""
    if not expected:
        return
    found = input_hashes(resolution)
    for name in expected:
        if found.get(name) == expected[name]:
            continue
        if name == "data" and resolution.data and resolution.data.has_fingerprint(expected[name]):
            continue  # an earlier release queued the job
        change = _describe_change(name, resolution)
        if name == "data" and resolution.data and resolution.config.output_dir:
            folder = RunFolder(Path(resolution.config.output_dir))  # it has a record if the job has run before
            if images := changed_image_lines(folder, resolution.data):
                change += f" ({'; '.join(images)})"
        raise Refusal(
            f"Since the sweep began, {change}, so this job would not be comparable with the others. "
            "Undo the change and repeat the command, or start again with another hydra.sweep.dir."
        )


def input_hashes(resolution: Resolution) -> dict[str, str]:
    """Return the hashes of the run's data, model and other input files, which must not change during a sweep."""
    from runner.check.input_files import files_digest

    inputs = dict(resolution.fingerprints)
    if not inputs:
        return inputs
    if files := files_digest(resolution.input_files):
        inputs["files"] = files
    return inputs


def begin_attempt(folder: RunFolder, resolution: Resolution, change: LengthChange | None = None) -> None:
    """Clear away the last attempt's leftovers, make any `change` of length, and write config.yaml and inputs.json.

    Rows and functions from Python are copied in. The caller holds the lock, and has called `check_folder`.
    """
    try:
        for unfinished in folder.path.glob(".*.*[0-9].partial"):
            if unfinished.name.startswith((".config.yaml.", ".inputs.json.", ".result.json.")):
                unfinished.unlink()
        if change:
            from runner.launch.extension import apply_length_change  # imports torch

            apply_length_change(folder, change)
        if folder.config_file.exists() and not folder.checkpoint_steps():
            is_other = not folder.has_trained and _differences(folder, folder.read_config(), resolution)
            if is_other or _edited_files(folder, resolution):
                folder.metrics_file.unlink(missing_ok=True)  # its first evaluation was of another run
            folder.images_file.unlink(missing_ok=True)  # it starts again, and nothing is left of what it saw
        forget_outdated_limits(folder, resolution.config)
        config = config_from_run(resolution.run)
        copy_inputs(asdict(config), folder.path)
        folder.write_config(config)
        record: dict[str, Any] = {"format_version": FORMAT_VERSION, **resolution.fingerprints}
        if resolution.data is not None:
            record |= {
                "sources": sources_digest(resolution.run.data.all_sources),
                "steps": count_steps(resolution.run.steps, resolution.data),
                "files": resolution.input_files,
                "data_notes": [without_credentials(note) for note in resolution.data.notes],
                "plugins_change_model": Plugins(resolution.config.plugins).modifies_model,
                "chat": resolution.data.starts_with_chat(),
            }
            if resolution.data.has_images:  # for the model card and the export
                record["images"] = True
        atomic_write(folder.inputs_file, json.dumps(record) + "\n")
        folder.result_file.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable_refusal(folder, error) from error


def _written_paths(folder: RunFolder, resolution: Resolution) -> list[Path]:
    """Return the files and folders that the run would overwrite, beside config.yaml."""
    paths = [folder.metrics_file, folder.samples_file, folder.result_file, folder.inputs_file]
    paths += [folder.out_of_memory_file, folder.checkpoints, folder.final, folder.start, folder.earlier]
    if resolution.run.qat:
        paths.append(folder.quantized)
    if resolution.config.rollout.backend == "vllm":
        paths.append(folder.path / "rollout")
    return paths


def _differences(
    folder: RunFolder, earlier: RunConfig, resolution: Resolution, ignored: Collection[str] = ()
) -> list[str]:
    """Return a line for each input, and each key but the `ignored`, in which this run differs from the folder's."""
    before = training_keys(earlier)
    now = training_keys(resolution.config)
    if before["rl_method.name"] != now["rl_method.name"]:  # the other method's keys would only bury this
        return [f"rl_method was {before['rl_method.name']} and is {now['rl_method.name']}"]
    changed_keys = [key for key in before | now if before.get(key) != now.get(key) and key not in ignored]

    stored = read_inputs(folder)
    input_lines = []
    for name, fingerprint in resolution.fingerprints.items():
        is_same_data = name == "data" and resolution.data and resolution.data.has_fingerprint(stored.get(name))
        if is_same_data or stored.get(name) == fingerprint:
            changed_keys = [key for key in changed_keys if not _is_location_key(key, name)]
        elif name in stored:
            line = _describe_change(name, resolution)
            commit = re.match(r"[0-9a-f]{40}", str(stored[name]))
            if name == "model" and commit:
                line += f"; they were those of model.revision={commit[0]}"
            input_lines.append(line)

    key_lines = [
        f"{key} was {_format_value(before.get(key))} and is {_format_value(now.get(key))}" for key in changed_keys
    ]
    return key_lines + input_lines


def _describe_change(name: str, resolution: Resolution) -> str:
    """Return what it means that the hash of the input `name` has changed."""
    if name == "data" and resolution.data and resolution.data.has_images:
        return "the data has other rows, images or tokens than before"
    return CHANGED_INPUT[name]


def _edited_files(folder: RunFolder, resolution: Resolution) -> list[str]:
    """Return a line for each input file that has changed since the folder's run read it.

    A run of an earlier release has no record of its files, and so none of them has changed.
    """
    from runner.check.input_files import changed_files

    stored = read_inputs(folder)
    if resolution.data is None:
        return []
    lines = changed_files(stored.get("files") or {}, resolution.input_files)
    if len(lines) > MAX_NAMED_FILES:
        lines = [*lines[:MAX_NAMED_FILES], f"{len(lines) - MAX_NAMED_FILES:,} more files differ"]
    # The fingerprint of cached data covers all its images, and that of a stream only the first.
    if resolution.run.data.streaming or not resolution.data.has_fingerprint(stored.get("data")):
        lines += changed_image_lines(folder, resolution.data)
    return lines


def _advice_for_conflict(folder: RunFolder, has_other_settings: bool, has_edits: bool) -> str:
    """Return what the user can do about a folder that holds a different run."""
    undo = "Repeat that run's settings"
    if has_edits:
        undo = "Undo the change"
    sentences = [f"{undo} to continue it, or set another output_dir."]
    if is_finished(folder):
        sentences.append(f"To train on from its result, add {override('init_from', folder.path)}.")
    elif has_edits and not has_other_settings:
        sentences.append("To go on from its checkpoint with the change, add allow_changed_files=true.")
    elif has_edits:
        newest = folder.checkpoint(folder.checkpoint_steps()[-1])
        sentences.append(f"To start that new run from its weights, add {override('init_from', newest)}.")
    return " ".join(sentences)


def _is_location_key(key: str, name: str) -> bool:
    """True if the config key only gives the location of the input `name`, which is "data" or "model"."""
    return key in LOCATIONS[name] or (
        name == "data" and key.startswith("data.mix.") and key.endswith((".path", ".revision"))
    )


def _format_value(value: Any) -> str:
    """Format a config value as JSON, for a message."""
    return json.dumps(value, ensure_ascii=False, default=str)
