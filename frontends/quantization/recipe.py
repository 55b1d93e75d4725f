"""What the user asks of quantization."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from pomona.errors import PomonaError
from pomona.frontends.options import DEFAULT_GROUP_SIZE, ImportOptions

WIDTHS = (3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)  # What MLX's kernels keep packed.
FLOAT = "float"


@dataclass(frozen=True)
class Recipe:
    width: int
    group_size: int = DEFAULT_GROUP_SIZE
    by_module: Mapping[str, int | str] = field(default_factory=dict)

    @classmethod
    def of(cls, options: ImportOptions) -> "Recipe | None":
        if not options.quantize:
            return None
        group_size = DEFAULT_GROUP_SIZE if options.group_size is None else options.group_size
        return cls(int(options.quantize.removeprefix("int")), group_size, options.bits or {})

    def __post_init__(self) -> None:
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
        bits = asked[-1] if asked else self.width
        return None if bits == FLOAT else int(bits)


def matches(pattern: str, names: list[str]) -> bool:
    """A pattern stands for whole parts of a path, anywhere in it: `layers.1` is not `layers.10`."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)
