"""The one thread that drives Core AI's asynchronous API, so that a call works from any thread and any event loop."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import wait
from typing import Any, TypeVar

Result = TypeVar("Result")

_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process: a fork inherits the loop, but not its thread.


class _Loop(asyncio.SelectorEventLoop):
    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:
        """Core AI's bindings never release the handle that this returns, and it holds all outputs of the call."""
        super().call_soon_threadsafe(callback, *args, context=context)


def _loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = _Loop()
            threading.Thread(target=loop.run_forever, name="pomona-coreai", daemon=True).start()
        return _loops[os.getpid()]


def run(work: Coroutine[Any, Any, Result]) -> Result:
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return future.result()
    except KeyboardInterrupt:
        wait([future])  # Core AI cannot be stopped, and the next call must not overlap this one's writes.
        raise
