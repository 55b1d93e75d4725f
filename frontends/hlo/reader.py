"""Copies a parsed StableHLO module into plain data."""

import functools
import math
import re
from typing import Any

import numpy as np
import torch
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from pomona.errors import PomonaError
from pomona.frontends.hlo import limits
from pomona.frontends.hlo.program import Block, ForeignType, Module, Op, TensorType, Type, Variable

_DTYPES = {
    "i1": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "ui8": torch.uint8,
    "ui16": torch.uint16,
    "ui32": torch.uint32,
    "ui64": torch.uint64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
_DIMENSION_NUMBERS = (
    stablehlo.ConvDimensionNumbers,
    stablehlo.DotDimensionNumbers,
    stablehlo.GatherDimensionNumbers,
    stablehlo.ScatterDimensionNumbers,
)
_ENUMS = (stablehlo.ComparisonDirectionAttr, stablehlo.ComparisonTypeAttr)
_MAX_LOCATION_PARTS = 256


def read_module(module: ir.Module) -> Module:
    reader = _Reader()
    functions, public = {}, []
    for function in module.body.operations:
        if function.operation.name == "func.func" and len(function.regions[0].blocks):
            name = reader.attribute(function.attributes["sym_name"])
            functions[name] = reader.block(function.regions[0], 0)
            if reader.attributes(function.operation).get("sym_visibility", "public") == "public":
                public.append(name)
    if "main" not in functions and len(public) != 1:
        raise PomonaError(f"it has no function named main, and {len(public)} public functions")
    partitions = reader.attributes(module.operation).get("mhlo.num_partitions", 1)
    return Module(functions, "main" if "main" in functions else public[0], partitions)


class _Reader:
    def __init__(self) -> None:
        self.variables: dict[ir.Value, Variable] = {}
        # MLIR keeps one copy of each type, attribute and location, and so do we.
        self.type = functools.cache(_type)
        self.attribute = functools.cache(_attribute)
        self.location = functools.cache(_location)

    def block(self, region: ir.Region, depth: int) -> Block:
        limits.check_nesting(depth)
        if len(region.blocks) != 1:
            raise PomonaError(f"it has a region of {len(region.blocks)} blocks, where StableHLO has one")
        parameters = tuple(map(self.define, region.blocks[0].arguments))
        *ops, terminator = (self.op(op.operation, depth) for op in region.blocks[0].operations)
        return Block(parameters, tuple(ops), terminator.operands)

    def op(self, op: ir.Operation, depth: int) -> Op:
        return Op(
            op.name.removeprefix("stablehlo.").removeprefix("func."),
            tuple(self.variables[operand] for operand in op.operands),
            tuple(map(self.define, op.results)),
            self.attributes(op),
            tuple(self.block(region, depth + 1) for region in op.regions),
            *self.location(op.location),
        )

    def define(self, value: ir.Value) -> Variable:
        variable = self.variables[value] = Variable(self.type(value.type))
        return variable

    def attributes(self, op: ir.Operation) -> dict[str, Any]:
        return {name: self.attribute(op.attributes[name]) for name in op.attributes}


def _type(type: ir.Type, depth: int = 0) -> Type:
    if isinstance(type, ir.TupleType):
        limits.check_nesting(depth)
        return tuple(_type(type.get_type(i), depth + 1) for i in range(type.num_types))
    if isinstance(type, ir.RankedTensorType) and type.has_static_shape and str(type.element_type) in _DTYPES:
        if math.prod(filter(None, type.shape)) > limits.MAX_ELEMENTS:
            raise PomonaError(f"{type} has more than the limit of {limits.MAX_ELEMENTS:,} elements")
        return TensorType(tuple(type.shape), _DTYPES[str(type.element_type)])
    return ForeignType(str(type))


def _attribute(attribute: Any) -> Any:
    """The Python value of an attribute, or None for a kind that no lowering reads."""
    match attribute:
        case ir.StringAttr():
            return attribute.value_bytes.decode(errors="surrogateescape")
        case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr() | ir.FlatSymbolRefAttr():
            return attribute.value
        case ir.UnitAttr():
            return True
        case ir.DenseI64ArrayAttr() | ir.DenseBoolArrayAttr():
            return tuple(attribute)
        case ir.ArrayAttr():
            return tuple(map(_attribute, attribute))
        case ir.DictAttr():
            return {attribute[i].name: _attribute(attribute[i].attr) for i in range(len(attribute))}
        case ir.DenseElementsAttr():
            return _tensor(attribute)
    for kind in _DIMENSION_NUMBERS:
        if kind.isinstance(attribute):
            fields = [name for name, field in vars(kind).items() if isinstance(field, property)]
            return {name: getattr(kind(attribute), name) for name in fields}
    return next((kind(attribute).value for kind in _ENUMS if kind.isinstance(attribute)), None)


def _tensor(attribute: Any) -> torch.Tensor | None:
    """The values of a dense attribute. One repeated value stays one value, under strides of zero."""
    element, shape = str(attribute.type.element_type), tuple(attribute.type.shape)
    if element == "index":
        return torch.tensor([int(n) for n in re.findall(r"\d+", _literal(attribute))], dtype=torch.int64)
    if element not in _DTYPES:
        return None
    if element == "bf16":
        values = _bfloat16(_literal(attribute))
    else:
        array = np.asarray(attribute)
        array = np.array(array[(0,) * array.ndim] if attribute.is_splat else array)
        values = torch.from_numpy(array.view(array.dtype.str))  # PyTorch knows uint64 under one of its two names
    return values.reshape(()).expand(shape) if attribute.is_splat else values.reshape(shape)


def _literal(attribute: Any) -> str:
    return str(attribute).removeprefix("dense<").partition(">")[0]


def _bfloat16(literal: str) -> torch.Tensor:
    """Read bfloat16 from MLIR's printed form, because its bindings give no buffer for this type."""
    if literal.startswith('"0x'):
        return torch.frombuffer(bytearray.fromhex(literal[3:-1]), dtype=torch.bfloat16)
    bits = [
        int(word, 16) if word.startswith("0x") else torch.tensor(float(word)).bfloat16().view(torch.uint16).item()
        for word in re.findall(r"[^\s\[\],]+", literal)
    ]
    return torch.tensor(bits, dtype=torch.uint16).view(torch.bfloat16)


def _location(location: ir.Location) -> tuple[str, tuple[str, ...]]:
    """An instruction's name in the file, and its source lines as Python prints them, outermost first."""
    label, frames = "", []
    pending: list[tuple[Any, str]] = [(location, "<module>")]
    for _ in range(_MAX_LOCATION_PARTS):
        if not pending:
            break
        part, function = pending.pop()
        match part:
            case ir.NameLoc():
                name = _one_line(part.name_str)
                label = label or name
                pending.append((part.child_loc, name))
            case ir.CallSiteLoc():
                pending += [(part.caller, "<module>"), (part.callee, "<module>")]
            case ir.FusedLoc():
                pending += [(inner, function) for inner in reversed(part.locations)]
            case ir.FileLineColLoc() if part.filename != "-":  # "-" is the parser's name for the text itself
                frames.append(f'File "{_one_line(part.filename)}", line {part.start_line}, in {function}')
    return label, tuple(reversed(frames))


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
