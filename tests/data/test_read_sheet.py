"""Excel workbooks."""

from datetime import datetime

import openpyxl
import pytest

from runner.core.errors import Refusal
from tests.data.tiny import load, saved, texts


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_cells_are_read_as_text(tmp_path):
    cells = {
        "007": "007",
        3: "3",
        4.0: "4",
        0.1 + 0.2: "0.3",
        datetime(2024, 5, 6): "2024-05-06",
        "a_x000D_\nb é": "a\nb é",
    }
    rows = [
        ["Export of May"],
        [],
        [None, " Prompt", "completion", "Label"],
        *([None, "p", cell, True] for cell in cells),
        [],
    ]
    path = workbook(tmp_path / "data.xlsx", Notes=[["Read me first"]], Answers=rows)
    assert texts(path, "labels") == [("p", f"{text}</s>") for text in cells.values()]
    assert "'Answers' is read" in "".join(load(path, "labels").notes)


def test_a_sheet_is_a_split(tmp_path):
    path = workbook(tmp_path / "data.xlsx", May=[["text"], ["one"]], June=[["text"], ["two"]])
    with pytest.raises(Refusal, match=r"several of its sheets.*'May', 'June' with data\.split"):
        load(path, "completions")
    assert texts(path, split="june", eval_split="May") == [("", "two</s>"), ("", "one</s>")]
    with pytest.raises(Refusal, match="no sheet 'July'"):
        load(path, "completions", split="July")


def test_a_cell_with_an_error_is_not_taught(tmp_path):
    with pytest.raises(Refusal, match="row 3: the cell B3 holds the error #N/A"):
        load(workbook(tmp_path / "data.xlsx", S=[["prompt", "completion"], ["p", "a"], ["q", "#N/A"]]), "completions")


def test_a_workbook_beside_the_file_that_was_saved_from_it_is_left_out(tmp_path):
    (folder := tmp_path / "set").mkdir()
    workbook(folder / "data.xlsx", S=[["text"], ["one"]])
    assert texts(folder) == [("", "one</s>")]
    saved(folder / "data.csv", "text\none\n")
    assert texts(folder) == [("", "one</s>")] and "a workbook is not read" in load(folder, "completions").notes[0]
