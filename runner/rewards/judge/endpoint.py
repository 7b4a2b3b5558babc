"""A client for the chat completions of an OpenAI-compatible server, with bounded concurrency and retries."""

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from runner.config.storage import without_secrets
from runner.core.backoff import SharedBackoff, asked_pause, with_jitter
from runner.data.layouts.turns import REASONING_KEYS
from runner.rendering.thoughts import answer_of
from runner.rollout.limits import in_thread

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0  # seconds
REJECTED, CUT_OFF = "was rejected by the server", "was cut off at the request's max_tokens"
_ABOUT_THE_REQUEST = (400, 413, 422)  # such as a text that is too long, or that a filter blocks
_RATE_LIMITS = (429, 529)  # the second is Anthropic's for an overloaded server
_PASSING = (408, 409, 429)  # and all from 500
_EXCERPT_CHARACTERS = 1000


class EndpointFailed(Exception):
    pass


class _GivenUp(Exception):
    """Ends a thread after another has failed, or the caller has stopped waiting."""


@dataclass(frozen=True)
class Reply:
    text: str
    fault: str | None = None
    has_thought: bool = field(default=False, compare=False)  # the model spent tokens on reasoning

    @property
    def is_whole(self) -> bool:
        return self.fault is None

    @property
    def is_rejection(self) -> bool:
        return self.fault == REJECTED


Post = Callable[[dict[str, Any]], Reply]


@dataclass(frozen=True)
class ChatEndpoint:
    url: str  # as OpenAI's clients take it, with or without /chat/completions
    key: str = field(repr=False)
    concurrency: int
    retries: int
    timeout: float
    rate_limit_wait: float

    def ask(
        self, questions: Sequence[str], send: Callable[[str, Post], Reply], on_reply: Callable[[str, Reply], None]
    ) -> list[Reply]:
        """Return each question's reply. `send` makes the requests for one question with the function that it is given.

        `on_reply` is called as each arrives, one at a time, so that a failure loses none that was paid for.
        """
        waiting, replies = list(enumerate(questions))[::-1], {}
        lock, given_up = threading.Lock(), threading.Event()
        post = partial(self._with_retries, SharedBackoff(FIRST_PAUSE, LONGEST_PAUSE, self.rate_limit_wait), given_up)

        def work() -> None:
            try:
                while True:
                    with lock:
                        if not waiting:
                            return
                        index, question = waiting.pop()
                    reply = send(question, post)
                    with lock:
                        replies[index] = reply
                        on_reply(question, reply)
            except _GivenUp:
                return
            except Exception:
                given_up.set()
                raise

        try:
            for worker in [in_thread(work) for _ in range(min(self.concurrency, len(questions)))]:
                worker.result()
        finally:
            given_up.set()
        return [replies[index] for index in range(len(questions))]

    def _with_retries(self, backoff: SharedBackoff, given_up: threading.Event, body: dict[str, Any]) -> Reply:
        """A rate limit is waited out within `rate_limit_wait`. Other passing failures get `retries` more tries."""
        address, failures = without_secrets(self.url), 0
        while True:
            backoff.wait(given_up)
            if given_up.is_set():
                raise _GivenUp
            asked = None
            try:
                reply = self._post(body)
            except HTTPError as error:
                cause, asked = f"status {error.code}, {self._error_text(error)}", asked_pause(error.headers)
                if error.code in _ABOUT_THE_REQUEST:
                    return Reply(cause, REJECTED)
                self._fail_if_lasting(error.code, cause)
                if error.code in _RATE_LIMITS or (error.code == 503 and asked is not None):
                    if backoff.note_rate_limit(asked):
                        continue
                    wish = f" It asks for a pause of {asked:.0f} s." if asked else ""
                    raise EndpointFailed(
                        f"{address} limits the rate of requests for longer than {self.rate_limit_wait:g} s "
                        f"({cause[:200]}).{wish} Lower concurrency, or raise rate_limit_wait, in the judge's file."
                    ) from None
            except (OSError, HTTPException) as error:
                cause = str(getattr(error, "reason", error)) or type(error).__name__
            else:
                backoff.note_reply()
                return reply
            if failures == self.retries:
                raise EndpointFailed(
                    f"{address} gave no answer in {self.retries + 1} tries ({cause[:200]}). "
                    "Check that the server is up, or raise retries or timeout."
                )
            given_up.wait(min(max(with_jitter(FIRST_PAUSE * 2 ** min(failures, 30)), asked or 0), LONGEST_PAUSE))
            failures += 1

    def _fail_if_lasting(self, status: int, cause: str) -> None:
        """Raise if no later try can succeed."""
        if status == 429 and "insufficient_quota" in cause:
            what = "the account's credit"
        elif status in (401, 403):
            what = "the key, and api_key_env"
        elif status < 500 and status not in _PASSING:
            what = "url and model"
        else:
            return
        raise EndpointFailed(f"{without_secrets(self.url)} answered with {cause[:200]}. Check {what}.") from None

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
            message = choice["message"]
            text = str(message.get("content") or "")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise HTTPException(f"this is not a chat completion: {self._excerpt(data)}") from None
        # A server puts the thought in a field of its own, leaves it in the text, or hides it.
        has_thought = any(map(message.get, REASONING_KEYS)) or answer_of(text) != text or not text
        return Reply(text, CUT_OFF if choice.get("finish_reason") == "length" else None, has_thought)

    def _error_text(self, error: HTTPError) -> str:
        try:
            return self._excerpt(error.read())
        except (OSError, HTTPException):  # the connection broke after the status
            return ""

    def _excerpt(self, data: bytes) -> str:
        text = " ".join(data.decode(errors="replace").split())
        return (text.replace(self.key, "(hidden)") if self.key else text)[:_EXCERPT_CHARACTERS]
