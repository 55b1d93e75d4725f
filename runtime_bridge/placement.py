"""Where a model's Core AI delegates are asked to run, and where they do."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from pomona.compile_specs.options import Compute


@dataclass(frozen=True)
class Placement:
    is_system: bool  # Whether the runtime is that of macOS 27 or later. The one in coreai-core has only the CPU.
    compute: Compute  # For the system's runtime a preference: it moves what that unit cannot run.

    @property
    def runtime(self) -> str:
        return "the system's Core AI" if self.is_system else "coreai-core's CPU runtime"

    def __str__(self) -> str:
        return f"{self.runtime}, preferring {self.compute}" if self.is_system else self.runtime


@dataclass
class Loading:
    """The load of one file. Its engines read `compute`, and fill in the rest."""

    compute: Compute | None = None
    placements: list[Placement] = field(default_factory=list)
    sizes: dict[str, list[int]] = field(default_factory=dict)  # The only values that a symbol may have.


current: ContextVar[Loading | None] = ContextVar("pomona_loading", default=None)
