"""Fuses rotary position embedding: the rotation, then the tables behind it, then the features that it skips."""

import math
import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from pomona.backends.fx.fused_ops import ROPE, ROPE_AT
from pomona.backends.fx.nodes import (
    CASTS,
    EXPANDS,
    INDEX_DTYPES,
    MATMULS,
    PERMUTES,
    SLICES,
    TRANSPOSES,
    arguments,
    aten,
    keeps_order,
    on_last_axis,
    op_of,
    operand,
    overloads,
    permutation,
    val,
    with_copies,
)
from pomona.backends.fx.shapes import is_last_axis, is_one, same_shape, same_size, view_sizes
from pomona.backends.passes.engine import RulePass, rule
from pomona.backends.passes.patterns import Call, Match, Number, Pattern, Tensor, fusion
from pomona.backends.passes.rewriter import Rewriter

_SPLITS = with_copies("split.Tensor", "split_with_sizes") | overloads("chunk")


@dataclass(frozen=True)
class _Span:
    """`source[..., start:stop]`."""

    source: Node
    start: int
    stop: int


def _span(rewriter: Rewriter, node: Node) -> _Span | None:
    picks = rewriter.producer(node, {operator.getitem})
    cut = rewriter.producer(node.args[0], _SPLITS) if picks else rewriter.producer(node, SLICES)
    if cut is None:
        return None
    given, source = arguments(cut), rewriter.origin(operand(cut))
    width = val(source).shape[-1]
    if not is_last_axis(given["dim"], val(source)) or not isinstance(width, int):
        return None
    if picks:
        start = sum(piece.shape[-1] for piece in val(cut)[: node.args[1]])
        return _Span(source, start, start + val(node).shape[-1])
    if given["step"] != 1 or any(isinstance(given[bound], Node) for bound in ("start", "end")):
        return None
    return _Span(source, *slice(given["start"], given["end"]).indices(width)[:2])


def _joined(*parts: Pattern) -> Pattern:
    return Call(overloads("cat", "concat", "concatenate"), list(parts), where=on_last_axis)


@fusion(Tensor("x") * Tensor("cos") + _joined(Call(overloads("neg"), Tensor("back")), Tensor("front")) * Tensor("sin"))
def fuse_rotation(rewriter: Rewriter, match: Match) -> Node | None:
    x, cos, sin = match["x"], match["cos"], match["sin"]
    width = val(x).shape[-1] if val(x).ndim else None
    if not isinstance(width, int) or width % 2 or not val(x).dtype.is_floating_point:
        return None
    halves = _span(rewriter, match["front"]), _span(rewriter, match["back"])
    if halves != (_Span(x, 0, width // 2), _Span(x, width // 2, width)):
        return None
    return rewriter.emit(ROPE, x, cos, sin) if val(cos).dtype == val(sin).dtype == val(x).dtype else None


def _scaled_wave(rewriter: Rewriter, table: Node, function: str) -> tuple[Node, float] | None:
    """`f` and `scale`, if `table` holds `function(cat([f, f], -1)) * scale`, computed in float32."""
    node = rewriter.origin(table, keeps_order)
    if rewriter.producer(node, CASTS):
        node = rewriter.origin(operand(node), keeps_order)
    if val(node).dtype != torch.float32 or not same_shape(val(node).shape[-1:], val(table).shape[-1:]):
        return None
    wave = Call(overloads(function), _joined(Tensor("f"), Tensor("f")))
    match = next((wave * Number("scale") | wave).matches(rewriter, node), None)
    return (match["f"], float(match.get("scale", 1))) if match and val(match["f"]).dtype == torch.float32 else None


def _is_column(node: Node) -> bool:
    return val(node).ndim > 0 and is_one(val(node).shape[-1])


# Three spellings of an outer product. In each, the positions run along the result's leading axes.
_OUTER_PRODUCT = (
    Tensor("column") * Tensor("row")
    | Call(overloads("outer"), Tensor("positions"), Tensor("row"))
    | Call(
        PERMUTES | TRANSPOSES,
        Call(MATMULS, Tensor("standing"), Tensor("positions")),
        where=lambda node: permutation(node) == [0, 2, 1],
    )
)


def _factors(rewriter: Rewriter, angles: Node) -> tuple[Node, Node] | None:
    """The integer positions and the constant frequencies whose outer product `angles` is."""
    count = val(angles).shape[-1]
    for match in _OUTER_PRODUCT.matches(rewriter, angles):
        if standing := match.get("standing"):
            frequencies = rewriter.origin(standing, lambda each: op_of(each) in EXPANDS)
            fits = same_shape(val(frequencies).shape[-2:], (count, 1))
        else:
            frequencies = match["row"]
            fits = same_shape(val(frequencies).shape[-1:], (count,))
        if not fits or not rewriter.constants.is_known(frequencies) or not same_size(val(frequencies).numel(), count):
            continue
        if not val(frequencies).dtype.is_floating_point or (match.get("column") and not _is_column(match["column"])):
            continue
        positions = rewriter.origin(match.get("column") or match["positions"], keeps_order)
        if rewriter.producer(positions, CASTS) and val(positions).dtype == torch.float32:
            positions = operand(positions)
        if val(positions).dtype in INDEX_DTYPES:
            return positions, frequencies
    return None


def _as_matrix(rewriter: Rewriter, positions: Node, shape: tuple[int, int]) -> Node | None:
    found = rewriter.origin(positions, lambda each: keeps_order(each) and not same_shape(val(each).shape, shape))
    if same_shape(val(found).shape, shape):
        return found
    sizes = view_sizes(shape)
    if sizes is None or not same_size(val(found).numel(), math.prod(shape)):
        return None
    return rewriter.emit(aten.reshape.default, found, sizes)


def _as_stored_vector(rewriter: Rewriter, frequencies: Node) -> Node:
    constants, node = rewriter.constants, rewriter.origin(frequencies, keeps_order)
    if constants.is_stored(node) and val(node).ndim == 1 and val(node).dtype == torch.float32:
        return node
    name = constants.name_for("inv_freq", node)
    if name not in rewriter.memo:  # Every layer asks for the same one.
        rewriter.memo[name] = rewriter.store(name, constants.value(node).float().flatten())
    return rewriter.memo[name]


@rule({ROPE}, exact=False)
def fuse_tables(rewriter: Rewriter, node: Node) -> Node | None:
    x, cos, sin = arguments(node).values()
    if rewriter.constants.program is None or val(x).ndim != 4 or not same_shape(val(cos).shape, val(sin).shape):
        return None
    batch, *inner = (1, 1, 1, 1, *val(cos).shape)[-4:]
    if not same_shape(inner, (1, *val(x).shape[2:])):
        return None
    wave = _scaled_wave(rewriter, cos, "cos")
    if wave is None or wave != _scaled_wave(rewriter, sin, "sin") or not (factors := _factors(rewriter, wave[0])):
        return None
    if (positions := _as_matrix(rewriter, factors[0], (batch, inner[1]))) is None:
        return None
    return rewriter.emit(ROPE_AT, x, positions, _as_stored_vector(rewriter, factors[1]), wave[1])


@fusion(_joined(Call({ROPE_AT}, Tensor("rotated"), name="rope"), Tensor("rest")))
def fuse_passthrough(rewriter: Rewriter, match: Match) -> Node | None:
    rest, rotated = _span(rewriter, match["rest"]), match["rotated"]
    if rest is None or (rest.start, rest.stop) != (val(rotated).shape[-1], val(rest.source).shape[-1]):
        return None
    if rotated is not rest.source and _span(rewriter, rotated) != _Span(rest.source, 0, rest.start):
        return None
    return rewriter.emit(ROPE_AT, rest.source, *list(arguments(match["rope"]).values())[1:])


_POLAR = Call(overloads("polar"), Call(overloads("ones_like", "ones")), Tensor("angles"))


def _rotation_tables(rewriter: Rewriter, factors: Node, is_swapped: bool) -> list[Node] | None:
    """The cosines and sines of complex factors that are made from angles, in the form that `fuse_tables` knows."""
    axes, node = [], rewriter.origin(factors)
    while rewriter.producer(node, overloads("unsqueeze")) and not on_last_axis(node):
        axes.append(arguments(node)["dim"])
        node = rewriter.origin(operand(node))
    match = next((_POLAR * Number("scale") | _POLAR).matches(rewriter, node), None)
    if not match or not same_shape(val(match["angles"]).shape, val(node).shape):
        return None
    twice, tables = rewriter.emit(aten.cat.default, [match["angles"]] * 2, -1), []
    for function in (aten.cos.default, aten.sin.default):
        wave = rewriter.emit(function, twice)
        wave = wave if match.get("scale", 1) == 1 else rewriter.emit(aten.mul.Tensor, wave, match["scale"])
        for axis in reversed(axes):
            wave = rewriter.emit(aten.unsqueeze.default, wave, axis)
        if is_swapped:
            wave = rewriter.emit(aten.unsqueeze.default, rewriter.emit(aten.squeeze.dims, wave, [2]), 1)
        tables.append(wave)
    return tables


@fusion(Call(overloads("view_as_real"), Call(overloads("view_as_complex"), Tensor("pairs")) * Tensor("factors")))
def fuse_complex_rotation(rewriter: Rewriter, match: Match) -> Node | None:
    """Neighbouring features make a pair here, so they move apart for rotate-half, and back."""
    pairs, factors = match["pairs"], match["factors"]
    shape, table = val(pairs).shape, val(factors)
    if len(shape) < 4 or not isinstance(shape[-2], int) or table.dtype != val(pairs).dtype.to_complex():
        return None
    if not same_shape(val(rewriter.root).shape, shape) or not same_shape(table.shape[-1:], shape[-2:-1]):
        return None
    is_swapped = len(shape) == 5 and table.ndim == 4 and is_one(table.shape[2]) and not is_one(table.shape[1])
    if (tables := _rotation_tables(rewriter, factors, is_swapped)) is None:
        return None
    order = [0, 2, 1, 4, 3] if is_swapped else [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    halves = rewriter.emit(aten.flatten.using_ints, rewriter.emit(aten.permute.default, pairs, order), -2)
    rotated = rewriter.emit(ROPE, halves, *tables)
    return rewriter.emit(aten.permute.default, rewriter.emit(aten.unflatten.int, rotated, -1, [2, shape[-2]]), order)


class FuseRoPEPass(RulePass):
    """Turns `x * cos + rotate_half(x) * sin`, or a complex product, into `pomona::rope` or `pomona::rope_at`."""

    rules = (fuse_rotation, fuse_complex_rotation, fuse_tables, fuse_passthrough)
