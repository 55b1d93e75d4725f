"""What the user asks of quantization."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TypeAlias

from pomona.errors import PomonaError

WIDTHS = (3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)  # What MLX's kernels keep packed.
FLOAT = "float"

_KINDS = {f"int{bits}": bits for bits in WIDTHS}

Calibration: TypeAlias = bool | str | os.PathLike[str]  # Whether to calibrate, or the text file to do it on.


@dataclass(frozen=True)
class Recipe:
    kind: str
    group_size: int = 32
    by_module: Mapping[str, int | str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, kind: str | None, group_size: int, by_module: Mapping[str, int | str] | None, calibration: Calibration
    ) -> "Recipe | None":
        if not kind and (by_module or not isinstance(calibration, bool)):
            raise PomonaError("Bits by module and a text to calibrate on need --quantize, or `quantize=`.")
        return cls(kind, group_size, by_module or {}) if kind else None

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise PomonaError(f"quantize must be one of {', '.join(_KINDS)}, not {self.kind!r}.")
        if self.group_size not in GROUP_SIZES:
            sizes = ", ".join(map(str, GROUP_SIZES))
            raise PomonaError(f"The group size must be one of {sizes}, not {self.group_size}.")
        for pattern, bits in self.by_module.items():
            if bits not in (*WIDTHS, FLOAT):
                raise PomonaError(
                    f"The bits of {pattern} must be {', '.join(map(str, WIDTHS))} or float, not {bits!r}."
                )

    def bits(self, names: list[str]) -> int | None:
        """Of the weight with these names, or None to leave it. The last pattern that matches decides."""
        asked = [bits for pattern, bits in self.by_module.items() if matches(pattern, names)]
        bits = asked[-1] if asked else _KINDS[self.kind]
        return None if bits == FLOAT else int(bits)


def matches(pattern: str, names: list[str]) -> bool:
    """A pattern stands for whole parts of a path, anywhere in it: `layers.1` is not `layers.10`."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)
