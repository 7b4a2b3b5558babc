"""A run on a URL with a password and a signature trains and resumes, and neither reaches a file or the terminal."""

import base64
import dataclasses
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from runner.config.credentials import without_secrets
from runner.config.storage import load_config, to_yaml
from runner.evaluation.options import ScoringOptions
from runner.launch.job import JobSpec, read_request, write_request
from runner.runs.folder import RunFolder
from tests.support.commands import command, summary
from tests.support.tiny import column, pair_rows, write_jsonl

PASSWORD = "hush/hush@1"


def forget_credentials():
    """Leave this process as a new command would find it."""
    for name in [name for name in os.environ if name.startswith("ESPALIER_SECRET_")]:
        del os.environ[name]


class Guarded(BaseHTTPRequestHandler):
    def do_GET(self):
        login = "Basic " + base64.b64encode(f"ann:{PASSWORD}".encode()).decode()
        is_allowed = self.headers["Authorization"] == login and self.path.endswith(f"sig={self.server.signature}")
        body = self.server.body if is_allowed else b""
        self.send_response(200 if is_allowed else 403)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Store(ThreadingHTTPServer):
    def signed(self, signature, name="rows.jsonl"):
        """Return the address with a new signature, which ends the earlier one."""
        self.signature = signature
        return f"http://ann:{PASSWORD}@127.0.0.1:{self.server_port}/{name}?sig={signature}"


@pytest.fixture
def store(tiny):
    with Store(("127.0.0.1", 0), Guarded) as server:
        server.body = tiny.pairs.read_bytes()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    forget_credentials()


def leaks(folder, *texts):
    files = [
        path for path in folder.rglob("*") if "hush" in path.name or (path.is_file() and b"hush" in path.read_bytes())
    ]
    return [*files, *(text for text in texts if "hush" in str(text))]


@pytest.mark.parametrize(
    "extra",
    [
        ["data.streaming=true"],
        pytest.param(["engine=trl", "tensorboard=true"], marks=pytest.mark.full),
        pytest.param(["hardware.processes=2"], marks=pytest.mark.full),
    ],
    ids=" ".join,
)
def test_a_run_resumes_with_a_renewed_signature(tiny, store, tmp_path, capsys, extra):
    def train(signature, *more):
        forget_credentials()
        places = f"output_dir={tmp_path / 'run'}", f"cache_dir={tmp_path / 'cache'}"
        return command(capsys, *tiny.overrides(f"data.path='{store.signed(signature)}'", *places, *extra, *more))

    paused, finished = train("hush1", "train.pause_at=1"), train("hush2")
    assert (paused[0], finished[0]) == (1, 0), (paused, finished)
    assert not leaks(tmp_path, paused, finished)
    local = tiny.train(*(word for word in extra if word.startswith(("data", "engine"))))
    assert column(RunFolder(tmp_path / "run"), "loss") == pytest.approx(column(local, "loss"), abs=1e-4)


def test_a_stored_run_says_how_to_give_its_url_again(tiny, store, tmp_path, capsys):
    run, url = tmp_path / "run", store.signed("hush")
    tiny.train(f"data.path='{url}'", "data.eval_fraction=0.2", f"output_dir={run}")
    forget_credentials()
    status, _, error = command(capsys, "plan", run / "config.yaml")
    assert status == 2 and "add data.path=..." in error
    without = command(capsys, "compare", run, "--rows=2")
    assert "--url" in summary(run)["run"]["problem"]
    given = command(capsys, "compare", run, "--rows=2", "--url", url)
    assert summary(run)["run"]["rows"] == "2"
    other = command(capsys, "compare", run, "--rows=2", "--data", url)
    assert (run / "scores-other-data.json").is_file()
    assert not leaks(tmp_path, without, given, other)


def test_a_released_run_that_stored_its_url_resumes_and_loses_it(tiny, store, tmp_path, capsys):
    url, folder = store.signed("hush"), RunFolder(tmp_path)
    overrides = tiny.overrides(f"data.path='{url}'", f"output_dir={tmp_path}")
    command(capsys, *overrides, "train.pause_at=1")
    stored = yaml.safe_load(folder.config_file.read_text())
    stored["data"]["path"] = url
    folder.config_file.write_text(yaml.safe_dump(stored))
    forget_credentials()
    assert folder.read_config().data.path == url
    assert command(capsys, *overrides)[0] == 0 and not leaks(tmp_path)


def test_a_job_gets_from_the_environment_what_its_request_lacks(tiny, tmp_path):
    config = tiny.config("+data.chat_template_kwargs.link='https://a.org/b?q=text'")
    config.data.path, config.data.eval_path = (f"https://a.org/rows.jsonl?id={n}&sig=hush" for n in (1, 2))
    config.rollout.server_args = ["--api-key", "hush1", "hush2", "--hf-token=hush", "--seed", 3]
    config.rollout.server_args += ["--extra", '{"api_key": "hush"}']
    terms = JobSpec(scoring=ScoringOptions(retain="s3://key:hu/sh-hush@bucket/part-?.jsonl"))
    write_request(tmp_path, config, terms)
    assert not leaks(tmp_path, without_secrets(dataclasses.asdict(config)))
    assert read_request(tmp_path) == (config, terms)
    forget_credentials()
    stored = load_config(tmp_path / "config.yaml")
    assert stored.data.chat_template_kwargs == {"link": "https://a.org/b?q=text"}
    assert stored.rollout.server_args[4:6] == ["--seed", 3] and to_yaml(stored) == to_yaml(config)


@pytest.mark.parametrize("verb", [["plan"], ["plan", "--all"], ["--cfg", "job"]], ids=" ".join)
def test_no_key_of_the_server_is_printed(tiny, capsys, verb):
    online = "rl_method=grpo", "rl_method.rewards=['length:3']", "hardware=8xa100", "hardware.processes=2"
    server = "rollout.backend=vllm", "rollout.gpus=1"
    arguments = "rollout.server_args=[--api-key,hush,'--hf-token=hush',--enforce-eager]"
    status, out, error = command(capsys, *verb, *tiny.overrides(*online, *server, arguments))
    assert status == 0 and "--enforce-eager" in out and "hush" not in out + error, error


@pytest.mark.full
def test_a_sweep_over_urls_keeps_its_jobs_when_the_signature_is_renewed(tiny, store, tmp_path, capsys):
    def sweep(signature):
        forget_credentials()
        urls = ",".join(f"'{store.signed(signature, name)}'" for name in ("a.jsonl", "b.jsonl"))
        places = f"output_dir={tmp_path / 'sweep'}", f"cache_dir={tmp_path / 'cache'}"
        return command(capsys, "-m", *tiny.overrides(f"data.path={urls}", "data.eval_fraction=0.1", *places))

    first, second = sweep("hush1"), sweep("hush2")
    assert (first[0], second[0]) == (0, 0) and second[1].count("already finished") == 2, (first, second)
    assert len(json.loads((tmp_path / "sweep/sweep.json").read_text())["jobs"]) == 2
    assert not any(row["problem"] for row in summary(tmp_path / "sweep").values())
    assert not leaks(tmp_path, first, second)


def test_no_control_character_of_a_name_or_key_is_shown_or_logged(tiny, tmp_path, capsys):
    mark = "\x1b]0;title\x07\x9b"
    rows = [row | {f"key{mark}": 1} for row in pair_rows()]
    data, run = write_jsonl(tmp_path / f"rows{mark}.jsonl", rows), tmp_path / f"run{mark}"
    overrides = tiny.overrides(f"data.path={data}", f"output_dir={run}", "train.max_steps=1", "data.eval_fraction=0.1")
    texts = []
    for verb in (["data"], ["plan"], ["--cfg", "job"], []):
        status, *output = command(capsys, *verb, *overrides)
        assert status == 0, output
        texts += output
    for verb in (["status", run], ["compare", run, "--rows=1"], ["data", *overrides, "+data.columns.prompt=absent"]):
        texts += command(capsys, *verb)[1:]
    texts += [(run / name).read_text() for name in ("train.log", "report.html", "summary.csv", "final/README.md")]
    assert [text for text in texts if set(text) & set("\x1b\x07\x9b")] == []
