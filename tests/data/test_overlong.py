"""By default at most 2% of a source's rows are dropped for their length."""

import re
from dataclasses import replace
from itertools import islice

import pytest

from runner.config.migrations import keep_former_values
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.data.pipeline import encoding_settings
from runner.data.prepare import held_out, prepare
from runner.specs.from_config import data_spec
from tests.data.tiny import config, jsonl, load, rows, tokenizer


def records(short, long, first=0):
    """Digits are one token each. The short rows have 7 tokens, and the long ones 26, 27 and so on."""
    answers = ["12"] * short + ["1" * (21 + extra) for extra in range(long)]
    return [{"prompt": f"{i:04}", "chosen": answer, "rejected": "9"} for i, answer in enumerate(answers, first)]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", ["pairs", "labels", "completions"])
def test_three_rows_of_a_hundred_are_refused_with_the_length_that_keeps_them(tmp_path, kind, streaming):
    path = jsonl(tmp_path / "data.jsonl", records(97, 3))
    with pytest.raises(Refusal, match=r"lose 3 of .*100 rows.*data\.max_length=28 to keep.* 26 keeps 98%"):
        load(path, kind, max_length=20, streaming=streaming)
    sides = 2 if kind == "labels" else 1
    assert len(rows(path, kind, max_length=28, streaming=streaming)) == 100 * sides
    assert len(rows(path, kind, max_length=26, streaming=streaming)) == 100 * sides - 2
    assert len(rows(path, kind, max_length=20, streaming=streaming, overlong="drop")) == 100 * sides - 3
    with pytest.raises(Refusal, match="lose 3 of"):  # also with the rows in the cache
        load(path, kind, max_length=20, streaming=streaming)


def test_the_length_includes_the_room_for_sampling(tmp_path):
    path = jsonl(tmp_path / "data.jsonl", [{"prompt": "1" * 8}, {"prompt": "2"}])
    with pytest.raises(Refusal, match=r"data\.max_length=14 to keep"):
        load(path, "prompts", max_length=10, reserved=6)
    assert len(rows(path, "prompts", max_length=14, reserved=6)) == 2


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("role", ["mix", "evaluation"])
def test_a_small_source_does_not_vanish_beside_a_large_one(tmp_path, role, streaming):
    large = jsonl(tmp_path / "large.jsonl", records(300, 0))
    small = jsonl(tmp_path / "small.jsonl", records(1, 2, first=300))
    run = config(large, "pairs", max_length=20, streaming=streaming)
    if role == "mix":
        run.data.mix = [replace(run.data.sources[0], path=str(path)) for path in (large, small)]
    else:
        run.data.eval_path = str(small)
    with pytest.raises(Refusal, match=r"small\.jsonl would lose 2 of") as refused:
        prepare(data_spec(run), tokenizer())
    run.data.max_length = int(re.search(r"Set data\.max_length=(\d+)", str(refused.value))[1])
    assert len(list(prepare(data_spec(run), tokenizer()).rows())) == 303


def test_a_stream_stops_where_its_rows_grow_too_long_and_can_go_on_with_drop(tmp_path):
    path, settings = jsonl(tmp_path / "data.jsonl", records(1100, 60)), {"streaming": True, "shuffle": False}
    data = load(path, "pairs", max_length=20, batch_size=100, **settings)
    batches = data.batches()
    list(islice(batches, 10))
    data.save_position(10, tmp_path)
    with pytest.raises(Refusal, match="lose 60 of the first 1,160 rows"):
        next(batches)

    resumed = load(path, "pairs", max_length=20, batch_size=100, **settings)
    resumed.load_position(tmp_path)
    with pytest.raises(Refusal, match="lose 60 of the first 1,160 rows"):
        next(resumed.batches(10))

    dropping = load(path, "pairs", max_length=20, batch_size=100, overlong="drop", **settings)
    assert dropping.fingerprint == data.fingerprint
    dropping.load_position(tmp_path)
    assert tokenizer().decode(next(dropping.batches(10))[0].prompt.ids) == "1000"


def test_held_out_rows_of_another_file_are_not_left_out_unsaid(tmp_path, caplog):
    path = jsonl(tmp_path / "other.jsonl", records(1, 2))
    trained = jsonl(tmp_path / "trained.jsonl", records(1, 0, first=3))
    assert len(held_out(data_spec(config(trained, "pairs", max_length=20, eval_path=str(path))), tokenizer())) == 1
    assert "2 of 3 held-out rows are longer" in caplog.text


def test_a_stored_run_keeps_the_former_defaults():
    earlier, repeated = RunConfig(), RunConfig()
    earlier.data = replace(earlier.data, overlong="drop", history="final", fractional_weights="ignore")
    keep_former_values(repeated, earlier)
    assert repeated.data == earlier.data
    assert not encoding_settings(data_spec(repeated))  # so a stream has the identity that was stored
