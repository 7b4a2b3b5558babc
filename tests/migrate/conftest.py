"""Converts configs of LLaMA-Factory, in a working folder that is laid out as its users lay theirs out."""

import json
from pathlib import Path

import pytest
import yaml

import runner
from runner.cli.compose import with_config_file
from runner.config.composition.compose import compose


@pytest.fixture
def llamafactory(tmp_path, monkeypatch):
    """A function from data sets and keys to the config that the printed file composes to, and the conversion.

    A data set is its entry in dataset_info.json. With `rows`, those are written to its file.
    """
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()

    def convert(datasets, gpus=1, **keys):
        entries = {}
        for name, entry in datasets.items():
            entries[name] = {key: value for key, value in entry.items() if key != "rows"}
            if "rows" in entry:
                entries[name].setdefault("file_name", f"{name}.json")
                Path("data", entries[name]["file_name"]).write_text(json.dumps(entry["rows"]))
        Path("data/dataset_info.json").write_text(json.dumps(entries))
        given = {"model_name_or_path": "org/model", "do_train": True, "dataset": next(iter(datasets))} | keys
        Path("train.yaml").write_text(yaml.safe_dump(given))
        result = runner.convert("train.yaml", gpus=gpus)
        Path("mine.yaml").write_text(result.text)
        return compose([*with_config_file(["mine.yaml"]), f"cache_dir={tmp_path / 'cache'}"]), result

    return convert
