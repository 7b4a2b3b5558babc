"""Finds llama.cpp's converter and programs, and runs them."""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runner.core.errors import Refusal, RunFailed, did_you_mean
from runner.core.http import HttpClient, RequestFailed
from runner.core.installation import extra_command

CONVERTER = "convert_hf_to_gguf.py"
QUANTIZER = "llama-quantize"
SERVER = "llama-server"
INSTALL = (
    "git clone --depth 1 https://github.com/ggml-org/llama.cpp && cmake -S llama.cpp -B llama.cpp/build && "
    f"cmake --build llama.cpp/build -j 8 --target {QUANTIZER} {SERVER}"
)
TIMEOUT = 1800  # seconds, for a large model to load from a slow disk or to answer on a CPU


class LlamaCpp:
    """An installation of llama.cpp, sought in the named folders, then in those of LLAMA_CPP, then on PATH."""

    def __init__(self, folders: str | Path | Sequence[str | Path]) -> None:
        if isinstance(folders, str | Path):
            folders = [folders]
        listed = [*folders, *filter(None, os.environ.get("LLAMA_CPP", "").split(os.pathsep))]
        self.folders = [Path(folder).expanduser().resolve() for folder in listed]

    def find(self, name: str) -> str:
        """Return the path of one of llama.cpp's programs, or refuse with how to install it."""
        for folder in self.folders:
            for subfolder in ("", "bin", "build/bin"):
                file = folder / subfolder / name
                if file.is_file():
                    return str(file)
        if on_path := shutil.which(name):
            return on_path
        where = "".join(f"in {folder}, nor " for folder in self.folders)
        raise Refusal(
            f"llama.cpp's {name} is not {where}on PATH. Name its checkout or installation with --llama-cpp DIR. To "
            f"install it, run this and add --llama-cpp llama.cpp:\n  {INSTALL}"
        )

    def require(self, *, converts: bool, checks: bool, quantize: str | None) -> None:
        """Refuse, before any work, if a program, a package or a quantization type that the export needs is missing."""
        if converts:
            self.find(CONVERTER)
            self.find(QUANTIZER)
        if checks:
            self.find(SERVER)
        if converts and find_spec("sentencepiece") is None:
            raise Refusal(f"llama.cpp's converter needs sentencepiece. Run: {extra_command('gguf')}")
        if quantize:
            usage = _run_captured([self.find(QUANTIZER), "--help"]).stdout
            types = re.findall(r"^\s*\d+\s+or\s+(\w+)", usage, re.MULTILINE)
            if types and quantize not in types:
                raise Refusal(
                    f"{QUANTIZER} has no type {quantize}.{did_you_mean(quantize, types)} It has {', '.join(types)}."
                )

    @contextmanager
    def serving(self, file: Path, context: int, flags: Sequence[object] = ()) -> Iterator["LlamaServer"]:
        """Run llama-server on `file` for the block, with a context of `context` tokens and any further `flags`.

        It listens on loopback, behind a new key, and without the user's settings for other models.
        """
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        server = LlamaServer(port, secrets.token_hex(16))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
        arguments = ["-m", file, "--host", "127.0.0.1", "--port", port, "-c", context, "-np", 1, "--jinja", *flags]
        if threads := os.environ.get("OMP_NUM_THREADS"):
            arguments += ["-t", threads]

        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                [self.find(SERVER), *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment | {"LLAMA_API_KEY": server.key},
            )
            try:
                deadline = time.monotonic() + TIMEOUT
                while not server.is_ready():
                    if process.poll() is not None or time.monotonic() > deadline:
                        output.seek(0)
                        raise ServerError(f"{SERVER} does not load the file:\n{_tail(output.read())}")
                    time.sleep(0.2)
                yield server
            finally:
                process.kill()
                process.wait()


class ServerError(RunFailed):
    """llama-server did not start, did not answer or refused a request."""


class LlamaServer:
    """A client of a llama-server on loopback."""

    def __init__(self, port: int, key: str) -> None:
        self.address = f"http://127.0.0.1:{port}"
        self.key = key

    def is_ready(self) -> bool:
        """True once the server has loaded its model."""
        try:
            HttpClient(timeout=5).request(f"{self.address}/health", None, bytes)
        except RequestFailed:
            return False
        return True

    def post(self, route: str, **body: Any) -> dict[str, Any]:
        """POST `body` as JSON to `route`, and return the parsed response. Raise ServerError if the request fails."""
        try:
            answer = HttpClient(timeout=TIMEOUT, key=self.key).request(f"{self.address}/{route}", body, bytes)
        except RequestFailed as error:
            if error.failure.status is None:
                raise ServerError(f"{SERVER} does not answer /{route}: {error}") from error
            raise ServerError(f"{SERVER} refuses /{route}: {error.failure.text[:300]}") from error
        return json.loads(answer.decode(errors="replace"))


def run_tool(name: str, arguments: Sequence[object], advice: str) -> None:
    """Run the llama.cpp command `arguments`. If it fails, raise RunFailed with `advice` and the end of its output."""
    done = _run_captured(arguments)
    if done.returncode:
        raise RunFailed(f"llama.cpp's {name} failed. {advice} It ended with:\n{_tail(done.stdout)}")


def _run_captured(arguments: Sequence[object]) -> subprocess.CompletedProcess[str]:
    """Run a program to its end, with its output and its errors together in `stdout`."""
    try:
        return subprocess.run(
            list(map(str, arguments)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise Refusal(f"Cannot run {arguments[0]}: {error}. Build llama.cpp for this machine.") from error


def _tail(output: str) -> str:
    """Return the last lines of a program's output, shortened and indented."""
    return "\n".join(f"  {line[:200]}" for line in output.strip().splitlines()[-8:])
