"""What a Model shares with the Core AI engines of its methods."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class LoadContext:
    """One for each Model. A method that ExecuTorch's own Runtime loads gets none, and keeps its state to itself."""

    sidecar_dir: Path
    state: dict[str, Any] = field(default_factory=dict)  # By name. An engine fills in what is missing; reset() clears.
    writes: int = 0  # How often an engine has changed the state, so that Model knows of a call that failed half-way.
    assets: list[str] = field(default_factory=list)  # What the engines loaded: "portable" or an architecture.
    shared: dict[str, Any] = field(default_factory=dict)  # Loaded assets, so that methods open each one once.
