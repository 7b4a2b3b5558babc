"""A streamed run on two processes, paused and resumed."""

import pytest

from runner.core.errors import RunInterrupted
from runner.launch.run import run
from tests.support.tiny import column, folder_of, pair_rows, write_jsonl


@pytest.mark.full
def test_two_processes_share_a_stream_and_one_resumes_at_their_position(tiny, tmp_path):
    for part in range(3):
        write_jsonl(tmp_path / f"{part}.jsonl", pair_rows(9, seed=part))
    stream = [f"data.path={tmp_path}/*.jsonl", "data.streaming=true", "data.shuffle_buffer=4", "train.max_steps=7"]
    same_folder = f"output_dir={tmp_path / 'run'}"
    with pytest.raises(RunInterrupted):
        run(tiny.config(*stream, same_folder, "hardware.processes=2", "train.pause_at=3"))
    folder = folder_of(resumed := tiny.config(*stream, same_folder))
    assert (folder.checkpoint(3) / "stream.json").is_file()
    run(resumed)
    assert "read again" not in (folder.path / "train.log").read_text()
    assert column(folder, "loss") == pytest.approx(column(tiny.train(*stream), "loss"), rel=1e-4)
