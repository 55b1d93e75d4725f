"""A command's two streams: its result on standard output, and its progress and errors on standard error."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import TextIO

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from pomona.compile_specs.files import writing
from pomona.tools.reports import Report, printable, text

_PIPE_WIDTH = 200  # Nobody sees an edge there, and a path that is not folded can be searched for.


class Terminal(logging.Handler):
    """It also shows pomona's own log."""

    def __init__(self, out: TextIO, err: TextIO, *, as_json: bool) -> None:
        super().__init__()
        self.as_json, self._out = as_json, out
        self._results, self._notes = (
            Console(file=file, width=None if file.isatty() or "COLUMNS" in os.environ else _PIPE_WIDTH, markup=False)
            for file in (out, err)
        )
        self._step: tuple[str, float] | None = None
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        self._spinner = Progress(
            *columns, console=self._notes, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def step(self, label: str) -> None:
        """Start the next step. Each gets a line once it is done, and on a terminal a spinner until then."""
        self.end_step()
        self._step = printable(label), time.monotonic()
        if self._notes.is_terminal:
            self._spinner.add_task(self._step[0], total=None)
            self._spinner.start()

    def end_step(self, *, done: bool = True) -> None:
        for task in self._spinner.task_ids:
            self._spinner.stop()
            self._spinner.remove_task(task)
        if self._step and done:
            self.note(f"{self._step[0]}: {time.monotonic() - self._step[1]:.1f} s", "dim")
        self._step = None

    def note(self, message: object, style: str = "") -> None:
        self._notes.print(text(message, style), soft_wrap=True)

    def stream(self, piece: str) -> None:
        with writing("to standard output"):
            self._out.write(printable(piece))
            self._out.flush()

    def end_text(self, report: Report) -> None:
        """After the pieces of `stream`."""
        self.stream("\n")
        self.note(report, "dim")

    def prompt(self) -> None:
        self._notes.print(text("> ", "bold"), end="")

    def show(self, report: Report) -> None:
        self.end_step()
        if self.as_json:
            self.stream(report.to_json() + "\n")
        elif self._results.is_terminal:
            self._results.print(report)
        else:
            self.stream(report.to_text(self._results.width) + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.note(f"{record.levelname.lower()}: {record.getMessage()}", "yellow")


@contextmanager
def opened(*, as_json: bool, verbose: bool) -> Iterator[Terminal]:
    """Until the block ends, what dependencies print, from Python or from C++, goes to standard error or nowhere."""
    logger = logging.getLogger("pomona")
    with ExitStack() as stack:
        _flush()
        out, err = stack.enter_context(_own(1, sys.stdout)), stack.enter_context(_own(2, sys.stderr))
        sink = err if verbose else stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123
        for number, original in ((1, out), (2, err)):
            os.dup2(sink.fileno(), number)
            stack.callback(os.dup2, original.fileno(), number)
        stack.callback(_flush)
        stack.enter_context(redirect_stdout(sys.stderr))
        terminal = Terminal(out, err, as_json=as_json)
        stack.callback(terminal.end_step, done=False)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, terminal)
        logger.propagate = False
        logger.setLevel(logging.INFO if verbose else logging.WARNING)
        logger.addHandler(terminal)
        yield terminal


@contextmanager
def _own(number: int, stream: TextIO) -> Iterator[TextIO]:
    file = open(os.dup(number), "w", encoding=stream.encoding, errors="backslashreplace")  # noqa: PTH123, SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # Each write was flushed, so this repeats a failure that has been reported.
            file.close()


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
