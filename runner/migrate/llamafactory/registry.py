"""Looks up the data sets of a LLaMA-Factory config in `dataset_info.json`, and turns each entry into a source."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.sections.data import SourceConfig
from runner.core.errors import Refusal, did_you_mean
from runner.data.providers.llamafactory import DatasetInfo
from runner.migrate.data import folder_of
from runner.migrate.json_files import read_json_file
from runner.migrate.translation import KeyReader

FILE_NAME = "dataset_info.json"
DEFAULT_FOLDER = "data"
COLUMNS_BY_FORMATTING = {
    "alpaca": ("prompt", "query", "response", "history", "system", "tools", "images", "chosen", "rejected", "kto_tag"),
    "sharegpt": ("messages", "system", "tools", "images", "chosen", "rejected", "kto_tag"),
}
COLUMNS_BY_FORMATTING["openai"] = COLUMNS_BY_FORMATTING["sharegpt"]
TAGS = ("role_tag", "content_tag", "user_tag", "assistant_tag", "observation_tag", "function_tag", "system_tag")
_MIRRORS = ("ms_hub_url", "om_hub_url")


@dataclass(frozen=True)
class Dataset:
    """One data set that a config names."""

    entry: KeyReader  # of its entry in dataset_info.json
    source: SourceConfig
    num_samples: int | None

    def has(self, column: str) -> bool:
        """True if the entry names a column of this kind, such as `images`."""
        return bool(self.source.dataset_info.get(column))


class Registry:
    """The data sets that a config's `dataset_dir` describes."""

    def __init__(self, keys: KeyReader, config_folder: Path) -> None:
        """Read the `dataset_info.json` of the config in `config_folder`, or refuse if it is not there."""
        self._keys = keys
        self._folder = Path()
        self._name = "dataset_dir"
        self._entries: Any = None  # None: every name is that of a data set on the hub
        if isinstance(keys.values.get("dataset_dir"), dict):
            self._entries = keys.take("dataset_dir")
        elif (given := keys.take("dataset_dir", None, str)) != "ONLINE":
            self._folder = _find_folder(given, config_folder)
            self._name = str(self._folder / FILE_NAME)
            self._entries = read_json_file(self._folder / FILE_NAME)
            if not isinstance(self._entries, dict):
                raise Refusal(f"{self._name} must hold an object with an entry for each data set.")

    def dataset(self, name: str) -> Dataset:
        """Return the data set of this name, and account for every key of its entry. Refuse an unknown name."""
        if self._entries is None:
            values = {"hf_hub_url": name}
        elif name in self._entries:
            values = self._entries[name]
        else:
            hint = did_you_mean(name, list(map(str, self._entries))) or " Add an entry for it."
            raise Refusal(f"{self._name} has no data set {name}.{hint}")

        entry = KeyReader(values, self._keys.translation, f"{FILE_NAME}: {name}.")
        source = self._locate(entry)
        source.dataset_info = self._reading(entry, name)
        num_samples = entry.take("num_samples", None, int)
        entry.record_not_needed("file_sha1", "LLaMA-Factory does not check it")
        entry.finish()
        return Dataset(entry, source, num_samples)

    def _locate(self, entry: KeyReader) -> SourceConfig:
        """Return a source with the path of an entry. Of several locations, the one that LLaMA-Factory prefers wins."""
        split = entry.take("split", "train", str)
        source = SourceConfig()
        if split != "train":
            source.split = split

        mirror = next((key for key in _MIRRORS if entry.values.get(key)), None)
        if entry.values.get("hf_hub_url") or mirror:
            if not entry.values.get("hf_hub_url"):
                entry.record_lost(str(mirror), "The name is looked up on the Hugging Face hub. Download the files.")
            source.path = entry.take("hf_hub_url", entry.values.get(str(mirror)), str)
            if not Path(source.path).exists() and (self._folder / source.path).is_dir():
                source.path = str(self._folder / source.path)
            if folder := entry.take("folder", None, str):
                source.path = folder_of(source.path, folder)
            else:
                source.config = entry.take("subset", None, str)
        elif script := entry.take("script_url", None, str):
            entry.record_lost("script_url", "No loading script is run. Save its rows to a file, and name that.")
            source.path = str(self._folder / script)
        elif address := entry.take("cloud_file_name", None, str):
            source.path = address
        elif file := entry.take("file_name", None, str):
            source.path = str(self._folder / file)
            if Path(source.path).is_dir():  # all of its files, whichever split their names suggest
                source.path += "/*"
            for key in ("subset", "folder"):
                entry.record_not_needed(key, "LLaMA-Factory reads them for data on a hub only")
        else:
            raise Refusal(f"{entry.prefix}file_name is missing. Name the file, or give a hf_hub_url.")

        for key in (*_MIRRORS, "script_url", "cloud_file_name", "file_name"):
            if entry.is_unread(key):
                entry.record_not_needed(key, "the rows are read from one place")
        return source

    def _reading(self, entry: KeyReader, name: str) -> dict[str, Any]:
        """Return the `data.dataset_info` of an entry: its formatting, and all else that is not the default."""
        keys = self._keys
        formatting = entry.take("formatting", "alpaca", str)
        if formatting not in COLUMNS_BY_FORMATTING:
            raise Refusal(f"{entry.prefix}formatting is one of {', '.join(COLUMNS_BY_FORMATTING)}.")
        settings = _named(entry, "columns", COLUMNS_BY_FORMATTING[formatting])
        if formatting == "alpaca":
            entry.record_not_needed("tags", "the Alpaca format has no turns")
        else:
            settings |= _named(entry, "tags", TAGS)
        if formatting == "openai":
            entry.note("formatting", "LLaMA-Factory adds `detailed thinking off` to the system text. That is left out.")
        _keep_columns_of_stage(settings, entry, name)

        row_kind = keys.translation.config.rl_method.row_kind
        if row_kind == "text":
            if formatting != "alpaca":
                raise Refusal(f"The data set {name} holds chats, and stage pt trains on documents. Use stage sft.")
            formatting = "text"
            settings = {key: settings[key] for key in ("prompt", "query") if key in settings}
        if row_kind == "completions":
            settings["mask_history"] = keys.take("mask_history", False, bool)
        if settings.get("images") and not entry.values.get("hf_hub_url"):
            settings["media_dir"] = keys.take("media_dir", str(self._folder), str)

        defaults = dataclasses.asdict(DatasetInfo())
        return {"formatting": formatting} | {key: value for key, value in settings.items() if value != defaults[key]}


def _find_folder(given: str | None, config_folder: Path) -> Path:
    """Return the folder with `dataset_info.json`, or refuse.

    LLaMA-Factory looks from the working folder. Its users run it from a folder that holds the config at some depth, so
    the config's folder and those above it are tried next. A folder that is found there is returned as an absolute
    path, so that the experiment also runs from where LLaMA-Factory did. Without a `dataset_dir`, the file may also lie
    beside the config.
    """
    name = Path(given or DEFAULT_FOLDER).expanduser()
    if str(name).startswith("REMOTE:"):
        raise Refusal(f"dataset_dir is on the hub. Download its {FILE_NAME}, and name that folder in dataset_dir.")
    beside = config_folder.resolve()
    folders = [name, beside / name]
    if given is None:
        folders.append(beside)
    folders += [root / name for root in beside.parents]
    for folder in folders:
        if (folder / FILE_NAME).is_file():
            return folder
    raise Refusal(
        f"{name / FILE_NAME} is not there, and it describes the config's data sets. Convert in the folder where "
        "LLaMA-Factory ran, or name the folder with that file in dataset_dir."
    )


def _named(entry: KeyReader, key: str, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the `columns` or the `tags` of an entry. If it gives any, LLaMA-Factory drops the defaults of the rest."""
    if key not in entry.values:
        return {}
    section = entry.section(key)
    named = {name: section.take(name, None, str) for name in names}
    for name in section.values:
        if name in ("videos", "audios") and section.values[name]:
            section.record_lost(name, "Only text and images are trained on.")
        elif section.is_unread(name):
            section.record_not_needed(name, "LLaMA-Factory does not read it in this format")
    return named


def _keep_columns_of_stage(settings: dict[str, Any], entry: KeyReader, name: str) -> None:
    """Remove from `settings` the judgements that the stage does not read, and refuse a data set that it cannot use."""
    row_kind = entry.translation.config.rl_method.row_kind
    is_ranking = entry.take("ranking", False, bool)
    if row_kind == "pairs":
        if not (is_ranking and settings.get("chosen") and settings.get("rejected")):
            raise Refusal(
                f'This stage trains on pairs, so the data set {name} needs "ranking": true, and "chosen" and '
                '"rejected" among its columns.'
            )
        settings.pop("response", None)
        settings.pop("kto_tag", None)
        return

    if is_ranking:
        raise Refusal(f"The data set {name} holds pairs, which LLaMA-Factory reads in the stages dpo and rm only.")
    settings.pop("chosen", None)
    settings.pop("rejected", None)
    if row_kind == "labels" and not settings.get("kto_tag"):
        raise Refusal(
            f'Stage kto trains on labelled answers, so the data set {name} needs "kto_tag" among its columns.'
        )
    if row_kind == "completions" and settings.get("kto_tag"):
        raise Refusal(f"The data set {name} holds labelled answers, which LLaMA-Factory reads in the stage kto only.")
