"""The user's tools and environment: finding them, and running them for one episode."""

import asyncio
import inspect
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from runner.core.errors import Refusal
from runner.core.image_values import is_pil_image
from runner.core.python_inputs import display_name, is_stored_code
from runner.core.stored_code import read_header
from runner.core.user_code import accepted_arguments, load_object
from runner.methods.online import OnlineMethod
from runner.rollout.event_loops import background_loop
from runner.rollout.limits import CallAbandoned, RolloutFailed, RolloutInterrupted, run_into_future, wait_for_result

log = logging.getLogger(__name__)

UNSEEN_IMAGE = (
    "returned an image, and a model is shown only the text of a tool's result. "
    "Return text, and put images in the prompt."
)


class Toolbox:
    """Holds the tools that the model may call, with their JSON schemas.

    As in TRL, these are `rl_method.tools` and the environment's public methods other than `reset` and `get_reward`.
    """

    def __init__(self, method: OnlineMethod) -> None:
        self.method = method
        self._reported: set[tuple[str, str]] = set()
        functions = [load_object(entry, "the tool") for entry in method.tools]

        self.factory: Any = None  # makes an environment
        environment_methods = {}
        if method.environment:
            self.factory = load_object(method.environment, "the environment")
            environment_methods = self._inspect_environment()
        self.has_reward = environment_methods.pop("get_reward", None) is not None

        self.schemas = [
            *map(_entry_schema, method.tools, functions),
            *map(function_schema, environment_methods.values()),
        ]
        self.names = [schema["function"]["name"] for schema in self.schemas]
        self.functions = dict(zip(self.names, functions, strict=False))  # the environment's names come last
        for name in self.names:
            if self.names.count(name) > 1:
                raise Refusal(f"Two tools have the name {name}. Rename one.")

    def _inspect_environment(self) -> dict[str, Any]:
        """Set `kind` to the environment's class, and return its public methods other than `reset`.

        An environment that cannot be created, or has no `reset`, is refused.
        """
        what = f"The environment {self.method.environment}"
        if not callable(self.factory):
            raise Refusal(f"{what} is not a class, nor a function that makes an instance. Name one of these.")
        try:
            if isinstance(self.factory, type):
                self.kind = self.factory
            else:
                self.kind = type(self.factory())
        except Exception as error:
            raise Refusal(f"{what} raised {type(error).__name__}: {error}") from error

        members = inspect.getmembers(self.kind, inspect.isfunction)
        found = {name: function for name, function in members if not name.startswith("_")}
        if found.pop("reset", None) is None:
            raise Refusal(f"{what} has no reset. Add `def reset(self, **row)`, which starts an episode.")
        return found

    def warn_once(self, name: str, error: BaseException, what: str) -> None:
        """Log a warning the first time that the tool `name` fails with this type of error.

        The model sees every failure, and may have caused it.
        """
        key = (name, type(error).__name__)
        if key not in self._reported:
            self._reported.add(key)
            log.warning("The tool %s %s. That is its result; tools/failure_frequency counts such calls.", name, what)

    def warn_of_image(self, name: str) -> None:
        """Log a warning the first time that the tool `name` returns an image."""
        key = (name, UNSEEN_IMAGE)
        if key not in self._reported:
            self._reported.add(key)
            log.warning("The tool %s %s", name, UNSEEN_IMAGE)


def _entry_schema(entry: str, function: Any) -> dict[str, Any]:
    """Return the schema of an entry of `rl_method.tools`. That of a tool from Python is stored beside it."""
    if is_stored_code(entry) and (schema := read_header(entry).tool_schemas.get(display_name(entry))):
        return schema
    return function_schema(function)


def function_schema(function: Any) -> dict[str, Any]:
    """Return the JSON schema that describes a tool to the model, or refuse the tool."""
    if not inspect.isroutine(function):
        raise Refusal(f"The tool {function!r:.100} is not a function. Give a class as rl_method.environment.")
    try:
        return dict(get_json_schema(function))
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise Refusal(
            f"The tool {function.__name__} cannot be described to the model: {error}. Give each argument a type hint, "
            "and a line under `Args:` in the docstring."
        ) from error


class Session:
    """Holds one episode's environment and runs its calls. Plain functions all run in one thread, as sqlite needs."""

    def __init__(self, toolbox: Toolbox, cancelled: Callable[[], bool], *, beside_images: bool = False) -> None:
        """`beside_images` says that the run has images. A tool that returns one, which no model sees, then stops it."""
        self.toolbox = toolbox
        self.cancelled = cancelled
        self.beside_images = beside_images
        self.environment: Any = None
        self._queue: SimpleQueue[Callable[[], None] | None] | None = None

    def reset(self, row: dict[str, Any]) -> str | None:
        """Create the environment, and return its first observation."""
        assert self.toolbox.factory is not None
        self.environment = self._run_or_fail("constructor", self.toolbox.factory, "tool_timeout")
        reset = self.environment.reset
        observation = self._run_or_fail("reset", partial(reset, **accepted_arguments(reset, row)), "tool_timeout")
        if not isinstance(observation, str | None):
            raise RolloutFailed(f"The environment's reset must return text or None, and returned {observation!r:.200}.")
        return observation

    def reward(self) -> Any:
        """Return what the environment's `get_reward` gives for the episode."""
        return self._run_or_fail("get_reward", self.environment.get_reward, "reward_timeout")

    def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Run a tool. Return its result as the model reads it, and whether the call failed."""
        toolbox = self.toolbox
        seconds = toolbox.method.tool_timeout
        if name not in toolbox.names:
            return error_result(f"Tool {name} not found."), True
        try:
            function = toolbox.functions.get(name) or getattr(self.environment, name)
            result = self._run(partial(function, **arguments), seconds)
            text = str(result)
        except CallAbandoned as error:
            if self.cancelled():
                raise RolloutInterrupted(f"The tool {name} had not returned when the run was stopped.") from None
            toolbox.warn_once(name, error, f"did not return within rl_method.tool_timeout={seconds:g} s")
            return error_result(f"{name} did not return within {seconds:g} s."), True
        except BaseException as error:  # code that the model wrote may call exit()
            toolbox.warn_once(name, error, f"raised {type(error).__name__}: {error!s:.200}")
            return error_result(str(error)), True
        if _holds_image(result):
            if self.beside_images:
                raise RolloutFailed(f"The tool {name} {UNSEEN_IMAGE}")
            toolbox.warn_of_image(name)
        return text, False

    def close(self) -> None:
        """Let the session's thread end once its current call returns."""
        if self._queue:
            self._queue.put(None)
        self._queue = None

    def _run_or_fail(self, name: str, function: Callable[[], Any], limit: str) -> Any:
        """Return the result of an environment's function, or raise RolloutFailed if it raises or times out.

        `name` names the function in messages, and `limit` is the `rl_method` key that holds its timeout.
        """
        what = f"The {name} of {self.toolbox.kind.__name__}"
        seconds = getattr(self.toolbox.method, limit)
        try:
            return self._run(function, seconds)
        except CallAbandoned:
            if self.cancelled():
                raise RolloutInterrupted(f"{what} had not returned when the run was stopped.") from None
            raise RolloutFailed(
                f"{what} did not return within {seconds:g} s. Mend it, or raise rl_method.{limit}."
            ) from None
        except Exception as error:
            raise RolloutFailed(f"{what} raised {type(error).__name__}: {error}") from error

    def _run(self, function: Callable[[], Any], seconds: float | None) -> Any:
        """Return the result of a plain or async function. Raises CallAbandoned after `seconds`, or when cancelled."""
        deadline = time.monotonic() + (seconds or math.inf)

        def is_overdue() -> bool:
            """True if the call is to be abandoned."""
            return self.cancelled() or time.monotonic() > deadline

        if self._queue is None:
            self._queue = SimpleQueue()
            threading.Thread(target=_run_queue, args=(self._queue,), daemon=True).start()
        future: Future[Any] = Future()
        self._queue.put(partial(run_into_future, future, function))
        try:
            result = wait_for_result(future, is_overdue)
        except CallAbandoned:
            self.close()  # a thread cannot be ended, so the next call gets another
            raise
        if not inspect.iscoroutine(result):
            return result
        future = asyncio.run_coroutine_threadsafe(_catch_system_exit(result), background_loop())
        try:
            return wait_for_result(future, is_overdue)
        finally:
            future.cancel()


def _holds_image(result: Any) -> bool:
    """True for a PIL image, and for a list, tuple or dict with one among its values or its content parts."""
    values: list[Any] = []
    for part in result if isinstance(result, list | tuple) else [result]:
        values += part.values() if isinstance(part, dict) else [part]
    return any(map(is_pil_image, values))


async def _catch_system_exit(coroutine: Awaitable[Any]) -> Any:
    """Await the coroutine, and turn its SystemExit into an ordinary error."""
    try:
        return await coroutine
    except SystemExit as error:  # it would end the loop that all episodes share
        raise RuntimeError(str(error)) from error


def _run_queue(queue: "SimpleQueue[Callable[[], None] | None]") -> None:
    """Run the queue's functions in order, until it gives None."""
    while work := queue.get():
        work()


def error_result(message: str) -> str:
    """Format an error message as the tool result that the model reads, as TRL does."""
    return str({"error": message})
