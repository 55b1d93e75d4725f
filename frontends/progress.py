"""How long work says where it is."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, label: str, done: float | None = None, /) -> object:
        """A new label starts a new step. `done` is the share of the step that is finished, where that is known."""


def silent(label: str, done: float | None = None, /) -> None:
    """Report nothing."""
