"""Let Python end while a daemon thread is in a call. Native code that outlives the interpreter aborts the process."""

import atexit
import os
import threading
import time
from collections.abc import Callable

from pomona.errors import PomonaError

# For a thread between two calls to reach the next. torch aborts if Python ends while a thread is freeing a tensor.
_GRACE_SECONDS = 0.05

last_steps: list[Callable[[], None]] = []  # What to do once no call is left.
_depths: dict[int, int] = {}  # The threads that are in a call.
_ending_thread: int | None = None


class _Call:
    """Python waits for this block before it ends. A daemon thread then stops here, as it would a moment later."""

    def __enter__(self) -> None:
        thread = threading.get_ident()
        depth = _depths[thread] = _depths.get(thread, 0) + 1
        if depth == 1 and _ending_thread not in (None, thread):
            self.__exit__()

    def __exit__(self, *_: object) -> None:
        thread = threading.get_ident()
        _depths[thread] -= 1
        if not _depths[thread]:
            del _depths[thread]
            if _ending_thread not in (None, thread):
                threading.Event().wait()


exit_guard = _Call()


def check() -> None:
    """Cut a long call short if Python is waiting for it."""
    if _ending_thread not in (None, threading.get_ident()):
        raise PomonaError("Python is ending.")


class _AfterExitHandlers:
    """atexit drops its handlers when all have run. Any of them may still need a daemon thread."""

    is_armed = False  # multiprocessing also drops the handlers, without running them, in a child that it starts.

    def arm(self) -> None:
        self.is_armed = True

    def __del__(self) -> None:
        global _ending_thread
        if not self.is_armed:
            return
        _ending_thread = threading.get_ident()
        if threading.active_count() > 1:
            time.sleep(_GRACE_SECONDS)
        while set(_depths) - {_ending_thread}:
            time.sleep(0.005)
        for step in last_steps:
            step()


atexit.register(_AfterExitHandlers().arm)
os.register_at_fork(after_in_child=_depths.clear)
