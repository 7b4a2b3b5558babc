"""The requests that a run makes of a vLLM server, and what their failures mean for the run."""

import json
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from runner.core.http import Failure, HttpClient, RequestFailed
from runner.core.redaction import without_credentials
from runner.rollout.generator import GeneratorFailed

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10.0
HEALTH_POLL_SECONDS = 1.0


class RequestRejected(GeneratorFailed):
    """The vLLM server answered with an error status that a retry would not change."""

    def __init__(self, url: str, failure: Failure) -> None:
        super().__init__(f"The vLLM server answered {url} with {failure}")
        self.status = failure.status


@dataclass
class Client:
    """A vLLM server's HTTP interface. It is reached without a proxy, as it is on the run's own network."""

    url: str
    timeout: float
    retries: int
    exit_message: Callable[[], str | None] = lambda: None  # why a server that the run started has ended, if it has
    key: str | None = field(default=None, repr=False)  # None: the environment's VLLM_API_KEY

    def __post_init__(self) -> None:
        self.url = self.url.rstrip("/").removesuffix("/v1")
        key = self.key or os.environ.get("VLLM_API_KEY")
        self._http = HttpClient(timeout=self.timeout, connect_timeout=CONNECT_SECONDS, retries=self.retries, key=key)

    @property
    def address(self) -> str:
        """Return the server's URL as a message may show it."""
        return without_credentials(self.url)

    def without_retries(self) -> "Client":
        """Return a copy of this client with no retries and a short timeout."""
        return replace(self, timeout=min(CONNECT_SECONDS, self.timeout), retries=0)

    def request(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        """Send a GET, or with `body` a POST, and return the response's body. This is thread-safe.

        Raises RequestRejected if the server rejects the request, and GeneratorFailed once the retries are used up.
        """

        def stop_if_dead(failure: Failure) -> None:
            """End the retries if the run's own server has exited."""
            if exit_message := self.exit_message():
                raise GeneratorFailed(exit_message)
            log.debug("%s%s failed: %s", self.address, path, failure)

        try:
            return self._http.request(self.url + path, body, bytes, before_retry=stop_if_dead)
        except RequestFailed as error:
            failure = error.failure
        if failure.is_final:
            raise RequestRejected(self.address + path, failure)
        problem = str(failure)
        if failure.timed_out:
            problem = f"no answer in {self.timeout:g} seconds (rollout.timeout)"
        raise GeneratorFailed(
            f"The vLLM server at {self.address} failed {path} {self.retries + 1} time(s), last with {problem}. "
            "Bring it back, or set rollout.backend=native rollout.url=null rollout.gpus=0."
        )

    def models(self) -> list[dict[str, Any]]:
        """Return the server's entries from `/v1/models`: the base model, and then the adapters."""
        try:
            return list(json.loads(self.request("/v1/models"))["data"])
        except (ValueError, LookupError, TypeError) as error:
            raise GeneratorFailed(f"{self.address} is not a vLLM server. Correct rollout.url.") from error

    def wait_until_up(self, seconds: float, cancelled: Callable[[], bool]) -> None:
        """Wait until the server answers, or raise GeneratorFailed if it exits or `seconds` pass.

        Raises KeyboardInterrupt if `cancelled` becomes true first.
        """
        deadline = time.monotonic() + seconds
        has_logged = False
        while not cancelled():
            try:
                self.without_retries().request("/health")
                return
            except RequestRejected:
                raise
            except GeneratorFailed as error:
                if exit_message := self.exit_message():  # it may have ended just after the request failed
                    raise GeneratorFailed(exit_message) from error
                if time.monotonic() > deadline:
                    raise GeneratorFailed(
                        f"No vLLM server answered at {self.address} within {seconds:g} seconds. Check that it is "
                        "running there, or raise rollout.start_timeout."
                    ) from error
            if not has_logged:
                log.info("Waiting up to %g seconds for the vLLM server at %s.", seconds, self.address)
                has_logged = True
            time.sleep(HEALTH_POLL_SECONDS)
        raise KeyboardInterrupt

    def abort(self) -> None:
        """Abort this client's current and future requests. vLLM stops working on one whose connection has closed."""
        self._http.abort(hang_up=True)
