"""The same rows give the same tokens in every format and layout, however the file was saved."""

import csv
import gzip
import io
import json
import lzma
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.core.errors import Refusal
from runner.core.group import Completion, Group
from runner.core.prompt import Prompt
from tests.data.tiny import assistant, jsonl, load, rows, tokenizer, user

AWKWARD = ["007", "NA", "1.50", "null", 'say "hi"; twice, please', "two\nlines", "tab\there", "café – “naïve” €5"]
TRIPLES = [(f"Question {i}, in déjà vu?", (AWKWARD * 3)[i], f"wrong {i}") for i in range(20)]
PLAIN = [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in TRIPLES]
CHAT = [{"prompt": [user(p)], "chosen": [assistant(c)], "rejected": [assistant(r)]} for p, c, r in TRIPLES]


def ids(text):
    return tokenizer().encode(text, add_special_tokens=False)


def expected(sides=2, system=""):
    """Spelled out by hand, in the tiny tokenizer's template."""
    opening = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
    return [
        Group(
            Prompt(ids(f"{opening}<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")),
            [Completion(ids(f"{answer}<|im_end|>\n")) for answer in answers[:sides]],
        )
        for prompt, *answers in TRIPLES
    ]


def table(records, header=None, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n", **dialect})
    writer.writerows([header or records[0], *(record.values() for record in records)])
    return text.getvalue()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def arrow(records, write):
    sink, data = io.BytesIO(), pa.Table.from_pylist(records)
    with write(sink, data.schema) as writer:
        writer.write_table(data)
    return sink.getvalue()


CSV, LINES = table(PLAIN), lines(PLAIN)
FILES = {
    "clean.jsonl": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(PLAIN),
    "indented.json": json.dumps(CHAT, indent=2),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in PLAIN),
    "wrapped.json": json.dumps({"version": 1, "data": PLAIN}, indent=1),
    "clean.csv": CSV,
    "clean.tsv": table(PLAIN, delimiter="\t"),
    "json-cells.csv": table([{key: json.dumps(value) for key, value in row.items()} for row in CHAT]),
    "python-cells.csv": table(CHAT),
    "plain.parquet": arrow(PLAIN, pq.ParquetWriter),
    "chat.parquet": arrow(CHAT, pq.ParquetWriter),
    "stream.arrow": arrow(CHAT, pa.ipc.new_stream),
    "file.arrow": arrow(PLAIN, pa.ipc.new_file),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "unzipped.jsonl.gz": LINES,
    "zipped.csv.gz": gzip.compress(CSV.encode("utf-16")),
    "zipped.json.xz": lzma.compress(json.dumps(PLAIN).encode()),
    "UPPER.CSV": CSV,
    "semicolons.csv": table(PLAIN, delimiter=";"),
    "sep-line.csv": "sep=;\n" + table(PLAIN, delimiter=";"),
    "title.csv": "Prompt export\nSaved on,2024-01-02\n\n" + CSV,
    "header.csv": table(PLAIN, header=[" Prompt ", "CHOSEN", " rejected"]),
    "quoted.csv": table(PLAIN, quoting=csv.QUOTE_ALL),
    "spaced.csv": "prompt, chosen, rejected\n"
    + table(PLAIN, quoting=csv.QUOTE_ALL).split("\n", 1)[1].replace('","', '", "'),
    "blank-rows.csv": CSV.replace("wrong 3\n", "wrong 3\n\n,,\n  \n") + "\n\n",
    "empty-columns.csv": table(PLAIN, lineterminator=",,\n", quoting=csv.QUOTE_ALL),
    "joined.csv": "\ufeff" + table(PLAIN[:7]) + "\ufeff" + table(PLAIN[7:]),
    "blank-rows.jsonl": "\n" + LINES.replace("}\n", "}\n \n"),
    "fenced.jsonl": f"```json\n{LINES}```\n",
    "fenced.json": f"```json\n{json.dumps(PLAIN, indent=1)}\n```\n",
    "keys.jsonl": LINES.replace('"prompt"', '"Prompt "'),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
}
for suffix, text in (("csv", CSV), ("jsonl", LINES)):
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        FILES[f"{encoding}.{suffix}"] = text.encode(encoding)
    FILES[f"crlf.{suffix}"], FILES[f"cr.{suffix}"] = text.replace("\n", "\r\n"), text.replace("\n", "\r")


@pytest.mark.parametrize("name", FILES)
def test_format(tmp_path, name):
    content = FILES[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert rows(tmp_path / name, "pairs", as_chat=True) == expected()


def said(who, text):
    return {"from": who, "value": text}


PAIR_LAYOUTS = {
    "conversational": lambda p, c, r: {"prompt": [user(p)], "chosen": [assistant(c)], "rejected": [assistant(r)]},
    "implicit": lambda p, c, r: {"chosen": [user(p), assistant(c)], "rejected": [user(p), assistant(r)]},
    "ultrafeedback": lambda p, c, r: {
        "prompt": p,
        "chosen": [user(p), assistant(c)],
        "rejected": [user(p), assistant(r)],
        "messages": [user(p), assistant(c)],
    },
    "transcripts": lambda p, c, r: {
        "chosen": f"\n\nHuman: {p}\n\nAssistant: {c}",
        "rejected": f"\n\nHuman: {p}\n\nAssistant: {r}",
    },
    "sharegpt": lambda p, c, r: {
        "conversations": [said("human", p)],
        "chosen": said("gpt", c),
        "rejected": said("gpt", r),
    },
    "orca": lambda p, c, r: {"system": "", "question": p, "chosen": c, "rejected": r},
    "string answers": lambda p, c, r: {"prompt": [user(p)], "chosen": c, "rejected": r},
}
COMPLETION_LAYOUTS = {
    "conversational": lambda p, c, r: {"prompt": [user(p)], "completion": [assistant(c)]},
    "messages": lambda p, c, r: {"messages": [user(p), assistant(c)]},
    "sharegpt": lambda p, c, r: {"conversations": [said("human", p), said("gpt", c)]},
    "alpaca": lambda p, c, r: {"instruction": p, "input": "", "output": c, "text": "all of it, preformatted"},
    "parts": lambda p, c, r: {
        "messages": [user([{"type": "text", "text": p[:4]}, {"type": "text", "text": p[4:]}]), assistant(c)],
        "tools": [],
    },
    "question": lambda p, c, r: {"question": p, "answer": c},
    "labelled messages": lambda p, c, r: {"messages": [user(p), assistant(c)], "label": "yes"},
}


@pytest.mark.parametrize("name", PAIR_LAYOUTS)
def test_pair_layout_serves_every_method(tmp_path, name):
    path = jsonl(tmp_path / "data.jsonl", [PAIR_LAYOUTS[name](*triple) for triple in TRIPLES])
    assert rows(path, "pairs") == expected()
    assert rows(path, "completions") == expected(sides=1)
    assert [group.prompt.ids for group in rows(path, "prompts")] == [group.prompt.ids for group in expected()]
    assert rows(path, "labels") == [
        Group(pair.prompt, [Completion(side.ids, label)])
        for pair in expected()
        for side, label in zip(pair.completions, (True, False), strict=True)
    ]


@pytest.mark.parametrize("name", COMPLETION_LAYOUTS)
def test_completion_layout(tmp_path, name):
    path = jsonl(tmp_path / "data.jsonl", [COMPLETION_LAYOUTS[name](*triple) for triple in TRIPLES])
    assert rows(path, "completions") == expected(sides=1)
    assert [group.prompt.ids for group in rows(path, "prompts")] == [group.prompt.ids for group in expected()]


def test_system_column_and_mapped_columns(tmp_path):
    path = jsonl(tmp_path / "data.jsonl", [{"Rules": "Be brief.", "q": p, "a": c, "b": r} for p, c, r in TRIPLES])
    columns = {"system": "rules", "prompt": "q", "chosen": "a", "rejected": "b"}
    assert rows(path, "pairs", columns=columns) == expected(system="Be brief.")


def test_alpaca_input_and_history(tmp_path):
    row = {"instruction": "Add.", "input": "1 and 2", "output": "3", "history": [["Hi", "Hello"]]}
    (group,) = rows(jsonl(tmp_path / "data.jsonl", [row]), "prompts")
    assert group.extras["prompt"] == [user("Hi"), assistant("Hello"), user("Add.\n\n1 and 2")]


def test_labels_as_typed(tmp_path):
    spellings = ["true", "False", "1", "0", " YES", "no", "Good", "bad"]
    (path := tmp_path / "data.csv").write_text(
        table([{"prompt": "p", "completion": " c", "label": s} for s in spellings])
    )
    assert [group.completions[0].label for group in rows(path, "labels")] == [True, False] * 4
    assert load(path, "labels").label_counts == (4, 4)
    assert len(rows(path, "completions")) == 4


def test_a_leading_space_in_a_cell_is_text(tmp_path):
    (path := tmp_path / "data.csv").write_text("prompt,completion\nThe capital is, Paris\nIt is in, France\n")
    assert [tokenizer().decode(g.completions[0].ids) for g in rows(path, "completions")] == [
        " Paris</s>",
        " France</s>",
    ]


@pytest.mark.parametrize(
    ("unit", "documents"),
    [("line", ["a b", "c d", "e f"]), ("paragraph", ["a b\nc d", "e f"]), ("file", ["a b\nc d\n\ne f"])],
)
def test_plain_text(tmp_path, unit, documents):
    (text := tmp_path / "data.txt").write_bytes(b"a b\r\nc d\r\n\r\ne f\r\n")
    as_json = jsonl(tmp_path / "data.jsonl", [{"text": document} for document in documents])
    by_hand = [Group(Prompt([]), [Completion(ids(f"{document}</s>"))]) for document in documents]
    assert rows(text, "completions", text_unit=unit) == rows(as_json, "completions") == by_hand


def test_named_encoding(tmp_path):
    (path := tmp_path / "data.csv").write_bytes("prompt,completion\nСтолица России?,Москва\n".encode("cp1251"))
    assert tokenizer().decode(rows(path, "completions", encoding="cp1251")[0].completions[0].ids) == "Москва</s>"


def test_folders_and_globs(tmp_path):
    folder = tmp_path / "set [1]"
    jsonl(folder / "train-0.jsonl", CHAT[:5])
    jsonl(folder / "train" / "1.jsonl", CHAT[5:15])
    jsonl(folder / "test.jsonl", CHAT[15:])
    (folder / "README.md").write_text("About this set")
    data = load(folder, "pairs", eval_split="test")
    assert list(data.rows()) == expected()
    assert (data.train_rows, list(data.eval)) == (15, expected()[15:])
    assert "Left out 1 file" in data.notes[0]
    assert rows(tmp_path / "set*" / "t*.jsonl", "pairs", cache_dir=tmp_path / "c") == expected()[15:] + expected()[:5]
    with pytest.raises(Refusal, match=r"No file in .* has the split dev"):
        load(folder, "pairs", split="dev")


def test_fsspec_url(tmp_path):
    with fsspec.open(url := f"memory://{tmp_path.name}/data.parquet", "wb") as file:
        file.write(FILES["chat.parquet"])
    assert rows(url, "pairs", cache_dir=tmp_path) == expected()


def test_http_url_is_read_again_when_it_changes(tmp_path):
    served = tmp_path / "data.jsonl.gz"
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        try:
            for count in (20, 3):
                served.write_bytes(gzip.compress(lines(CHAT[:count]).encode()))
                assert rows(url + served.name, "pairs", cache_dir=tmp_path) == expected()[:count]
            with pytest.raises(Refusal, match="does not exist or cannot be reached"):
                rows(url + "absent.jsonl", "pairs", cache_dir=tmp_path)
        finally:
            server.shutdown()


@pytest.mark.parametrize("streaming", [False, True])
def test_hub_id_with_config_and_split(tmp_path, monkeypatch, streaming):
    """The library's own loader reads a local copy of a hub repository."""
    import datasets

    repository = tmp_path / "repository"
    jsonl(repository / "a.jsonl", CHAT[:15])
    jsonl(repository / "b.jsonl", CHAT[15:])
    splits = [{"split": "train_prefs", "path": "a.jsonl"}, {"split": "test_prefs", "path": "b.jsonl"}]
    (repository / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'en', 'data_files': splits}])}\n---\n"
    )
    real = datasets.load_dataset

    def from_copy(path, *arguments, revision, **options):
        assert (path, revision) == ("someone/pairs", "v2")
        return real(str(repository), *arguments, cache_dir=str(tmp_path / "hub"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_copy)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    settings = {"config": "en", "revision": "v2", "streaming": streaming, "cache_dir": tmp_path}
    data = load("someone/pairs", "pairs", split="train_prefs", eval_split="test_prefs", **settings)
    assert (list(data.rows()), list(data.eval)) == (expected(), expected()[15:])
    with pytest.raises(Refusal, match=r"(?s)train_prefs.*data\.split"):
        load("someone/pairs", "pairs", **settings)
