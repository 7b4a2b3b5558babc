"""CSV and TSV files that are easily taken for something else."""

import pytest

from runner.core.errors import Refusal
from tests.data.tiny import (
    load,
    rows,
    saved,
    texts,
    trained_runs,
)


def test_a_tsv_that_quotes_nothing_keeps_its_quotes(tmp_path):
    pairs = [('"Hi" means?', " hello"), ("Say it:", '"Hi"'), ('"Open', " quote")]
    path = saved(tmp_path / "data.tsv", "prompt\tcompletion\n" + "".join(f"{p}\t{c}\n" for p, c in pairs))
    assert [p + c for p, c in texts(path)] == [f"{p}{c}</s>" for p, c in pairs]


@pytest.mark.parametrize("name", ["data.tsv", "data.csv"])
def test_a_table_of_one_column_has_no_delimiter(tmp_path, name):
    path = saved(tmp_path / name, 'text\nOne, two; three\n"Four, ""five"""\n')
    assert texts(path) == [("", "One, two; three</s>"), ("", 'Four, "five"</s>')]


@pytest.mark.parametrize("answer", ['{"from": "Paris", "to": "Rome"}', '{"role": "admin"}', '{"value": 3'])
def test_an_answer_in_json_is_not_a_chat_turn(tmp_path, answer):
    path = saved(tmp_path / "data.csv", 'question,answer\nq,"{}"\n'.format(answer.replace('"', '""')))
    assert trained_runs(rows(path, "completions")[0]) == [f"{answer}<|im_end|>\n"]


def test_a_quote_that_never_closes_is_not_taken_for_text(tmp_path):
    with pytest.raises(Refusal, match="line 3: its quotes do not pair up"):
        load(saved(tmp_path / "data.tsv", 'prompt\tcompletion\nq\ta\nr\t"open\n'), "completions")
