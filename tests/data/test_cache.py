import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from runner.core.errors import Refusal
from runner.core.hashing import digest
from runner.data.cache import store
from runner.data.encode import Encoder
from runner.data.pipeline import Pipeline
from runner.specs.from_config import data_spec
from tests.data.tiny import CHATML, config, jsonl, load, rows, text_pairs, tokenizer


@pytest.fixture
def path(tmp_path):
    return jsonl(tmp_path / "data.jsonl", [{**row, "margin": i / 2} for i, row in enumerate(text_pairs(6))])


@pytest.fixture
def tokenized(monkeypatch):
    """The sources that have been tokenized."""
    sources, encode = [], Encoder.encode

    def counting(self, source, *rest):
        sources.append(source)
        return encode(self, source, *rest)

    monkeypatch.setattr(Encoder, "encode", counting)
    return sources


def test_a_sweep_tokenizes_once(path, tokenized):
    for kind in ("pairs", "labels", "completions", "pairs"):
        load(path, kind, max_length=50 + len(kind), eval_fraction=0.2)
    assert len(tokenized) == 1
    assert [group.extras["margin"] for group in rows(path, "pairs")] == [0, 0.5, 1, 1.5, 2, 2.5]


def test_a_threshold_chooses_other_rows_from_the_same_tokens(tmp_path, tokenized):
    scored = jsonl(tmp_path / "scored.jsonl", [{"prompt": "Q", "completion": str(n), "score": n} for n in range(5)])
    assert len(rows(scored, "pairs")) == 1
    assert [load(scored, "labels", threshold=lowest).label_counts for lowest in (1, 3)] == [(4, 1), (2, 3)]
    assert len(tokenized) == 1
    assert len({load(scored, "labels", threshold=lowest, streaming=True).fingerprint for lowest in (1, 3)}) == 2


def test_the_key_is_the_content_and_not_the_path_or_time(path, tokenized):
    first, times = load(path, "pairs"), path.stat()
    (copy := path.with_name("copy.jsonl")).write_bytes(path.read_bytes())
    second = load(copy, "pairs")
    assert (second.fingerprint, len(tokenized)) == (first.fingerprint, 1)
    assert "copy.jsonl" in second.notes[0]

    path.write_text(path.read_text().replace("good 3", "fine 3"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    changed = load(path, "pairs")
    assert changed.fingerprint != first.fingerprint
    assert tokenizer().decode(list(changed.rows())[3].completions[0].ids) == " fine 3</s>"


@pytest.mark.parametrize("streaming", [False, True])
def test_whatever_changes_the_tokens_changes_the_fingerprint(path, streaming):
    variants = [
        {},
        {"tok": tokenizer(adds="<s> $A")},
        {"as_chat": True},
        {"as_chat": True, "tok": tokenizer("!" + CHATML)},
        {"columns": {"chosen": "rejected", "rejected": "chosen"}},
        {"max_prompt_length": 2},
        {"eval_fraction": 0.5},
    ]
    fingerprints = [load(path, "pairs", streaming=streaming, **variant).fingerprint for variant in variants]
    assert len(set(fingerprints)) == len(variants)
    assert load(path, "pairs", streaming=streaming, cache_dir=path.parent / "other").fingerprint == fingerprints[0]


@pytest.mark.parametrize("name", ["rows.bin", "index.bin", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda old: old[:-3], lambda old: old[:-9] + b"7" + old[-8:], None])
def test_a_damaged_entry_is_rebuilt(path, tokenized, name, damage):
    before = rows(path, "pairs")
    for file in path.parent.glob(f".cache/data/*/{name}"):
        file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert rows(path, "pairs") == before
    assert len(tokenized) == 2


def test_an_entry_of_another_format_version_is_not_read(path, tokenized, monkeypatch):
    load(path, "pairs")
    monkeypatch.setattr(store, "FORMAT_VERSION", store.FORMAT_VERSION + 1)
    load(path, "pairs")
    assert len(tokenized) == 2


def test_a_streams_fingerprint_outlives_the_format_of_the_cache(path):
    pipeline = Pipeline(data_spec(config(path, "pairs", streaming=True)), tokenizer(), "pairs")
    released = digest([2, pipeline.settings, pipeline.source_identities(), None])
    assert load(path, "pairs", streaming=True).fingerprint == released


def test_one_of_many_callers_builds_and_a_failed_build_leaves_nothing(tmp_path):
    builds = []

    def build(folder):
        with store.RowWriter(folder, 0) as writer:
            writer.add(b"row")
        builds.append(folder)
        time.sleep(0.05)
        if len(builds) == 1:
            raise OSError(28, "No space left on device")
        return {"rows": 1}

    with pytest.raises(Refusal, match=r"No space left.*cache_dir"):
        store.load_or_build_entry(tmp_path, "rows", "key", build)
    assert not [entry for entry in (tmp_path / "data").iterdir() if entry.is_dir()]
    with ThreadPoolExecutor(4) as pool:
        summaries = list(pool.map(lambda _: store.load_or_build_entry(tmp_path, "rows", "key", build)[1], range(4)))
    assert (summaries, len(builds)) == ([{"rows": 1}] * 4, 2)
