"""The one thread that drives Core AI's asynchronous API, so that a call works from any thread and any event loop."""

import asyncio
import functools
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from pomona.runtime_bridge import shutdown

Result = TypeVar("Result")

_SETTLING_SECONDS = 0.05

_lock = threading.Lock()
# Core AI cannot be stopped, so an interrupted call runs on. Its exception's traceback keeps alive all that it uses.
_abandoned: dict[Future[Any], BaseException] = {}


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
        wait(list(_abandoned), timeout=1)
        if self.delivering.acquire(timeout=1):  # A fork may have inherited it locked.
            self.delivering.release()
        time.sleep(_SETTLING_SECONDS)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = _Loop()
    shutdown.last_steps.append(loop.settle)
    threading.Thread(target=loop.run_forever, name="pomona-coreai", daemon=True).start()
    return loop


def run(work: Coroutine[Any, Any, Result]) -> Result:
    with _lock:
        loop = _loop()
    for earlier in list(_abandoned):
        wait([earlier])
        _abandoned.pop(earlier, None)
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    except BaseException as error:
        if not future.done():
            _abandoned[future] = error
        raise
