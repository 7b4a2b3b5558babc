"""The user's tools and environment: finding them, and running them for one episode."""

import asyncio
import inspect
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from runner.core.errors import Refusal
from runner.core.user_code import accepted_arguments, load_object
from runner.methods.online import OnlineMethod
from runner.rollout.limits import Overdue, RolloutFailed, RolloutInterrupted, result_unless, settle

log = logging.getLogger(__name__)


class Toolbox:
    """As in TRL, the tools are `rl_method.tools` and the environment's public methods but `reset` and `get_reward`."""

    def __init__(self, method: OnlineMethod) -> None:
        self.method, self._reported = method, set[tuple[str, str]]()
        functions = [load_object(entry, "the tool") for entry in method.tools]
        self.factory = load_object(method.environment, "the environment") if method.environment else None
        own = self._environment_methods() if method.environment else {}
        self.has_reward = own.pop("get_reward", None) is not None
        self.schemas = [_schema(function) for function in [*functions, *own.values()]]
        self.functions = {function.__name__: function for function in functions}
        self.names = [schema["function"]["name"] for schema in self.schemas]
        if twice := next((name for name in self.names if self.names.count(name) > 1), None):
            raise Refusal(f"Two tools have the name {twice}. Rename one.")

    def _environment_methods(self) -> dict[str, Any]:
        what = f"The environment {self.method.environment}"
        if not callable(self.factory):
            raise Refusal(f"{what} is not a class, nor a function that makes an instance. Name one of these.")
        try:
            self.kind = self.factory if isinstance(self.factory, type) else type(self.factory())
        except Exception as error:
            raise Refusal(f"{what} raised {type(error).__name__}: {error}") from error
        found = {n: f for n, f in inspect.getmembers(self.kind, inspect.isfunction) if not n.startswith("_")}
        if found.pop("reset", None) is None:
            raise Refusal(f"{what} has no reset. Add `def reset(self, **row)`, which starts an episode.")
        return found

    def report(self, name: str, error: BaseException, what: str) -> None:
        """Once for each tool and kind of failure: the model sees them all, and may have caused them."""
        if (key := (name, type(error).__name__)) not in self._reported:
            self._reported.add(key)
            log.warning("The tool %s %s. That is its result; tools/failure_frequency counts such calls.", name, what)


def _schema(function: Any) -> dict[str, Any]:
    if not inspect.isroutine(function):
        raise Refusal(f"The tool {function!r:.100} is not a function. Give a class as rl_method.environment.")
    try:
        return dict(get_json_schema(function))
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise Refusal(
            f"The tool {function.__name__} cannot be described to the model: {error}. Give each argument a type hint, "
            "and a line under `Args:` in the docstring."
        ) from error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, because a client that a tool keeps belongs to the loop that it was first used in."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Session:
    """One episode's environment and calls. Its plain functions all run in one thread, as sqlite needs them to."""

    def __init__(self, toolbox: Toolbox, cancelled: Callable[[], bool]) -> None:
        self.toolbox, self.cancelled = toolbox, cancelled
        self.environment: Any = None
        self._queue: SimpleQueue[Callable[[], None] | None] | None = None

    def reset(self, row: dict[str, Any]) -> str | None:
        """Makes the environment, and returns its first observation."""
        assert self.toolbox.factory is not None
        self.environment = self._required("constructor", self.toolbox.factory, "tool_timeout")
        reset = self.environment.reset
        observation = self._required("reset", partial(reset, **accepted_arguments(reset, row)), "tool_timeout")
        if not isinstance(observation, str | None):
            raise RolloutFailed(f"The environment's reset must return text or None, and returned {observation!r:.200}.")
        return observation

    def reward(self) -> Any:
        return self._required("get_reward", self.environment.get_reward, "reward_timeout")

    def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The result as the model reads it, and whether the call failed."""
        toolbox, seconds = self.toolbox, self.toolbox.method.tool_timeout
        if name not in toolbox.names:
            return failure(f"Tool {name} not found."), True
        try:
            function = toolbox.functions.get(name) or getattr(self.environment, name)
            return str(self._run(partial(function, **arguments), seconds)), False
        except Overdue as error:
            if self.cancelled():
                raise RolloutInterrupted(f"The tool {name} had not returned when the run was stopped.") from None
            toolbox.report(name, error, f"did not return within rl_method.tool_timeout={seconds:g} s")
            return failure(f"{name} did not return within {seconds:g} s."), True
        except BaseException as error:  # code that the model wrote may call exit()
            toolbox.report(name, error, f"raised {type(error).__name__}: {error!s:.200}")
            return failure(str(error)), True

    def close(self) -> None:
        if self._queue:
            self._queue.put(None)
        self._queue = None

    def _required(self, name: str, function: Callable[[], Any], limit: str) -> Any:
        what, seconds = f"The {name} of {self.toolbox.kind.__name__}", getattr(self.toolbox.method, limit)
        try:
            return self._run(function, seconds)
        except Overdue:
            if self.cancelled():
                raise RolloutInterrupted(f"{what} had not returned when the run was stopped.") from None
            raise RolloutFailed(
                f"{what} did not return within {seconds:g} s. Mend it, or raise rl_method.{limit}."
            ) from None
        except Exception as error:
            raise RolloutFailed(f"{what} raised {type(error).__name__}: {error}") from error

    def _run(self, function: Callable[[], Any], seconds: float | None) -> Any:
        deadline = time.monotonic() + (seconds or math.inf)

        def is_overdue() -> bool:
            return self.cancelled() or time.monotonic() > deadline

        if self._queue is None:
            self._queue = SimpleQueue()
            threading.Thread(target=_serve, args=(self._queue,), daemon=True).start()
        future: Future[Any] = Future()
        self._queue.put(partial(settle, future, function))
        try:
            result = result_unless(future, is_overdue)
        except Overdue:
            self.close()  # a thread cannot be ended, so the next call gets another
            raise
        if not inspect.iscoroutine(result):
            return result
        future = asyncio.run_coroutine_threadsafe(_without_exit(result), _event_loop())
        try:
            return result_unless(future, is_overdue)
        finally:
            future.cancel()


async def _without_exit(coroutine: Awaitable[Any]) -> Any:
    try:
        return await coroutine
    except SystemExit as error:  # it would end the loop that all episodes share
        raise RuntimeError(str(error)) from error


def _serve(queue: "SimpleQueue[Callable[[], None] | None]") -> None:
    while work := queue.get():
        work()


def failure(message: str) -> str:
    """In TRL's form."""
    return str({"error": message})
