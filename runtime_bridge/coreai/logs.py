"""Keep the log of Core AI's runtime off the terminal. It has no setting for that, and writes to descriptor 2."""

import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STANDARD_ERROR = 2
_lock = threading.Lock()


@contextmanager
def diverted() -> Iterator[None]:
    """The runtime's lines go to pomona's debug log. What other threads write meanwhile follows at the end."""
    with _lock, tempfile.TemporaryFile() as caught:
        terminal = os.dup(_STANDARD_ERROR)
        os.dup2(caught.fileno(), _STANDARD_ERROR)
        try:
            yield
        finally:
            os.dup2(terminal, _STANDARD_ERROR)
            os.close(terminal)
            caught.seek(0)
            for line in caught.readlines():
                if line.startswith(b"ODIE ["):
                    logging.getLogger("pomona").debug("%s", line.decode(errors="replace").rstrip())
                else:
                    os.write(_STANDARD_ERROR, line)
