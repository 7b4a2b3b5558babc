"""A `datasets.ClassLabel` judges an answer by the name of its class, wherever the rows come from."""

import json
import pickle

import datasets
import pytest
import yaml

from runner.api.inputs.staging import staging
from runner.config.schema import RunConfig
from runner.config.sections.data import DataConfig
from runner.config.storage import load_config, to_yaml
from runner.core.errors import Refusal
from runner.core.python_inputs import copy_inputs, relocated
from runner.data.layouts.judgement import parse_label
from runner.data.readers.class_labels import class_names_in, with_class_names
from runner.data.sources import Source
from runner.specs.from_config import data_spec
from tests.data.test_feedback_layouts import best_first, read_file, said


def classed(column, names, numbers, **columns):
    """Return a Dataset whose answers are "0", "1" and so on, with these class numbers."""
    columns = columns or {"completion": [str(index) for index in range(len(numbers))]}
    data = datasets.Dataset.from_dict({"prompt": ["Why?"] * len(numbers), **columns, column: numbers})
    return data.cast_column(column, datasets.ClassLabel(names=names))


def as_parquet(data, folder):
    data.to_parquet(folder / "train.parquet")
    return folder / "train.parquet"


def labels(path, **settings):
    return {said(example.answers[0]): example.label for example in read_file(path, "labels", **settings)}


@pytest.mark.parametrize("origin", ["parquet", "save_to_disk", "hub", "hub stream", "python"])
def test_class_0_may_be_the_good_one_and_minus_1_is_no_label(origin, tmp_path, monkeypatch):
    data = classed("label", ["good", "bad"], [0, 1, -1, 0])
    (tmp_path / "repository").mkdir()
    path = as_parquet(data, tmp_path / "repository")
    if origin == "save_to_disk":
        path = tmp_path / "saved"
        data.save_to_disk(path)
    elif origin == "python":
        with staging() as staged:
            paths = [staged.rows(data, "train_data")]
            copy_inputs(paths, tmp_path)
        (path,) = relocated(paths, tmp_path)
    elif origin.startswith("hub"):
        real = datasets.load_dataset

        def from_copy(path, *arguments, revision, **options):
            return real(str(tmp_path / "repository"), *arguments, cache_dir=str(tmp_path / "hub"), **options)

        monkeypatch.setattr(datasets, "load_dataset", from_copy)
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        path = "someone/thumbs"
    assert labels(path, streaming=origin == "hub stream") == {"0": True, "1": False, "2": None, "3": True}


def test_unknown_names_are_refused_until_their_names_or_numbers_are_given(tmp_path):
    path = as_parquet(classed("label", ["ship", "redo"], [0, 1]), tmp_path)
    with pytest.raises(Refusal, match=r"'ship' is neither.*data\.label_values"):
        labels(path)
    for values in (("ship", "redo"), ("0", "1")):
        assert labels(path, label_values=values) == {"0": True, "1": False}


def test_scores_winners_and_lists_are_read_by_name(tmp_path):
    stars = classed("score", ["1", "10", "2"], [0, 1, 2])  # as `class_encode_column` sorts them
    assert [example.scores[0] for example in read_file(as_parquet(stars, tmp_path), None)] == [1, 10, 2]

    duel = classed("winner", ["1", "0"], [0], response_0=["Left."], response_1=["Right."])
    (pair,) = read_file(as_parquet(duel, tmp_path), "pairs")
    assert list(map(said, pair.answers)) == ["Right.", "Left."]

    answers = datasets.List({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["good", "bad"])})
    row = {"prompt": "Why?", "answers": [{"text": "No.", "label": 1}, {"text": "So.", "label": 0}]}
    listed = datasets.Dataset.from_list([row]).cast_column("answers", answers)
    assert best_first(read_file(as_parquet(listed, tmp_path), None)[0]) == ["So.", "No."]


def test_lists_are_found_as_earlier_versions_of_datasets_wrote_them():
    label = {"_type": "ClassLabel", "names": ["good", "bad"]}
    features = {"a": [{"label": label}], "b": {"_type": "Sequence", "feature": label}, "c": {"_type": "Value"}}
    assert class_names_in(features) == {"a": {"label": ["good", "bad"]}, "b": ["good", "bad"]}


def test_transforms_and_rewards_get_the_number(tmp_path):
    path = as_parquet(classed("label", ["good", "bad"], [0, 1]), tmp_path)
    (tmp_path / "mine.py").write_text("def show(row): return row | {'completion': f\"class {row['label']}\"}")
    assert labels(path, transform=f"{tmp_path}/mine.py:show") == {"class 0": True, "class 1": False}
    assert [json.loads(example.extras)["label"] for example in read_file(path, "prompts")] == [0, 1]


def test_a_row_keeps_its_class_on_the_way_to_a_tokenizing_process():
    ((_, row),) = with_class_names([(1, {"label": 0})], lambda: {"label": ["good", "bad"]})
    assert parse_label(pickle.loads(pickle.dumps(row))["label"]) is True


def test_a_stored_run_keeps_reading_numbers_and_shares_no_cached_rows(tmp_path):
    path = as_parquet(classed("label", ["good", "bad"], [0, 1]), tmp_path)
    new = RunConfig(data=DataConfig(path=str(path)))
    stored = yaml.safe_load(to_yaml(new))
    del stored["compat"]["unnamed_classes"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    old, new = (
        Source(data_spec(config).sources[0], "labels") for config in (load_config(tmp_path / "config.yaml"), new)
    )
    assert labels(path, reads_class_names=old.spec.reads_class_names) == {"0": False, "1": True}
    assert old.identity([]) != new.identity([])


def test_the_same_numbers_from_python_with_other_names_share_no_cached_rows():
    identities = []
    for names in (["good", "bad"], ["bad", "good"]):
        with staging() as staged:
            config = RunConfig(data=DataConfig(path=staged.rows(classed("label", names, [0, 1]), "train_data")))
            identities.append(Source(data_spec(config).sources[0], "labels").identity([]))
    assert identities[0] != identities[1]
