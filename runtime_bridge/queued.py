"""A pass of a language model that MLX's device has been given, and may not have ended."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pomona.runtime_bridge import shutdown


class Choice(NamedTuple):
    """How the device chooses a token."""

    seen: list[int]  # The tokens that a repetition penalty is for.
    settings: tuple[float, int, float, float, float]  # Temperature, top-k, top-p, that penalty, and a uniform draw.


@dataclass(frozen=True)
class Queued:
    native: Any

    def token(self) -> int:
        """Wait for it. It is -1 if the logits are not finite. After an error, the model has to be reset."""
        with shutdown.waiting_for_it:
            return self.native.token()
