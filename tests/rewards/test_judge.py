"""The judge reward, against a small server on loopback and against a real llama-server."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import pytest
import yaml

import runner
from runner.check.resolve import resolve
from runner.core import http
from runner.core.errors import Refusal
from runner.rewards.judge.endpoint import EndpointFailed
from runner.rewards.judge.grading import ModelJudge, read_verdict, read_winner
from runner.rewards.registry import RewardRegistry
from runner.runs.race_record import read_race
from runner.sweep.race.run import race
from tests.support.commands import summary
from tests.support.tiny import column

ONLINE = ("rl_method=grpo", "rl_method.num_generations=2", "rl_method.max_completion_length=4", "train.max_steps=1")


def completion(text, finish="stop"):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        sections = re.findall(r"<response-([\w-]+)>\n(.*)\n</response-\1>", body["messages"][0]["content"], re.DOTALL)
        status, reply, *headers = self.server.answer(*(text for _, text in sections))
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """Scores a response by its number of words, unless a test gives it another `answer`."""
    monkeypatch.setattr(http, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answer = [], lambda text: completion(f"Fine.\nScore: {len(text.split())}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def judge_file(folder, port, **settings):
    settings = {"url": f"http://127.0.0.1:{port}/v1", "model": "grader", "rubric": "More {words} ${x}."} | settings
    (folder / "judge.yaml").write_text(yaml.safe_dump(settings))
    return folder / "judge.yaml"


def judge_of(folder, port, **settings):
    return ModelJudge(str(judge_file(folder, port, **settings)), folder / "cache")


def scores(judge, *texts, **more):
    return judge(prompts=["Say it."] * len(texts), completions=texts, **more)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("It has 3 faults.\n**Score:** 4/5", 0.75),
        ("The response says Score: 5, which is no reason.\nScore: 1", 0),
        ('{"score": 3}', 0.5),
        ("<think>Score: 1?</think> 2.", 0.25),
        ("<think>Score: 5", None),
        ("It has 3 faults.", None),
        ("Score: 7", None),
        ("Score: 4/10", None),
        ("Score: 3-4", None),
        ("It says Score: 5.\nScore: N/A", None),
    ],
)
def test_verdicts(reply, expected):
    assert read_verdict(reply, 1, 5) == expected


def test_the_request_has_the_rubric_the_columns_and_the_key(server, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", "sk-test")
    settings = {"api_key_env": "GRADER_KEY", "columns": ["answer"], "request": {"temperature": None, "seed": 3}}
    judge = judge_of(tmp_path, server.server_port, **settings)
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?"}]
    answer = [{"role": "assistant", "content": "à Paris </response>"}]
    assert judge(prompts=[prompt], completions=[answer], answer=["Paris"], hidden=["secret"]) == [0.3]
    ((path, key, body),) = server.requests
    text = body.pop("messages")[0]["content"]
    assert (path, key) == ("/v1/chat/completions", "Bearer sk-test")
    assert body == {"model": "grader", "max_tokens": 512, "seed": 3}
    assert all(part in text for part in ("More {words} ${x}.", "system: Be brief.\n\nuser: Où?", ">\nParis\n<"))
    assert "secret" not in text


def test_requests_run_side_by_side_up_to_the_limit(server, tmp_path):
    together, inside, counts = threading.Barrier(3, timeout=30), [], []

    def answer(text):
        inside.append(text)
        together.wait()
        counts.append(len(inside))
        together.wait()
        inside.remove(text)
        return completion(f"Score: {text}")

    server.answer = answer
    judge = judge_of(tmp_path, server.server_port, concurrency=3)
    assert scores(judge, *"123456789") == [number / 10 for number in range(1, 10)]
    assert set(counts) == {3}


def test_a_verdict_is_asked_for_once_unless_the_judge_changes(server, tmp_path):
    assert scores(judge_of(tmp_path, server.server_port), "a", "a b", "a") == [0.1, 0.2, 0.1]
    with next((tmp_path / "cache").rglob("*.jsonl")).open("a") as file:
        file.write('["cut sho')
    assert scores(judge_of(tmp_path, server.server_port), "a b") == [0.2] and len(server.requests) == 2
    for count, change in enumerate([{"rubric": "Other."}, {"model": "other"}, {"scale": [0, 4]}, {"cache": False}], 3):
        scores(judge_of(tmp_path, server.server_port, **change), "a b")
        assert len(server.requests) == count


def test_passing_failures_are_retried_and_lasting_ones_stop_the_run(server, tmp_path, monkeypatch):
    replies = [(429, {}), (503, {}), (200, {"busy": True}), completion("Score: 5")]
    server.answer = lambda _: replies.pop(0)
    assert scores(judge_of(tmp_path, server.server_port), "a") == [0.5]
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    for status, message, tries in ((500, "no answer in 3 tries", 3), (401, "Check the key", 1), (400, "every", 1)):
        server.requests.clear()
        server.answer = lambda _, status=status: (status, {"error": "not with sk-test"})
        with pytest.raises(EndpointFailed, match=message) as error:
            scores(judge_of(tmp_path, server.server_port, retries=2, model=str(status)), "a")
        assert len(server.requests) == tries and "sk-test" not in str(error.value)


def test_a_redirect_is_not_followed_and_no_message_shows_a_key(server, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    url = f"http://127.0.0.1:{server.server_port}/v1?key=in-the-query"
    server.answer = lambda _: (307, {}, ("Location", f"http://localhost:{server.server_port}/elsewhere"))
    with pytest.raises(EndpointFailed, match="status 307") as redirected:
        scores(judge_of(tmp_path, server.server_port, url=url), "a")
    assert [path for path, *_ in server.requests] == ["/v1/chat/completions?key=in-the-query"]
    assert "in-the-query" not in str(redirected.value) + caplog.text

    monkeypatch.setenv("OPENAI_API_KEY", "sk-pasted\nin-two-lines")
    with pytest.raises(EndpointFailed) as malformed:
        scores(judge_of(tmp_path, server.server_port, retries=0), "a")
    assert "sk-pasted" not in str(malformed.value) and "in-two-lines" not in str(malformed.value)


def test_a_proxy_is_used_but_not_for_loopback(server, tmp_path, monkeypatch):
    """The server is its own proxy here. A request to a proxy has the whole address as its path."""
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("all_proxy", f"socks://127.0.0.1:{server.server_port}")  # as desktops set it; it is not read
    scores(judge_of(tmp_path, server.server_port), "a")
    monkeypatch.setattr(http, "_is_loopback", lambda host: False)
    scores(judge_of(tmp_path, server.server_port), "b")
    direct = "/v1/chat/completions"
    assert [path for path, *_ in server.requests] == [direct, f"http://127.0.0.1:{server.server_port}{direct}"]


def test_a_rate_limit_is_waited_out_beyond_the_retries(server, tmp_path):
    replies = [(429, {}, ("Retry-After", "0"))] * 6 + [(503, {}, ("Retry-After", "0.001")), completion("Score: 5")]
    server.answer = lambda _: replies.pop(0)
    assert scores(judge_of(tmp_path, server.server_port, retries=1), "a") == [0.5]


@pytest.mark.parametrize(
    ("reply", "wait", "message"),
    [
        ((429, {}), 0.05, "raise rate_limit_wait"),
        ((429, {}, ("Retry-After", "86400")), 300, "pause of 86400 s"),
        ((429, {"error": {"code": "insufficient_quota"}}), 300, "credit"),
    ],
)
def test_a_rate_limit_that_will_not_end_in_time_stops_the_run(server, tmp_path, reply, wait, message):
    server.answer = lambda _: reply
    with pytest.raises(EndpointFailed, match=message):
        scores(judge_of(tmp_path, server.server_port, rate_limit_wait=wait), "a", "b", "c")


class Clock:
    """Stands in for the time, and for the event that a thread waits on."""

    now = 0.0

    def monotonic(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds


def test_the_pause_is_shared_doubles_with_jitter_and_is_bounded(monkeypatch):
    monkeypatch.setattr(http, "time", clock := Clock())
    shared, pauses = http.SharedBackoff(1, 8, patience=100), []
    # Eight threads are refused at once, and then one that was not refused asks whether it may go on.
    while all(shared.record_rate_limit(None) for _ in range(8)):
        before = clock.now
        shared.wait(clock)
        pauses.append(clock.now - before)
    assert all(least < pause <= 1.5 * least for least, pause in zip([1, 2, 4, 8, 8], pauses, strict=False))
    assert len(set(pauses)) == len(pauses) and 100 <= clock.now <= 104
    shared.record_success()
    before = clock.now
    assert shared.record_rate_limit(70)
    shared.wait(clock)
    assert 70 <= clock.now - before <= 70.5


def test_retry_after_may_be_a_date():
    headers = {}
    headers["Retry-After"] = formatdate(time.time() + 3600, usegmt=True)
    assert http.parse_retry_after(headers) == pytest.approx(3600, abs=60) and http.parse_retry_after({}) is None


def test_a_reasoning_model_is_sent_only_what_it_takes(server, tmp_path):
    def answer(_):
        body = server.requests[-1][2]
        for name in body.keys() & {"max_tokens", "temperature"}:
            return 400, {"error": {"message": f"Unsupported parameter: '{name}'.", "param": name}}
        return completion("Score: 5") if body["max_completion_tokens"] > 2000 else completion("", "length")

    server.answer = answer
    assert scores(judge_of(tmp_path, server.server_port, concurrency=1), "a", "b", "c") == [0.5] * 3
    assert len(server.requests) == 2 + 3
    with pytest.raises(EndpointFailed, match="'temperature'"):
        scores(judge_of(tmp_path, server.server_port, request={"temperature": 0.5}), "a")


def test_a_local_server_stays_deterministic_and_gets_room_for_a_thought(server, tmp_path):
    def answer(text):
        body = server.requests[-1][2]
        if text == "long":
            return 400, {"error": "'max_tokens' is too large for this model's context."}
        if text == "blocked":
            return 422, {"error": "filtered", "input": list(body)}
        return completion("<think>Hm.</think>7") if body["max_tokens"] > 512 else completion("<think>Hm", "length")

    server.answer = answer
    assert scores(judge_of(tmp_path, server.server_port, concurrency=1), "long", "blocked", "a") == [None, None, 0.7]
    assert [(body["temperature"], body["max_tokens"]) for *_, body in server.requests[-2:]] == [(0, 512), (0, 8192)]


def test_it_grades_the_answer_and_not_the_thought(server, tmp_path):
    texts = ("<think>one two three</think> four", "<think>one two")
    judge = judge_of(tmp_path, server.server_port)
    assert scores(judge, *texts) == [0.1, 0] and len(server.requests) == 1
    assert judge.compare_pairs([{"prompt": "Say it."}] * 2, [texts, (texts[1], texts[1])]) == [1, 0.5]
    assert scores(judge_of(tmp_path, server.server_port, show_thoughts=True), *texts) == [0.4, 0.2]


def test_unreadable_verdicts_are_none_and_counted(server, tmp_path, caplog):
    replies = {"good": completion("9"), "vague": completion("Nice!"), "cut": completion("Score: 1", "length")}
    server.answer = lambda text: replies.get(text, (400, {"error": "too long"}))
    logged, judge = {}, judge_of(tmp_path, server.server_port)
    assert scores(judge, "good", "vague", "cut", "long", log_metric=logged.__setitem__) == [0.9, None, None, None]
    assert logged == {"judge/unreadable": 0.75} and "3 of the judge's 4 verdicts" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rubrik": "x"}, "Did you mean rubric"),
        ({"rubric": " "}, "needs a rubric"),
        ({"url": "localhost:8080"}, "needs a url"),
        ({"url": "https://me:secret@judge.invalid/v1"}, "without a login"),
        ({"url": "https://me:12/secret@judge.invalid/v1"}, "without a login"),
        ({"url": "https://me:se#cret@judge.invalid/v1"}, "without a login"),
        ({"scale": [5, 1]}, "lowest, highest"),
        ({"concurrency": "many"}, "must be of type int"),
        ({"api_key_env": "NO_SUCH_KEY"}, "environment variable NO_SUCH_KEY"),
    ],
)
def test_a_bad_file_is_refused(server, tmp_path, settings, message):
    with pytest.raises(Refusal, match=message):
        judge_of(tmp_path, server.server_port, **settings)


def test_it_rewards_an_online_run_and_a_comparison(server, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = (*ONLINE, "rl_method.rewards=[judge:judge.yaml]", f"cache_dir={tmp_path / 'cache'}")
    judge_file(tmp_path, server.server_port, columns=["answr"])
    with pytest.raises(Refusal, match="lists the column answr"):
        resolve(tiny.config(*settings), launching=True)
    file = judge_file(tmp_path, server.server_port)
    run = tiny.train(*settings, "data.eval_fraction=0.1")
    samples = json.loads(run.samples_file.read_text().splitlines()[-1])["completions"]
    assert [sample["rewards"]["judge"] for sample in samples] == [len(s["text"].split()) / 10 for s in samples]
    assert column(run, "logged/judge/unreadable") == [0] and any((tmp_path / "cache").glob("judge-v1/*/*.jsonl"))
    assert run.read_config().rl_method.rewards == [f"judge:{file}"] and RewardRegistry().is_code(f"judge:{file}")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("B is vague.\nWinner: A", 1),
        ("<think>Winner: A?</think>**Winner:** Response B.", 0),
        ("The winner is: Tie", 0.5),
        ("B.", 0),
        ("The winner is a matter of taste.", None),
        ("Winner: A or B", None),
        ("A good answer.", None),
        ("Score: 7", None),
    ],
)
def test_reading_a_winner(reply, expected):
    assert read_winner(reply) == expected


@pytest.mark.full
def test_in_a_comparison_it_meets_the_starts_answer_in_both_orders(server, tiny, tmp_path):
    run = tiny.train("rl_method=sft", "data.eval_fraction=0.3", "train.lr=0.02", f"cache_dir={tmp_path / 'cache'}")
    judged = [f"judge:{judge_file(tmp_path, server.server_port, cache=False)}"]

    def rewards(answer):
        server.answer = lambda *texts: completion(answer(*texts))
        runner.compare([run.path], tmp_path, rewards=judged)
        return [summary(tmp_path)[name]["reward"] for name in ("untrained", run.path.name)]

    start, trained = rewards(lambda first, second: f"Winner: {'A' if first < second else 'B'}")
    scores = json.loads((run.path / "scores.json").read_text())
    texts = [[answer["text"] for answer in scores[name]["answers"].values()] for name in ("trained", "start")]
    wins = [0.5 if ours == theirs else float(ours < theirs) for ours, theirs in zip(*texts, strict=True)]
    assert (float(start), float(trained)) == pytest.approx((0.5, sum(wins) / len(wins))) and float(trained) != 0.5
    assert rewards(lambda *_: "Winner: A") == ["0.5", "0.5"]  # a taste for one position cancels out
    rewards(lambda *_: "No idea.")
    assert "comparisons could not be read" in (tmp_path / "report.html").read_text()


@pytest.mark.full
def test_a_race_is_scored_by_it(server, tiny, tmp_path):
    server.answer = lambda first, second: completion(f"Winner: {'A' if len(first) < len(second) else 'B'}")
    judged = f"race.rewards=[judge:{judge_file(tmp_path, server.server_port)}]"
    settings = ("rl_method=sft", "data.eval_fraction=0.4", "train.lr=1e-9,0.02", f"cache_dir={tmp_path / 'cache'}")
    settings += ("adapter=none", "train.max_steps=12", "race.allow_flagged=true", f"output_dir={tmp_path / 'race'}")
    assert race(tiny.overrides(*settings, judged)) == 0
    record = read_race(tmp_path / "race")
    assert record.by == "reward" and record.lanes[0].values[0] == 0.5
    assert (tmp_path / "race/best").resolve().name == "train.lr-0.02"
    assert float(summary(tmp_path / "race")["train.lr-0.02"]["reward"]) > 0.8


@pytest.mark.external
def test_a_real_llama_server(tmp_path, monkeypatch):
    """Needs llama-server on the PATH, and LLAMA_GGUF naming an instruct model's file."""
    program, model = shutil.which("llama-server"), os.environ.get("LLAMA_GGUF")
    if not (program and model):
        pytest.skip("needs llama-server and LLAMA_GGUF")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    flags = ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "512", "-np", "1", "--api-key", "sk-test"]
    with subprocess.Popen([program, "-m", model, *flags], stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(240):
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                    break
                time.sleep(0.5)
            # A small model keeps to the format only under a grammar.
            held = judge_of(tmp_path, port, scale=[0, 9], request={"grammar": 'root ::= "Score: " [0-9]'})
            good, empty, too_long = scores(held, "Paris is the capital.", "", "word " * 1000)
            assert 0 <= good <= 1 and 0 <= empty <= 1 and too_long is None
            cut = judge_of(tmp_path, port, request={"max_tokens": 1})
            assert scores(cut, "Paris.") == [None] and cut.unreadable == 1
            monkeypatch.setenv("OPENAI_API_KEY", "wrong")
            with pytest.raises(EndpointFailed, match="status 401"):
                scores(judge_of(tmp_path, port), "Rome.")
        finally:
            process.kill()


def test_a_gateway_that_does_not_name_the_rejected_fields_is_asked_without_them(server, tmp_path):
    def answer(_):
        if server.requests[-1][2].keys() & {"max_tokens", "temperature"}:
            return 400, {"error": "Unsupported parameter"}
        return completion("Score: 5")

    server.answer = answer
    assert scores(judge_of(tmp_path, server.server_port, concurrency=1), "a", "b") == [0.5] * 2
    assert len(server.requests) == 1 + 2


def test_generate_scores_its_samples_with_the_judge(tiny, server, tmp_path):
    rewards = [f"judge:{judge_file(tmp_path, server.server_port)}"]
    (row,) = runner.generate(tiny.terse_model, "waa", samples=2, rewards=rewards, temperature=0.01)
    assert row["answers"] == 2 * [{"completion": "wda wdb", "score": 0.2, "cut_off": False}]
