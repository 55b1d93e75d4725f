"""The one thread that drives Core AI's asynchronous API, so that a call works from any thread and any event loop."""

import asyncio
import atexit
import os
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import wait
from typing import Any, TypeVar

Result = TypeVar("Result")

_SETTLING_SECONDS = 0.05

_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process: a fork inherits the loop, but not its thread.


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self.delivering = threading.RLock()

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        """Core AI's bindings never release the handle that this returns, and it holds all outputs of the call."""
        with self.delivering:
            super().call_soon_threadsafe(callback, *args, context=context)

    def settle(self) -> None:
        """Let Core AI's thread leave Python. One that asks for the GIL after Python has ended aborts the process."""
        if self.delivering.acquire(timeout=1):  # A fork may have inherited it locked.
            self.delivering.release()
        time.sleep(_SETTLING_SECONDS)


def _loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = _Loop()
            atexit.register(loop.settle)
            threading.Thread(target=loop.run_forever, name="pomona-coreai", daemon=True).start()
        return _loops[os.getpid()]


def run(work: Coroutine[Any, Any, Result]) -> Result:
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return future.result()
    except KeyboardInterrupt:
        wait([future])  # Core AI cannot be stopped, and the next call must not overlap this one's writes.
        raise
