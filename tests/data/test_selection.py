"""Slices of a split, and `data.max_rows`."""

import pytest

from runner.core.errors import Refusal
from tests.data.tiny import jsonl, load, texts, tokenizer

ROWS = [{"text": f"row {number}"} for number in range(50)]


@pytest.fixture
def folder(tmp_path):
    for name, part in (("train-0", ROWS[:7]), ("train-1", ROWS[7:30]), ("train-2", ROWS[30:]), ("test", ROWS[-3:])):
        jsonl(tmp_path / "set" / f"{name}.jsonl", part)
    return tmp_path / "set"


def read(path, **settings):
    return [text.removesuffix("</s>") for _, text in texts(path, **settings)]


@pytest.mark.parametrize("bounds", [":2%", "5%:25%", "5:33", "-10%:", "40:", ":-45"])
def test_a_slice_takes_the_rows_that_datasets_takes(folder, bounds):
    from datasets.arrow_reader import ReadInstruction

    (taken,) = ReadInstruction.from_spec(f"train[{bounds}]").to_absolute({"train": len(ROWS)})
    expected = [row["text"] for row in ROWS[taken.from_ : taken.to]]
    assert read(folder, split=f"train[{bounds}]") == expected
    assert read(jsonl(folder.parent / "one.jsonl", ROWS), split=f"train[{bounds}]", streaming=True) == expected


def test_two_slices_of_one_file_train_and_evaluate(tmp_path):
    data = load(jsonl(tmp_path / "all.jsonl", ROWS), "completions", split="train[:90%]", eval_split="train[90%:]")
    assert data.train_rows == 45 and tokenizer().decode(data.eval[0].completions[0].ids) == "row 45</s>"


@pytest.mark.parametrize("streaming", [False, True])
def test_max_rows_takes_the_first_rows_in_every_epoch_and_leaves_the_evaluation(folder, streaming):
    data = load(folder, "completions", max_rows=9, eval_split="test", batch_size=9, streaming=streaming)
    for batch, _ in zip(data.batches(), range(3), strict=False):
        assert sorted(tokenizer().decode(g.completions[0].ids) for g in batch) == [f"row {i}</s>" for i in range(9)]
    assert len(data.eval) == 3 and any("data.max_rows" in note for note in data.notes)
    assert read(folder, split="train[28:]", max_rows=3, streaming=streaming) == ["row 28", "row 29", "row 30"]


@pytest.mark.parametrize("split", ["train[2%]", "train[:200%]", "train[a:b]"])
def test_a_slice_that_cannot_be_read(folder, split):
    with pytest.raises(Refusal, match=r"Write one as in train\[:2%\]"):
        load(folder, "completions", split=split)
