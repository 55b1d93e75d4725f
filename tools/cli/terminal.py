"""A command's two streams: its result on standard output, and its progress and errors on standard error."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from datetime import timedelta
from typing import TextIO

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, ProgressColumn, SpinnerColumn, Task, TextColumn, TimeElapsedColumn
from rich.table import Table

from pomona.compile_specs.files import writing
from pomona.tools.reports import Report, printable, text

_PIPE_WIDTH = 200  # Nobody sees an edge there, and a path that is not folded can be searched for.
_LINE_SECONDS = 30  # Between the lines about one long step, where there is no terminal to draw a bar on.
# The library's messages advise in Python's terms. These are the command's.
_ON_THE_COMMAND_LINE = {
    "pomona.explain()": "`pomona explain`",
    "pass sidecar_dir=": "pass --sidecar-dir",
    "Lower without aot_compile_config": "Export without --aot",
    ", or pomona.backends.coreai.compile_pte": "",
}


def in_command_terms(message: str) -> str:
    for python, command in _ON_THE_COMMAND_LINE.items():
        message = message.replace(python, command)
    return message


def _remaining(done: float, elapsed: float) -> str:
    estimate = f", about {timedelta(seconds=round(elapsed * (1 - done) / done))} left" if done else ""
    return f"{done:.0%}{estimate}"


class _Estimate(ProgressColumn):
    """A bar and the time that is left, for a step that knows how far it is."""

    def render(self, task: Task) -> RenderableType:
        if task.total is None:
            return ""
        row = Table.grid(padding=(0, 1))
        row.add_row(BarColumn(24).render(task), _remaining(task.completed, task.elapsed or 0))
        return row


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
        self._last_line = 0.0
        self._is_reasoning = False
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn(), _Estimate()
        self._spinner = Progress(
            *columns, console=self._notes, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def step(self, label: str, done: float | None = None, /) -> None:
        """A `Progress`. Each step gets a line once it is done, and on a terminal a spinner or a bar until then."""
        label, now = printable(label), time.monotonic()
        if self._step is None or self._step[0] != label:
            self.end_step()
            self._step, self._last_line = (label, now), now
            if self._notes.is_terminal:
                self._spinner.add_task(label, total=None)
                self._spinner.start()
        if done is None:
            return
        if self._notes.is_terminal:
            self._spinner.update(self._spinner.task_ids[0], total=1, completed=done)
        elif now - self._last_line >= _LINE_SECONDS:
            self.note(f"{label}: {_remaining(done, now - self._step[1])}", "dim")
            self._last_line = now

    def end_step(self, *, done: bool = True) -> None:
        for task in self._spinner.task_ids:
            self._spinner.stop()
            self._spinner.remove_task(task)
        if self._step and done:
            self.note(f"{self._step[0]}: {time.monotonic() - self._step[1]:.1f} s", "dim")
        self._step = None

    def note(self, message: object, style: str = "") -> None:
        self._notes.print(text(message, style), soft_wrap=True)

    def stream_reasoning(self, piece: str) -> None:
        """On standard error, so that standard output has only the answer."""
        self._notes.print(text(piece, "dim"), end="", soft_wrap=True)
        self._is_reasoning = True

    def stream(self, piece: str) -> None:
        if self._is_reasoning:
            self._notes.print("\n")
            self._is_reasoning = False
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

    def show_aside(self, report: Report) -> None:
        """The report of a step that only prepares the command's result."""
        self.end_step()
        self.note(report.to_text(self._notes.width), "dim")

    def emit(self, record: logging.LogRecord) -> None:
        self.note(f"{record.levelname.lower()}: {in_command_terms(record.getMessage())}", "yellow")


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
