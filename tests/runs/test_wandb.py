import json
import socket
import struct

import pytest

from runner.core.errors import RunFailed
from tests.support.tiny import column

KEY = "0a1b2c3d4e" * 4


@pytest.fixture(autouse=True)
def silent_server(monkeypatch, tmp_path):
    """wandb's only address is a local socket that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path))
        yield
        import wandb

        wandb.teardown()


def records(file):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, holding fragments with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def attempts(run):
    """For each: wandb's description of the run, its lines and its exit code."""

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    for file in sorted(run.path.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        found = list(records(file))
        about = next(record.run for record in found if record.HasField("run"))
        lines = [values(record.history.item) for record in found if record.HasField("history")]
        yield about, values(about.config.update), lines, next(r.exit.exit_code for r in found if r.HasField("exit"))


def has_key(run):
    return any(KEY.encode() in file.read_bytes() for file in run.path.rglob("*") if file.is_file())


def ours(lines):
    return [{key: value for key, value in line.items() if not key.startswith("_")} for line in lines]


def test_an_offline_run_holds_the_metrics_and_the_config(tiny, monkeypatch):
    monkeypatch.setenv("ESPALIER_SWEEP", "/work/sweeps/methods")
    run = tiny.train("wandb.mode=offline", "wandb.name=try", "wandb.tags=[a]", "data.eval_fraction=0.2")
    ((about, config, lines, exit_code),) = attempts(run)
    assert ours(lines) == run.read_metrics() and len(lines) == 4 and exit_code == 0
    assert (about.project, about.run_group, list(about.tags)) == ("espalier", "sweeps/methods", ["a"])
    assert about.display_name == f"try/{run.path.name}"
    assert config["rl_method"]["beta"] == 0.1 and isinstance(config["train"]["pack_tokens"], int)
    assert not has_key(run)


def test_a_resumed_run_continues_the_same_wandb_run(tiny, tmp_path):
    (tmp_path / "crash.py").write_text(
        "import os, runner\nclass Once(runner.Plugin):\n    def step_finished(self, line):\n"
        f"        if line['step'] == 4 and not os.path.exists({str(tmp_path / 'mended')!r}): raise OSError"
    )
    overrides = [f"plugins=['{tmp_path}/crash.py:Once']", "wandb.mode=offline", f"output_dir={tmp_path / 'run'}"]
    overrides += ["train.max_steps=5", "train.save_every=2"]
    with pytest.raises(RunFailed):
        tiny.train(*overrides)
    (tmp_path / "mended").touch()
    (first, _, before, failed), (second, _, after, finished) = attempts(tiny.train(*overrides))
    assert first.run_id == second.run_id and (failed, finished) == (1, 0)
    assert [line["step"] for line in before + after] == [1, 2, 3, 3, 4, 5]
    positions = [line["_step"] for line in before + after]
    assert positions == sorted(set(positions))  # wandb would drop a line that goes back


@pytest.mark.full
@pytest.mark.parametrize("is_logged_in", [False, True])
def test_an_outage_leaves_an_offline_run(tiny, monkeypatch, capsys, is_logged_in):
    if not is_logged_in:
        monkeypatch.delenv("WANDB_API_KEY")
    run = tiny.train("wandb.mode=online", "wandb.timeout=0.5")
    out = capsys.readouterr().out
    assert "recorded offline instead" in out and ("wandb login" in out) != is_logged_in
    ((_, _, lines, _),) = attempts(run)
    assert [line["loss"] for line in lines] == column(run, "loss") and not has_key(run)


def test_published_settings_lose_their_secrets():
    from runner.config.credentials import without_secrets

    given = {"data": [{"path": "https://me:pw@example.org/a.jsonl?sig=x"}], "api_key": "k", "eos_token": "</s>"}
    assert without_secrets(given) == {
        "data": [{"path": "https://example.org/a.jsonl"}],
        "api_key": "(hidden)",
        "eos_token": "</s>",
    }


@pytest.mark.parametrize(("schedule", "run_count"), [("constant", 1), ("wsd", 2)])
def test_a_run_that_is_made_longer_has_each_step_once(tiny, schedule, run_count):
    overrides = [f"train.schedule={schedule}", "wandb.mode=offline", "data.eval_fraction=0.2"]
    run = tiny.train(*overrides, "train.max_steps=3")
    tiny.train(*overrides, "train.max_steps=5", f"output_dir={run.path}")
    by_run = {}
    for about, _, lines, _ in attempts(run):
        by_run.setdefault(about.run_id, []).extend(lines)
    *_, newest = by_run.values()
    assert len(by_run) == run_count
    assert [(line["step"], line["loss"]) for line in newest if "loss" in line] == [*enumerate(column(run, "loss"), 1)]
    positions = [line["_step"] for line in newest]
    assert positions == sorted(set(positions))
