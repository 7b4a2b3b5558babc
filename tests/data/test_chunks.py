"""Work that is divided between processes, or taken up from a stored position, gives the same rows."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Barrier

import pytest

from runner.config.sections.data import SourceConfig
from runner.core.errors import Refusal
from runner.data.cache import workers
from runner.data.pipeline import Pipeline
from tests.data.tiny import assistant, jsonl, load, text_pairs, user

PAIRS = [
    {"prompt": [user(f"q{i}")], "chosen": [assistant("a" * (i % 7))], "rejected": [assistant("b")]} for i in range(90)
]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("runner.data.sources._CHUNK_ROWS", 8)


@pytest.fixture
def encoded(monkeypatch):
    """The number of records of each chunk that a stream encodes."""
    sizes, encode = [], Pipeline.encode_chunk
    monkeypatch.setattr(Pipeline, "encode_chunk", lambda *given: sizes.append(len(given[2].records)) or encode(*given))
    return sizes


def test_every_core_gives_the_rows_and_notes_of_one(tmp_path, monkeypatch):
    path, results = jsonl(tmp_path / "data.jsonl", PAIRS), []
    for cores in (1, 2):
        monkeypatch.setattr(workers, "usable_cpus", lambda cores=cores: cores)
        data = load(path, "pairs", cache_dir=tmp_path / str(cores), eval_fraction=0.1)
        results.append((data.fingerprint, data.notes))
    assert results[0] == results[1] and "Dropped 13 rows: a completion is empty" in "".join(results[0][1])
    assert len(set(workers.map_in_workers(lambda _: os.getpid(), range(9)))) > 1


def test_an_audit_on_another_core_gives_the_notes_of_one_core(tmp_path, monkeypatch):
    monkeypatch.setattr("runner.data.cache.dataset._ROWS_WORTH_A_FORK", 0)
    path, notes = jsonl(tmp_path / "data.jsonl", PAIRS + PAIRS[1:4]), []
    for cores in (1, 2):
        monkeypatch.setattr(workers, "usable_cpus", lambda cores=cores: cores)
        notes.append(load(path, "pairs", cache_dir=tmp_path / str(cores)).notes)
    assert notes[0] == notes[1] and "3 duplicates" in "".join(notes[1])


def test_the_first_fault_is_reported_whichever_process_meets_it(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "usable_cpus", lambda: 2)
    faulty = [{**row, "prompt": ""} if index in (49, 58) else row for index, row in enumerate(PAIRS)]
    with pytest.raises(Refusal, match="line 50: the prompt is empty"):
        load(jsonl(tmp_path / "data.jsonl", faulty), "pairs")


@pytest.fixture(params=["bins", "unpaired", "mixed"])
def stream(tmp_path, request):
    for part in range(3):
        jsonl(tmp_path / "text" / f"{part}.jsonl", [{"text": f"{part}{i} " * (1 + i % 9)} for i in range(220)])
        jsonl(tmp_path / "pairs" / f"{part}.jsonl", text_pairs(150)[part::3])
    mix = [
        SourceConfig(path=str(tmp_path / "pairs"), weight=3),
        SourceConfig(path=str(jsonl(tmp_path / "few.jsonl", PAIRS[:9])), weight=1),
    ]
    path, kind, settings = {
        "bins": ("text", "text", {"max_length": 64, "stride": 4}),
        "unpaired": ("pairs", "labels", {"shuffle": False}),
        "mixed": ("pairs", "pairs", {"mix": mix}),
    }[request.param]
    return lambda **more: load(
        tmp_path / path, kind, streaming=True, shuffle_buffer=10, batch_size=14, **settings, **more
    )


def test_a_stream_goes_on_from_its_position_without_encoding_what_is_behind(stream, tmp_path, encoded):
    expected = list(islice(stream().batches(), 30))
    whole = sum(encoded)
    for done in (1, 7, 20, 26):
        first, second = stream(), stream()
        encoded.clear()
        list(islice(first.batches(), done + 1))  # an engine draws one batch ahead
        before = sum(encoded)
        first.save_position(done, tmp_path)
        second.load_position(tmp_path)
        encoded.clear()
        assert list(islice(second.batches(done), 30 - done)) == expected[done:]
        assert sum(encoded) <= whole - before + 40 < whole or done == 1


def test_a_position_that_is_damaged_or_of_another_order_is_not_used(stream, tmp_path):
    first = stream()
    list(islice(first.batches(), 3))
    first.save_position(3, tmp_path)
    for seed in (7, 42):
        (second := stream(seed=seed)).load_position(tmp_path)
        assert next(second.batches(3)) == next(stream(seed=seed).batches(3))
        (file := tmp_path / "stream.json").write_text(file.read_text().replace("A", "B"))


def test_processes_each_encode_a_part_of_a_stream(stream, encoded):
    expected = list(islice(stream().batches(), 25))
    alone, sent, meeting = sum(encoded), [None] * 3, Barrier(3, timeout=60)
    streams = [stream() for _ in sent]
    encoded.clear()

    def read(rank):
        def gather(value):
            sent[rank] = value
            meeting.wait()
            everyones = list(sent)
            meeting.wait()
            return everyones

        streams[rank].share_reading(rank, 3, gather)
        return list(islice(streams[rank].batches(), 25))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(read, range(3))) == [expected] * 3
    assert sum(encoded) < 1.3 * alone
