"""`export --push`, with the hub's own client against a server on loopback."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import ModelCard

from tests.support.commands import command, plain_model

TOKEN = "hf_" + "t0k3n" * 6


class Hub(BaseHTTPRequestHandler):
    """The routes that an upload takes. It asks for every file inside the commit."""

    def reply(self, status, body, **headers):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), "Content-Type": "application/json", **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def handle_request(self):
        body, repositories = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server.repositories
        parts = self.path.partition("?")[0].split("/")[2:]
        name, route = "/".join(parts[1:3]), parts[3:4]
        if parts == ["validate-yaml"]:
            return self.reply(200, {})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply(401, {"error": "Invalid credentials in Authorization header"})
        if parts == ["whoami-v2"]:
            return self.reply(200, {"name": "ann"})
        if parts == ["repos", "create"]:
            asked = json.loads(body)
            name, is_private = f"{asked['organization']}/{asked['name']}", asked.get("visibility") == "private"
            repositories.setdefault(name, {"private": asked.get("private", is_private), "files": {}})
            return self.reply(200, {"url": f"{self.server.address}/{name}"})
        if name not in repositories:
            return self.reply(404, {"error": "Repository not found"}, **{"X-Error-Code": "RepoNotFound"})
        files = repositories[name]["files"]
        if route == ["preupload"]:
            asked = json.loads(body)["files"]
            return self.reply(
                200, {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in asked]}
            )
        if route == ["commit"]:
            if self.server.is_full:
                return self.reply(403, {"error": "Storage limit reached"})
            added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            files.update({file["path"]: base64.b64decode(file["content"]) for file in added})
            return self.reply(
                200, {"commitUrl": f"{self.server.address}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}
            )
        siblings = [{"rfilename": file} for file in files]
        return self.reply(200, {"id": name, "private": repositories[name]["private"], "siblings": siblings})

    do_GET = do_POST = handle_request

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address, server.repositories, server.is_full = f"http://127.0.0.1:{server.server_port}", {}, False
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(tiny):
    return tiny.train("data.eval_fraction=0.2")


def test_an_upload_is_private_whole_and_free_of_local_paths(tiny, run, hub, tmp_path, capsys):
    status, out, error = command(capsys, "export", run.path, tmp_path / "out", "--push", "helper")
    assert status == 0 and f"as private, to {hub.address}/ann/helper" in out, error
    uploaded = hub.repositories["ann/helper"]
    assert uploaded["private"] is True
    assert sorted(re.findall(r"^  (\S+) \([\d,]+ bytes\)$", out, re.MULTILINE)) == sorted(uploaded["files"])
    (tmp_path / "got").mkdir()
    for name, data in uploaded["files"].items():
        assert str(tiny.root.parent).encode() not in data and TOKEN.encode() not in data, name
        (tmp_path / "got" / name).write_bytes(data)
    ids = torch.tensor([[3, 10, 25, 2, 4]])
    expected = plain_model(tiny.model(), run.final)(ids).logits
    torch.testing.assert_close(plain_model(tmp_path / "got")(ids).logits, expected, atol=1e-4, rtol=0)
    assert "name = 'ann/helper'" in ModelCard.load(tmp_path / "got/README.md").text


def test_public_only_when_asked(run, hub, tmp_path, capsys):
    assert command(capsys, "export", run.path, tmp_path / "a", "--push=team/open", "--public")[0] == 0
    assert hub.repositories["team/open"]["private"] is False
    status, _, error = command(capsys, "export", run.path, tmp_path / "b", "--push=team/open")
    assert status == 2 and "exists and is public" in error and not (tmp_path / "b").exists()


def test_what_would_stop_the_upload_stops_the_export(run, hub, tmp_path, capsys, monkeypatch):
    def refusal(*flags):
        status, _, error = command(capsys, "export", run.path, tmp_path / "out", *flags)
        assert status == 2 and not (tmp_path / "out").exists() and not hub.repositories
        return error

    assert "OWNER/NAME" in refusal("--push=a/b/c") and "--push" in refusal("--public")
    assert "local folder" in refusal("--push=a/b", "--format=adapter")
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "Check your login" in refusal("--push=a/b")
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    assert "hf auth login" in refusal("--push=a/b")


def test_a_failed_upload_keeps_the_export_and_gives_the_command(run, hub, tmp_path, capsys):
    hub.is_full = True
    status, _, error = command(capsys, "export", run.path, tmp_path / "out", "--push=ann/a")
    assert status == 1 and f"hf upload ann/a {tmp_path / 'out'} . --private" in error
    assert (tmp_path / "out/model.safetensors").is_file()


def test_an_earlier_models_files_do_not_shadow_the_new_one(run, hub, tmp_path, capsys):
    hub.repositories["ann/a"] = {"private": True, "files": {"adapter_config.json": b"{}"}}
    status, _, error = command(capsys, "export", run.path, tmp_path / "out", "--push=ann/a")
    assert status == 2 and "adapter_config.json" in error and len(hub.repositories["ann/a"]["files"]) == 1
