"""Where a model's Core AI delegates run."""

from dataclasses import dataclass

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
