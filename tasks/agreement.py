"""Keep the ranks of a sharded model on one text. Their clocks, their draws and their chips' rounding all differ."""

import zlib
from dataclasses import dataclass

from pomona.errors import PomonaError
from pomona.runtime_bridge.registry import native


@dataclass(frozen=True)
class Agreement:
    """Every rank makes the same calls. With one rank they cost nothing."""

    ranks: int

    def on(self, choices: list[int]) -> list[int]:
        """Those of rank 0. Each rank has as many."""
        return native().gather_from_ranks(choices)[: len(choices)] if self.ranks > 1 and choices else choices

    def require_same(self, *request: object) -> None:
        if self.ranks > 1 and len(set(native().gather_from_ranks([zlib.crc32(repr(request).encode())]))) > 1:
            raise PomonaError("The ranks were given different prompts or options. Make the same call on each.")
