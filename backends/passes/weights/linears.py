"""Joins linear layers that read the same input into one matmul and a split."""

import operator
from collections.abc import Hashable
from functools import partial

import torch
import torchao.quantization.quant_primitives  # noqa: F401  (defines torch.ops.torchao.dequantize_affine)
from torch.fx import Node

from pomona.backends.fx.nodes import arguments, aten, op_of, operand, readers, val
from pomona.backends.fx.programs import identity
from pomona.backends.passes.engine import ProgramPass, Rule
from pomona.backends.passes.rewriter import Rewriter, provenance
from pomona.compile_specs.packed import DEQUANTIZE

_LINEAR = aten.linear.default
# The group-wise dequantizing operators, each with those of its arguments that have one row for each output.
_PACKED_PARTS = {
    torch.ops.torchao.dequantize_affine.default: ("input", "scale", "zero_point"),
    DEQUANTIZE: ("data", "scales", "offsets"),
}


def _packed_kind(rewriter: Rewriter, weight: Node) -> Hashable:
    given, (rows, columns), names = arguments(weight), val(weight).shape, _PACKED_PARTS[op_of(weight)]
    height, group = given.get("block_size") or (1, columns // val(given["scales"]).shape[1])
    if height != 1 or not isinstance(group, int):
        return None
    parts = [given[name] for name in names if given[name] is not None]
    if not all(map(rewriter.constants.is_stored, parts)):
        return None
    if any(val(part).shape[:1] != (rows,) or val(part).numel() != rows * columns // group for part in parts[1:]):
        return None
    settings = [repr(value) for name, value in given.items() if name not in names]
    return *settings, *((val(part).dtype, val(part).shape[1:]) for part in parts)


def _data(linear: Node) -> Node:
    """Its weight, or the codes of that. Scales and zero points are small, and equal ones may be one tensor."""
    weight = arguments(linear)["weight"]
    return operand(weight) if op_of(weight) in _PACKED_PARTS else weight


def _company(linear: Node) -> list[Node]:
    """The data of all linears on the same input."""
    x = arguments(linear)["input"]
    return [_data(each) for each in sorted(x.users) if op_of(each) is _LINEAR and arguments(each)["input"] is x]


def _is_always_joined(rewriter: Rewriter, linear: Node) -> bool:
    """Whether a joined weight can replace this one's everywhere, as in a layer that runs several times."""
    data, company = _data(linear), _company(linear)
    if not rewriter.constants.is_private(data, readers(data)) or company.count(data) > 1:
        return False
    users = [
        each for reader in readers(data) for each in (readers(reader) if op_of(reader) in _PACKED_PARTS else [reader])
    ]
    return all(
        rewriter.producer(each, {_LINEAR}) and _company(each) == company and _data(each) is data for each in users
    )


def _kind(rewriter: Rewriter, linear: Node) -> Hashable:
    """A value that is equal for linears whose weights can be stacked, or None when this one's cannot."""
    if op_of(linear) is not _LINEAR or not rewriter.is_free(linear):
        return None
    _, weight, bias = arguments(linear).values()
    if val(weight).ndim != 2 or not _is_always_joined(rewriter, linear):
        return None
    if bias is not None and not (rewriter.constants.is_known(bias) and val(bias).shape == val(weight).shape[:1]):
        return None
    if rewriter.producer(weight, {*_PACKED_PARTS}):
        return _packed_kind(rewriter, weight)
    return val(weight).dtype


def _stack(rewriter: Rewriter, parts: list[Node | None], rows: list[int], axis: int = 0) -> Node | None:
    """Store `parts` as one constant, with their rows along `axis`, and zeros for each that is missing."""
    values = [rewriter.constants.value(part) if part else None for part in parts]
    sample = next((value for value in values if value is not None), None)
    if sample is None:
        return None
    filled = [sample.new_zeros(count) if value is None else value for value, count in zip(values, rows, strict=True)]
    if (key := (_stack, axis, *parts, *rows)) not in rewriter.memo:
        name = rewriter.constants.name_for("stacked", *parts, rows, axis)
        rewriter.memo[key] = rewriter.store(name, _joined(rewriter, filled, axis))
    return rewriter.memo[key]


def _joined(rewriter: Rewriter, parts: list[torch.Tensor], axis: int) -> torch.Tensor:
    """The methods of one file share the result. The parts are kept with it, so that no address is used again."""
    if (key := (_joined, axis, *map(identity, parts))) not in rewriter.derived:
        rewriter.derived[key] = torch.cat([part.movedim(0, axis) for part in parts], axis), parts
    return rewriter.derived[key][0]


def join_siblings(rewriter: Rewriter, node: Node, is_transposed: bool = False) -> dict[Node, Node] | None:
    x, kind = arguments(node)["input"], _kind(rewriter, node)
    if kind is None:
        return None
    siblings = sorted(user for user in x.users if _kind(rewriter, user) == kind and arguments(user)["input"] is x)
    if len(siblings) < 2 or siblings[0] is not node:
        return None
    weights, biases = ([arguments(each)[role] for each in siblings] for role in ("weight", "bias"))
    rows = [val(weight).shape[0] for weight in weights]
    if (op := op_of(weights[0])) in _PACKED_PARTS:
        stacked = {
            name: _stack(rewriter, [arguments(each)[name] for each in weights], rows) for name in _PACKED_PARTS[op]
        }
        weight: Node | None = rewriter.emit(op, *{**arguments(weights[0]), **stacked}.values())
    elif is_transposed:
        weight = rewriter.emit(aten.permute.default, _stack(rewriter, weights, rows, axis=1), [1, 0])
    else:
        weight = _stack(rewriter, weights, rows)
    matmul = rewriter.emit(_LINEAR, x, weight, _stack(rewriter, biases, rows))
    pieces = rewriter.emit(aten.split_with_sizes.default, matmul, rows, -1)
    results = {}
    for index, sibling in enumerate(siblings):
        # The copy restores a linear's strides. It is gone once the split is in edge dialect and copies by itself.
        results[sibling] = rewriter.contiguous_copy(rewriter.emit(operator.getitem, pieces, index))
        results[sibling].meta.update(provenance(sibling))
    return results


class FuseSiblingLinearsPass(ProgramPass):
    """Turns linears on one input, with float or group-wise quantized weights, into one linear and a split."""

    rules = (Rule({_LINEAR}, join_siblings, exact=False),)


class FuseSiblingLinearsTransposedPass(ProgramPass):
    """The same for a backend that stores float weights as [inputs, outputs], which then needs no second copy."""

    rules = (Rule({_LINEAR}, partial(join_siblings, is_transposed=True), exact=False),)
