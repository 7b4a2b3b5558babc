"""Rows from Python train as the same rows in a file do."""

import datetime
import json
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import runner
from runner.api.inputs.rows import class_names_of
from runner.api.inputs.staging import staging
from runner.data.readers.stored_rows import StoredRows
from runner.data.records import Tally
from runner.specs.data import TextSpec
from tests.api.inputs.notebook import config_without_data, weights
from tests.support.commands import command
from tests.support.images import picture
from tests.support.tiny import pair_rows, write_jsonl


def stored(data):
    with staging() as staged:
        file = StoredRows.at(staged.rows(data, "train_data"))
        return [row for _, row in file.records(TextSpec(), {"prompt"}, Tally())]


def test_a_dataset_and_a_list_train_as_their_file_does(tiny, tmp_path):
    data = datasets.Dataset.from_list(pair_rows()).shuffle(seed=1).select(range(14)).with_format("numpy")
    rows = list(data.with_format(None))
    held_out = pair_rows(seed=5)[:4]
    files = [write_jsonl(tmp_path / name, part) for name, part in (("a.jsonl", rows), ("b.jsonl", held_out))]
    expected = runner.run(tiny.config(f"data.path={files[0]}", f"data.eval_path={files[1]}", "data.eval_fraction=0.1"))
    for given in (data, rows):
        config = config_without_data(tiny, "data.eval_fraction=0.1")
        result = runner.run(config, train_data=given, eval_data=pd.DataFrame(held_out))
        assert weights(result) == weights(expected)
        assert result["eval"]["eval/loss"] == expected["eval"]["eval/loss"]
        assert config.data.path == "builtin:demo"


@pytest.mark.full
def test_pictures_train_as_their_files_do(tiny, tmp_path, monkeypatch):
    rows = [{"prompt": "waa wab", "completion": f"wb{letter}"} for letter in "abcd"]
    for seed in range(4):
        picture(seed).save(tmp_path / f"{seed}.png")
    by_path = [row | {"image": f"{seed}.png"} for seed, row in enumerate(rows)]
    in_memory = [row | {"image": picture(seed)} for seed, row in enumerate(rows)]
    overrides = ("rl_method=sft", f"model.path={tiny.vlm()}", "train.batch_size=4", "train.max_steps=1")
    expected = runner.run(tiny.config(*overrides, f"data.path={write_jsonl(tmp_path / 'rows.jsonl', by_path)}"))
    monkeypatch.chdir(tmp_path)
    for given in (in_memory, datasets.Dataset.from_list(in_memory), by_path):
        assert weights(runner.run(config_without_data(tiny, *overrides), train_data=given)) == weights(expected)


def test_values_are_stored_as_a_file_would_hold_them():
    rows = [
        {"prompt": "é\u2028\n", "n": np.int64(3), "x": np.float32(0.5), "ok": np.bool_(True), "raw": b"\0\xff"},
        {"prompt": ("a",), "ids": torch.tensor([1, 2]), "day": datetime.date(2020, 1, 2), "gone": pd.NA},
    ]
    assert stored(rows) == [
        {"prompt": "é\u2028\n", "n": 3, "x": 0.5, "ok": True, "raw": b"\0\xff"},
        {"prompt": ["a"], "ids": [1, 2], "day": "2020-01-02", "gone": None},
    ]
    frame = pd.DataFrame({"prompt": ["a", None], "n": [1, 2], "x": [0.5, np.nan]}, index=[7, 3])
    assert json.dumps(stored(frame)) == '[{"prompt": "a", "n": 1, "x": 0.5}, {"prompt": null, "n": 2, "x": null}]'


def test_a_dataset_gives_the_rows_that_it_shows():
    data = datasets.Dataset.from_dict({"prompt": ["a", "b", "c"], "label": [1, 0, 1], "n": [1, 2, 3]})
    data = data.cast_column("label", datasets.ClassLabel(names=["bad", "good"])).filter(lambda row: row["n"] != 2)
    assert stored(data.with_format("pandas", columns=["prompt", "label"])) == [
        {"prompt": "a", "label": 1},
        {"prompt": "c", "label": 1},
    ]
    transformed = data.with_transform(lambda batch: {"prompt": [text.upper() for text in batch["prompt"]]})
    assert stored(transformed) == [{"prompt": "A"}, {"prompt": "C"}]
    turns = [{"role": "user", "content": "a"}, {"role": "tool", "content": "b", "name": "f"}]
    assert stored(datasets.Dataset.from_list([{"messages": turns}])) == [{"messages": turns}]


def test_class_names_hold_for_the_columns_that_a_transform_passes_through():
    data = datasets.Dataset.from_dict({"prompt": ["a", "b"], "label": [0, 1]})
    data = data.cast_column("label", datasets.ClassLabel(names=["good", "bad"]))
    kept = data.with_transform(lambda batch: batch | {"prompt": [text.upper() for text in batch["prompt"]]})
    assert class_names_of(kept, "train_data") == {"label": ["good", "bad"]}
    for change in (bool, lambda number: 1 - number):
        changed = data.with_transform(lambda batch, change=change: batch | {"label": list(map(change, batch["label"]))})
        assert class_names_of(changed, "train_data") == {}


def test_a_large_dataset_is_not_copied_into_memory():
    data = datasets.Dataset.from_dict({"text": ["word " * 1000] * 4000})  # 20 MB
    with staging() as staged:
        staged.rows(data.select([0]), "eval_data")  # for its imports
        tracemalloc.start()
        file = Path(staged.rows(data, "train_data"))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < file.stat().st_size / 10


ONE = datasets.Dataset.from_list([{"prompt": "waa"}])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (datasets.DatasetDict(train=ONE, test=ONE), r'train_data=data\["train"\]'),
        (ONE.to_iterable_dataset(), r"stream.take"),
        ((row for row in ONE), r"train_data=list\(rows\)"),
        ({"prompt": ["waa"]}, "from_dict"),
        ("rows.jsonl", "as data.path"),
        ([], "has no rows"),
        (["waa"], "row 1 is 'waa'"),
        ([{"prompt": "waa"}, {"prompt": object()}], "row 2: it holds the object"),
        ([*pair_rows()[:3], {"prompt": "waa"}], "^train_data, row 4: "),
    ],
)
def test_what_cannot_train_is_refused_and_leaves_nothing(tiny, tmp_path, monkeypatch, given, message):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    config = config_without_data(tiny, f"output_dir={tmp_path / 'run'}")
    with pytest.raises(runner.Refusal, match=message):
        runner.run(config, train_data=given)
    assert not [*tmp_path.glob("espalier*"), *tmp_path.glob("run")]


def test_rows_in_the_config_and_from_python_are_refused(tiny):
    with pytest.raises(runner.Refusal, match=r"Both train_data= and data\.path"):
        runner.plan(tiny.config(), train_data=pair_rows())
    with pytest.raises(runner.Refusal, match=r"Both eval_data= and data\.eval_path"):
        runner.plan(tiny.config(f"data.eval_path={tiny.pairs}"), eval_data=pair_rows())


@pytest.mark.full
def test_a_run_resumes_on_its_own_rows_only_also_once_it_has_moved(tiny, tmp_path, capsys):
    rows = pair_rows()
    expected = runner.run(config_without_data(tiny, "data.eval_fraction=0.3"), train_data=rows)
    config = config_without_data(tiny, "data.eval_fraction=0.3", "train.pause_at=1", f"output_dir={tmp_path / 'a'}")
    runner.plan(config, train_data=rows)
    assert not (tmp_path / "a").exists()
    with pytest.raises(runner.RunInterrupted):
        runner.run(config, train_data=rows)
    config.train.pause_at = None
    with pytest.raises(runner.Refusal, match="the data has other rows"):
        runner.run(config, train_data=rows[1:])

    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert weights(runner.run(config, train_data=datasets.Dataset.from_list(rows))) == weights(expected)
    shutil.rmtree(tmp_path / "a")
    command(capsys, tmp_path / "b/config.yaml", "train.pause_at=null", f"output_dir={tmp_path / 'b'}")
    assert weights({"output_dir": tmp_path / "b"}) == weights(expected)

    compared = runner.compare([tmp_path / "b", expected["output_dir"]], tmp_path / "report").rows
    assert len(compared) == 2 and all(row["status"] == "finished" for row in compared)
    assert "from_python" not in (tmp_path / "report/summary.csv").read_text()
