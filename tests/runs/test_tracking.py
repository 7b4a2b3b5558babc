"""TensorBoard, and trackers from plugins."""

import json

import pytest

from runner.core.errors import RunFailed
from tests.support.tiny import column

PLUGIN = """
import json, os, runner

class Journal(runner.Tracker):
    def start(self, settings, folder):
        self.file, self.calls = folder / "journal.json", [settings["train"]["max_steps"]]
    def log(self, line):
        self.calls.append(line)
    def finish(self, succeeded):
        self.file.write_text(json.dumps([*self.calls, succeeded]))

class Down(runner.Tracker):
    def log(self, line):
        raise ConnectionError("https://me:s3cret@example.org is down")

class Tracked(runner.Plugin):
    def trackers(self):
        return [Down(), Journal()]

class Crash(runner.Plugin):
    def step_finished(self, line):
        if line["step"] == 4 and not os.path.exists(os.path.join(os.path.dirname(__file__), "mended")):
            raise OSError
"""


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    return lambda name: f"plugins=['{tmp_path}/mine.py:{name}']"


def test_a_plugins_tracker_gets_every_line_although_another_fails(tiny, plugins, capsys):
    run = tiny.train(plugins("Tracked"), "data.eval_fraction=0.2")
    assert json.loads((run.path / "journal.json").read_text()) == [2, *run.read_metrics(), True]
    out = capsys.readouterr().out
    assert out.count("Down failed (ConnectionError") == 1 and "s3cret" not in out + run.log_file.read_text()


def test_tensorboard_shows_each_step_once_after_a_crash(tiny, tmp_path, plugins):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    overrides = [plugins("Crash"), "tensorboard=true", f"output_dir={tmp_path / 'run'}", "data.eval_fraction=0.2"]
    overrides += ["train.max_steps=5", "train.save_every=2"]
    with pytest.raises(RunFailed):
        tiny.train(*overrides)
    (tmp_path / "mended").touch()
    run = tiny.train(*overrides)
    read = events.EventAccumulator(str(run.path / "tensorboard")).Reload()
    for tag, key, steps in (("train/loss", "loss", [1, 2, 3, 4, 5]), ("eval/loss", "eval/loss", [0, 5])):
        assert [event.step for event in read.Scalars(tag)] == steps
        assert [event.value for event in read.Scalars(tag)] == pytest.approx(column(run, key))
