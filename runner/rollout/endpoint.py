"""A client for the chat completions of an OpenAI-compatible server, with bounded concurrency and retries."""

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from runner.config.storage import without_secrets
from runner.rollout.limits import in_thread

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0  # seconds
REJECTED, CUT_OFF = "was rejected by the server", "was cut off at the request's max_tokens"
_ABOUT_THE_REQUEST = (400, 413, 422)  # such as a text that is too long, or that a filter blocks
_PASSING = (408, 409, 429)  # and all from 500


class EndpointFailed(Exception):
    pass


@dataclass(frozen=True)
class Reply:
    text: str
    fault: str | None = None

    @property
    def is_whole(self) -> bool:
        return self.fault is None

    @property
    def is_rejection(self) -> bool:
        return self.fault == REJECTED


@dataclass(frozen=True)
class ChatEndpoint:
    url: str  # as OpenAI's clients take it, with or without /chat/completions
    key: str = field(repr=False)
    concurrency: int
    retries: int
    timeout: float

    def ask(self, bodies: Sequence[dict[str, Any]], on_reply: Callable[[int, Reply], None]) -> list[Reply]:
        """`on_reply` is called as each arrives, one at a time, so that a failure loses none that was paid for."""
        waiting, replies = list(enumerate(bodies))[::-1], {}
        lock, given_up = threading.Lock(), threading.Event()

        def work() -> None:
            try:
                while not given_up.is_set():
                    with lock:
                        if not waiting:
                            return
                        index, body = waiting.pop()
                    if (reply := self._with_retries(body, given_up)) is not None:
                        with lock:
                            replies[index] = reply
                            on_reply(index, reply)
            except Exception:
                given_up.set()
                raise

        try:
            for worker in [in_thread(work) for _ in range(min(self.concurrency, len(bodies)))]:
                worker.result()
        finally:
            given_up.set()
        return [replies[index] for index in range(len(bodies))]

    def _with_retries(self, body: dict[str, Any], given_up: threading.Event) -> Reply | None:
        for attempt in range(self.retries + 1):
            pause = FIRST_PAUSE * 2**attempt
            try:
                return self._post(body)
            except HTTPError as error:
                cause = f"status {error.code}, {self._excerpt(error.read())}"
                if error.code in _ABOUT_THE_REQUEST:
                    return Reply(cause, REJECTED)
                if error.code < 500 and error.code not in _PASSING:
                    what = "the key, and api_key_env" if error.code in (401, 403) else "url and model"
                    raise EndpointFailed(f"{without_secrets(self.url)} answered with {cause}. Check {what}.") from None
                if (asked := error.headers.get("Retry-After", "")).isdecimal():
                    pause = int(asked)
            except (OSError, HTTPException) as error:
                cause = str(getattr(error, "reason", error)) or type(error).__name__
            if attempt < self.retries and given_up.wait(min(pause, LONGEST_PAUSE)):
                return None
        raise EndpointFailed(
            f"{without_secrets(self.url)} gave no answer in {self.retries + 1} tries ({cause}). "
            "Check that the server is up, or raise retries or timeout."
        )

    def _post(self, body: dict[str, Any]) -> Reply:
        address = urlsplit(self.url)
        path = address.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        headers = {"Content-Type": "application/json", "User-Agent": "espalier"}
        request = Request(address._replace(path=path).geturl(), json.dumps(body).encode(), headers)
        if self.key:  # a redirect must not take it to another host
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        with urlopen(request, timeout=self.timeout) as response:
            data = response.read()
        try:
            choice = json.loads(data)["choices"][0]
            text = choice["message"].get("content") or ""
        except (ValueError, LookupError, TypeError, AttributeError):
            raise HTTPException(f"this is not a chat completion: {self._excerpt(data)}") from None
        return Reply(str(text), CUT_OFF if choice.get("finish_reason") == "length" else None)

    def _excerpt(self, data: bytes) -> str:
        text = " ".join(data.decode(errors="replace").split())
        return (text.replace(self.key, "(hidden)") if self.key else text)[:200]
