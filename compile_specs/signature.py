"""What a method or a partition takes and returns. runtime_bridge/native/core checks a call against it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from pomona.compile_specs.envelope import SIGNATURE
from pomona.compile_specs.expressions import Expression, evaluate
from pomona.errors import PomonaError

# The compile spec, on each delegate, that describes the whole method. A method with no delegate has it in the
# file's named data, as "pomona.signature.<method>".
SIGNATURE_KEY = "pomona.signature"
# The compile spec whose value is the same on all delegates of the methods that share state.
SHARED_STATE_KEY = "pomona.shared_state"
# The mark, in an input's meta["custom"], that puts it in `optional_inputs`.
OPTIONAL_KEY = "pomona.optional"
# The compile spec of a file with several methods, of which one keeps state in ExecuTorch's planned memory.
OWN_MEMORY_KEY = "pomona.needs_own_memory"

Tree = Any  # A nest of [kind, keys, children], with None for a leaf.


@dataclass(frozen=True)
class Slot:
    """An input, an output or a buffer: a tensor, or else a scalar or constant equal to `value`."""

    name: str
    dtype: str | None = None  # As torch spells it, such as "float32". None for anything but a tensor.
    shape: list[Expression] = field(default_factory=list)
    value: Any = None
    symbolic: bool = False  # Whether `value` is an Expression.


@dataclass(frozen=True)
class Symbol:
    """A dynamic size. Dimension `axis` of input `input` (with no axis, the input itself) is scale * size + offset."""

    name: str
    input: int
    axis: int | None
    scale: int
    offset: int
    min: int
    max: int


@dataclass(frozen=True)
class Guard:
    """A condition on the symbols that export took for granted, such as the side of a branch."""

    holds: Any  # An Expression.
    message: str


@dataclass(frozen=True)
class Signature:
    inputs: list[Slot]
    symbols: list[Symbol]
    outputs: list[Slot]
    input_tree: Tree = None  # Of (args, kwargs).
    output_tree: Tree = None
    mutated_inputs: list[int] = field(default_factory=list)  # ExecuTorch returns these before the outputs.
    state: list[Slot] = field(default_factory=list)  # Mutated buffers, in a delegate or not.
    outside_buffers: list[str] = field(default_factory=list)  # Those of them that ExecuTorch holds.
    guards: list[Guard] = field(default_factory=list)
    # Pairs of inputs that were one tensor at export, so that the method reads the second in place of the first.
    tied_inputs: list[list[int]] = field(default_factory=list)
    optional_inputs: list[int] = field(default_factory=list)  # Zeros like the first input, if they are left out.

    def to_data(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_data(cls, data: Any) -> "Signature":
        kinds = {"inputs": Slot, "outputs": Slot, "state": Slot, "symbols": Symbol, "guards": Guard}
        try:
            return cls(**{**data, **{key: [kind(**item) for item in data[key]] for key, kind in kinds.items()}})
        except (TypeError, KeyError) as error:
            raise PomonaError(f"The method signature is damaged: {error}.") from error

    def to_bytes(self) -> bytes:
        return SIGNATURE.seal(self.to_data())

    @classmethod
    def from_bytes(cls, data: bytes) -> "Signature":
        return cls.from_data(SIGNATURE.open(data))

    def describe(self, slot: Slot) -> str:
        """A slot's type in words, such as "int64[1, 4..256]"."""
        if slot.dtype is None:
            return "a number" if slot.symbolic else repr(slot.value)
        ends = [{s.name: s.min for s in self.symbols}, {s.name: s.max for s in self.symbols}]

        def span(size: Expression) -> str:
            try:
                return "..".join(dict.fromkeys(str(evaluate(size, end)) for end in ends))
            except (KeyError, ZeroDivisionError):  # The size depends on the data.
                return "?"

        return f"{slot.dtype}[{', '.join(map(span, slot.shape))}]"

    def range_message(self, symbol: Symbol) -> str:
        """What to say when `symbol` is out of range, with {} in place of the size that was given."""
        low, high = (symbol.scale * end + symbol.offset for end in (symbol.min, symbol.max))
        place = "Input" if symbol.axis is None else f"Dimension {symbol.axis} of input"
        steps = f" in steps of {symbol.scale}" if symbol.scale != 1 else ""
        return f"{place} {self.inputs[symbol.input].name!r} is {{}}, outside the exported range {low} to {high}{steps}."
