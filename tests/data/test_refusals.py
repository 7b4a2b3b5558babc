"""Bad input gets a message with the file, the line, the cause and the fix."""

import gzip
import json
import re
import time

import pytest

from runner.core.errors import Refusal
from runner.data.records import MAX_ROW_SIZE
from tests.data.tiny import assistant, jsonl, load, rows, text_pairs, tokenizer, user

GOOD = json.dumps(text_pairs(1)[0]).encode() + b"\n"


def pair(**changes):
    return json.dumps({"prompt": "p", "chosen": " a", "rejected": " b", **changes}).encode()


BAD_LINES = {
    "not valid JSON": b'{"prompt": "p", "chosen": " a"',
    "expected a JSON object": b'"just text"',
    "'rejected' is missing": b'{"prompt": "p", "chosen": " a"}',
    "'chosen' is missing or null": pair(chosen=None),
    "chosen is True": pair(chosen=True),
    "the prompt is empty": pair(prompt=" "),
    "appears twice": b'{"prompt": "p", "chosen": " a", "rejected": " b", "chosen": " c"}',
    "differ only in case": pair(Chosen=" c"),
    "has the role 'narrator'": pair(prompt=[{"role": "narrator", "content": "x"}]),
    "type 'video_url'": pair(prompt=[user([{"type": "video_url", "video_url": "x"}])]),
    "differ in a turn that is not the assistant's": pair(
        chosen=[user("a"), assistant("x")], rejected=[user("b"), assistant("x")]
    ),
    "leaves out its tool calls": pair(chosen=[assistant("", tool_calls=[{"name": "lookup", "arguments": "{}"}])]),
    "margin 'wide'": pair(margin="wide"),
    "surrogate": pair(chosen="\ud83d"),
    "0xe9 is not valid": '{"prompt": "Él va a Ávila", "chosen": " caf'.encode() + b'\xe9", "rejected": " b"}',
    "nested more than": pair()[:-1] + b', "x": ' + b"[" * 100 + b"]" * 100 + b"}",
    "levels deep": b'{"x": ' + b"[" * 1_000_000,
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_malformed_row_stops_the_run_unless_skipped(tmp_path, cause):
    (path := tmp_path / "data.jsonl").write_bytes(GOOD + b"\n" + BAD_LINES[cause] + b"\n" + GOOD)
    with pytest.raises(Refusal, match=f"data.jsonl, line 3: .*{re.escape(cause)}.*data.skip_bad_rows=true"):
        load(path, "pairs")
    data = load(path, "pairs", skip_bad_rows=True)
    assert data.train_rows == 2
    assert any(note.startswith("Skipped 1 row as malformed") and "line 3" in note for note in data.notes)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "p", "chosen": " a"}\n' + GOOD, "line 1: the column 'rejected' is missing"),
        (
            "a.csv",
            b'prompt,chosen,rejected\n"two\nlines",a,b\np,a,b,c\n',
            "line 4: it has 4 cells but the header has 3",
        ),
        ("a.csv", b"prompt,chosen,rejected\np,a\n", "line 2: the column 'rejected' is missing"),
        ("a.csv", b'prompt,chosen,rejected\np,"open,b\nq,a,b\n', "line 2: its quotes do not pair up"),
        ("a.csv", b"prompt,chosen,chosen\np,a,b\n", "line 1: the header names the column 'chosen' twice"),
        ("a.csv", b"prompt,completion,label\np,a,maybe\n", "line 2: the label 'maybe' is neither"),
        ("a.csv", b"prompt,chosen,rejected\n", "No training row is left"),
        ("a.json", b"[\n" + GOOD + b',{"prompt": oops}\n]', r"line 3: it is not valid JSON"),
        ("a.json", b"[\n" + GOOD, "ends before the array's closing"),
        ("a.json", b"[" * 100_000, "nested more than"),
        ("a.jsonl", b"", "No training row is left"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl.gz", gzip.compress(GOOD * 50)[:-20], "cannot be read.*complete"),
        ("a.parquet", GOOD, "cannot be read"),
        ("a.arrow", GOOD, "cannot be read"),
        ("a.xlsx", b"PK", r"cannot be read.*no \.xlsx workbook"),
        ("a.docx", b"PK", "no known extension"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=message) as refusal:
        load(tmp_path / name, "labels")
    assert name in str(refusal.value)


def test_an_array_longer_than_the_read_buffer_keeps_its_line_numbers(tmp_path):
    records = [{**row, "chosen": "é\\" * 40} for row in text_pairs(1500)] + [{"prompt": "p", "chosen": "a"}]
    (path := tmp_path / "data.json").write_text(json.dumps(records, indent=1))
    with pytest.raises(Refusal, match=f"line {2 + 5 * 1500}: the column 'rejected'"):
        load(path, "pairs")


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '{"text": "%s"}\n'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text\n%s\n"), ("a.txt", "%s\n")],
)
def test_a_huge_row_is_refused_before_it_is_tokenized(tmp_path, name, form):
    (tmp_path / name).write_text(form % ("ab " * (MAX_ROW_SIZE // 3 + 9)))
    start = time.process_time()
    with pytest.raises(Refusal, match="larger than 8 MiB"):
        load(tmp_path / name, "text")
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    ("columns", "kind", "message"),
    [
        (["q", "a"], "completions", "columns are 'q', 'a'.*'data.columns={question:q,completion:a}'"),
        (["prompt", "best", "worst"], "pairs", "'data.columns={prompt:prompt,chosen:best,rejected:worst}'"),
        (["question", "answer", "response"], "completions", "data.columns.completion=answer or .*=response"),
        (["prompt", "text"], "completions", "ambiguous.*data.columns.completion=text"),
        (["prompt", "completion", "chosen", "rejected"], "completions", "ambiguous.*data.columns.chosen=chosen"),
        (["prompt", "completion"], "pairs", "can serve rl_method=sft, grpo, gdpo, rloo"),
        (["text"], "labels", "can serve rl_method=pretrain, sft"),
    ],
)
def test_layout_that_is_unknown_ambiguous_or_unfit(tmp_path, columns, kind, message):
    path = jsonl(tmp_path / "data.jsonl", [{name: f"some {name}" for name in columns}])
    with pytest.raises(Refusal, match=message):
        load(path, kind)


def test_the_suggested_columns_settle_an_ambiguity(tmp_path):
    path = jsonl(tmp_path / "data.jsonl", [{"prompt": "p", "text": " t", "label": "poem"}])
    (group,) = rows(path, "completions", columns={"completion": "text", "label": None})
    assert tokenizer().decode(group.completions[0].ids) == " t</s>"
    with pytest.raises(Refusal, match=r"no column 'txet'.*Did you mean text"):
        load(path, "completions", columns={"completion": "txet"})


def test_an_unfit_layout_is_refused_although_its_tokens_are_cached(tmp_path):
    path = jsonl(tmp_path / "data.jsonl", [{"prompt": "p", "completion": " c"}])
    load(path, "completions")
    with pytest.raises(Refusal, match="can serve"):
        load(path, "pairs")


def test_missing_file_and_keys_that_do_not_apply(tmp_path):
    path = jsonl(tmp_path / "data.jsonl", text_pairs(2))
    with pytest.raises(Refusal, match=r"does not exist.*Did you mean data\.jsonl"):
        load(tmp_path / "dta.jsonl", "pairs")
    for setting in ({"split": "test"}, {"config": "en"}, {"text_unit": "file"}):
        with pytest.raises(Refusal, match=next(iter(setting))):
            load(path, "pairs", **setting)


def test_rows_that_teach_nothing_are_dropped_and_counted(tmp_path):
    useless = [
        {"prompt": "p", "chosen": c, "rejected": r} for c, r in (("", " b"), (" a", " \n"), (" a", " a"), ("</s>", "b"))
    ]
    data = load(jsonl(tmp_path / "data.jsonl", text_pairs(1) + useless), "pairs")
    notes = "\n".join(data.notes)
    assert data.train_rows == 1
    assert re.search(r"Dropped 3 rows: a completion is empty \(first: .*line 2\)", notes)
    assert re.search(r"Dropped 1 row: chosen equals rejected \(.*line 4\)", notes)
    with pytest.raises(Refusal, match=r"(?s)No training row is left.*chosen equals rejected"):
        load(jsonl(tmp_path / "useless.jsonl", useless), "pairs")
