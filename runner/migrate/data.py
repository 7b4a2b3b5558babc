"""Turns the peers' data sets into our sources, whatever their rows hold."""

import dataclasses
from pathlib import Path

from runner.config.sections.data import DataConfig, SourceConfig
from runner.core.errors import Refusal
from runner.data.readers.paths import is_hub_id
from runner.migrate.translation import KeyReader

EVERY_ROW = 10**9  # as data.max_eval_rows


def set_sources(data: DataConfig, sources: list[SourceConfig]) -> None:
    """Make `sources` the training data: several as a mix, and one through the section's own keys."""
    if len(sources) > 1:
        data.mix = sources
        return
    for field in dataclasses.fields(SourceConfig):
        value = getattr(sources[0], field.name)
        if hasattr(data, field.name) and value is not None:
            setattr(data, field.name, value)


def dataset_entries(keys: KeyReader, key: str) -> list[KeyReader]:
    """Return a reader for each data set that is listed under a key."""
    given = keys.take(key, [])
    if not isinstance(given, list):
        given = [given]
    entries = []
    for index, entry in enumerate(given):
        if isinstance(entry, str):
            entry = {"path": entry}
        entries.append(KeyReader(entry, keys.translation, f"{key}.{index}."))
    return entries


def named_source(entry: KeyReader) -> SourceConfig:
    """Return a source with the `path` and the `split` of an entry of `datasets`."""
    path = entry.take("path", None, str)
    if not path:
        raise Refusal(f"{entry.prefix}path is missing. Name the data set.")
    return SourceConfig(path=path, split=entry.take("split", None, str))


def sources_by_file(entry: KeyReader, source: SourceConfig) -> list[SourceConfig]:
    """Read the rest of an entry as `load_dataset` does, and return `source`, or a copy for each of its `data_files`."""
    path = source.path
    files = _files_of_split(entry, source)
    revision = entry.take("revision", None, str)
    name = entry.take("name", None, str)
    is_hub = is_hub_id(path)
    if is_hub and not files:
        source.config = name
        source.revision = revision
    if (not is_hub or files) and source.split == "train":
        source.split = None  # what datasets calls the rows of files
    if is_hub and "/" in path:
        files = [_hub_url(file, path, revision) for file in files]
    entry.record_not_needed("trust_remote_code", "datasets runs no loading scripts")
    entry.finish()
    if not files:
        return [source]
    return [dataclasses.replace(source, path=file) for file in files]


def _files_of_split(entry: KeyReader, source: SourceConfig) -> list[str]:
    """Return an entry's `data_files`. If it lists them by split, take those of the source's, whose slice remains."""
    files: list[str]
    if not isinstance(entry.values.get("data_files"), dict):
        files = entry.take("data_files", [], list[str])
        return files

    name, bracket, rows = (source.split or "train").partition("[")
    files = entry.section("data_files").take(name, [], list[str])
    if not files:
        raise Refusal(f"{entry.prefix}data_files has no files for the split {name}. Add them, or name another split.")
    source.split = f"train{bracket}{rows}"
    return files


def _hub_url(file: str, repository: str, revision: str | None) -> str:
    """Return the URL of a file in a data set of the hub. A URL is returned as it is."""
    if "://" in file:
        return file
    if revision:
        repository += f"@{revision}"
    return f"hf://datasets/{repository}/{file}"


def folder_of(path: str, data_dir: str) -> str:
    """Return the path of the folder `data_dir` in a data set. A `path` such as json only names its files' format."""
    if Path(path).is_dir():
        return f"{path}/{data_dir}"
    if is_hub_id(path):
        return f"hf://datasets/{path}/{data_dir}"
    return data_dir


def hold_out(data: DataConfig, size: float) -> None:
    """Hold out a part of the training rows. As in `datasets`, a `size` of 1 or more is a count, and else a share."""
    if size >= 1:
        data.max_eval_rows = int(size)
        data.eval_fraction = 0.9
    elif size:
        data.max_eval_rows = EVERY_ROW
        data.eval_fraction = size
