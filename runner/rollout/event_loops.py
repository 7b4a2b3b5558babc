"""Runs the user's async rewards and tools.

The loops last as long as the process, because a client or a semaphore that a function keeps belongs to the loop in
which it was first used.
"""

import asyncio
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any


@cache
def background_loop() -> asyncio.AbstractEventLoop:
    """Return an event loop that runs in a thread of its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@cache
def _main_thread_loop() -> asyncio.AbstractEventLoop:
    """Return an event loop for the main thread, where code may use signals and can be interrupted."""
    return asyncio.new_event_loop()


def _is_in_event_loop() -> bool:
    """True if this thread is running an event loop already, as a notebook's kernel is."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Wait for a coroutine and return its result. It is cancelled if the wait is interrupted."""
    if threading.current_thread() is threading.main_thread() and not _is_in_event_loop():
        task = _main_thread_loop().create_task(coroutine)
        try:
            return _main_thread_loop().run_until_complete(task)
        finally:
            task.cancel()
    future = asyncio.run_coroutine_threadsafe(coroutine, background_loop())
    try:
        return future.result()
    finally:
        future.cancel()
