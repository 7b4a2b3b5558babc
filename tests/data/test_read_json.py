"""The forms that a JSON file takes."""

import json

import pytest

from runner.core.errors import Refusal
from tests.data.tiny import (
    saved,
    texts,
)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("column", [list, lambda cells: dict(enumerate(cells))])
def test_json_saved_by_column(tmp_path, indent, column):
    content = json.dumps({"prompt": column(["q", "r"]), "completion": column([" a", " b"])}, indent=indent)
    assert texts(saved(tmp_path / "data.json", content)) == [("q", " a</s>"), ("r", " b</s>")]


@pytest.mark.parametrize("shift", [0, 1])
def test_a_string_may_span_the_chunks_of_an_array(tmp_path, shift):
    row = {"prompt": "q", "completion": " a", "notes": "x" * shift + '"' * 100_000}
    assert texts(saved(tmp_path / "data.json", json.dumps([row, row]))) == [("q", " a</s>")] * 2


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("by_column", [False, True])
def test_an_object_around_the_rows_may_be_larger_than_a_row(tmp_path, indent, by_column):
    records = [{"text": f"row {number}", "padding": "x" * 2**20} for number in range(9)]
    whole = {"version": 2, "authors": [{"name": "a"}], "data": records, "about": {"rows": 9}}
    if by_column:
        whole = {name: {str(number): row[name] for number, row in enumerate(records)} for name in records[0]}
    path = saved(tmp_path / "data.json", json.dumps(whole, indent=indent))
    assert texts(path, streaming=True) == [("", f"row {number}</s>") for number in range(9)]


@pytest.mark.parametrize("before", ["", "\n\n"])
def test_an_error_far_along_a_line_names_its_own_column(tmp_path, before):
    line = "[" + (json.dumps({"text": "x" * 5000}) + ", ") * 40 + '{"text": oops}]'
    place = f"line {len(before) + 1}: .* at column {line.index('oops') + 1}\\)"
    with pytest.raises(Refusal, match=place):
        texts(saved(tmp_path / "data.json", before + line))
