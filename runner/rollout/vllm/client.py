"""vLLM's HTTP interface, with bounded retries."""

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from runner.rollout.generator import GeneratorFailed

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10.0
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 30.0


class Rejected(GeneratorFailed):
    """The server is there, and will not do what was asked."""

    def __init__(self, url: str, status: int, body: str) -> None:
        super().__init__(f"The vLLM server answered {url} with status {status}: {body}")
        self.status = status


@dataclass
class Client:
    url: str
    timeout: float
    retries: int
    death: Callable[[], str | None] = lambda: None  # why a server that the run started has ended, if it has
    key: str | None = field(default=None, repr=False)  # None: the environment's VLLM_API_KEY
    _open: set[HTTPConnection] = field(default_factory=set, init=False)
    _aborted: threading.Event = field(default_factory=threading.Event, init=False)

    def __post_init__(self) -> None:
        self.url = self.url.rstrip("/").removesuffix("/v1")

    def once(self, timeout: float = CONNECT_SECONDS) -> "Client":
        return replace(self, timeout=min(timeout, self.timeout), retries=0)

    def ask(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        """A GET, or with a body a POST. It may be called from several threads."""
        for attempt in range(self.retries + 1):
            if attempt and self._aborted.wait(min(FIRST_PAUSE_SECONDS * 2 ** (attempt - 1), LONGEST_PAUSE_SECONDS)):
                break
            try:
                status, answer = self._send(path, body)
            except TimeoutError:
                problem = f"no answer in {self.timeout:g} seconds (rollout.timeout)"
            except (OSError, HTTPException) as error:
                problem = f"{type(error).__name__}: {error}"
            else:
                if status == HTTPStatus.OK:
                    return answer
                text = answer.decode(errors="replace")[:500]
                if status < HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.TOO_MANY_REQUESTS:
                    raise Rejected(self.url + path, status, text)
                problem = f"status {status}: {text}"
            if death := self.death():
                raise GeneratorFailed(death)
            log.debug("%s%s failed: %s", self.url, path, problem)
        raise GeneratorFailed(
            f"The vLLM server at {self.url} failed {path} {attempt + 1} time(s), last with {problem}. "
            "Bring it back, or set rollout.backend=native rollout.url=null rollout.gpus=0."
        )

    def models(self) -> list[dict[str, Any]]:
        """The base model, and then the adapters."""
        try:
            return list(json.loads(self.ask("/v1/models"))["data"])
        except (ValueError, LookupError, TypeError) as error:
            raise GeneratorFailed(f"{self.url} is not a vLLM server. Correct rollout.url.") from error

    def wait_until_up(self, seconds: float, cancelled: Callable[[], bool]) -> None:
        deadline, told = time.monotonic() + seconds, False
        while not cancelled():
            try:
                self.once().ask("/health")
                return
            except Rejected:
                raise
            except GeneratorFailed as error:
                if death := self.death():  # it may have ended just after the request failed
                    raise GeneratorFailed(death) from error
                if time.monotonic() > deadline:
                    raise GeneratorFailed(
                        f"No vLLM server answered at {self.url} within {seconds:g} seconds. Check that it is "
                        "running there, or raise rollout.start_timeout."
                    ) from error
            if not told:
                log.info("Waiting up to %g seconds for the vLLM server at %s.", seconds, self.url)
                told = True
            time.sleep(FIRST_PAUSE_SECONDS)
        raise KeyboardInterrupt

    def abort(self) -> None:
        """Ends every request, now and later. vLLM stops working on one whose connection has closed."""
        self._aborted.set()
        for connection in list(self._open):
            with suppress(OSError, AttributeError):  # it may have closed, or not yet have opened
                connection.sock.shutdown(socket.SHUT_RDWR)

    def _send(self, path: str, body: dict[str, Any] | None) -> tuple[int, bytes]:
        parts, headers = urlsplit(self.url + path), {"Content-Type": "application/json"}
        if key := self.key or os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with closing(kind(parts.netloc, timeout=min(CONNECT_SECONDS, self.timeout))) as connection:
            self._open.add(connection)
            try:
                connection.connect()
                if self._aborted.is_set():
                    raise ConnectionAbortedError
                connection.sock.settimeout(self.timeout)
                connection.request("POST" if body else "GET", parts.path, json.dumps(body) if body else None, headers)
                response = connection.getresponse()
                return response.status, response.read()
            finally:
                self._open.discard(connection)
