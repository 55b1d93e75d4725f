"""Rules for chains of dtype conversions."""

from functools import cache

import torch
from torch.fx import Node

from pomona.backends.fx.nodes import CASTS, COPYING_CASTS, arguments, aten, op_of, operand, val
from pomona.backends.passes.engine import RulePass, rule
from pomona.backends.passes.rewriter import Rewriter

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@cache
def is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether `target` holds every value of `source`."""
    if source == target or (source == torch.bool and target in _FLOATS + _INTEGERS):
        return True
    if source in _FLOATS and target in _FLOATS:
        narrow, wide = torch.finfo(source), torch.finfo(target)
        return wide.eps <= narrow.eps and wide.max >= narrow.max
    if source in _INTEGERS and target in _INTEGERS:
        return torch.iinfo(target).min <= torch.iinfo(source).min and torch.iinfo(target).max >= torch.iinfo(source).max
    # A float counts exactly up to 2 / eps.
    return source in _INTEGERS and target in _FLOATS and torch.iinfo(source).max < 2 / torch.finfo(target).eps


def is_widening(node: Node) -> bool:
    """Whether `node` is a cast that keeps every value, on the same device."""
    if op_of(node) not in CASTS:
        return False
    before, after = val(operand(node)), val(node)
    return is_lossless(before.dtype, after.dtype) and before.device == after.device


def _source(rewriter: Rewriter, node: Node) -> Node | None:
    """The input of the cast before `node`, if `node` gives the same result without that cast."""
    inner = rewriter.producer(operand(node), CASTS)
    if inner is None or not is_widening(inner) or val(inner).device != val(node).device:
        return None
    first, middle, last = (val(each).dtype for each in (operand(inner), inner, node))
    # Out of range, an integer wraps around and a float does not.
    if first in _INTEGERS and middle in _FLOATS and last in _INTEGERS and not is_lossless(first, last):
        return None
    return operand(inner) if last in (*_FLOATS, *_INTEGERS, torch.bool) else None


@rule(CASTS)
def drop_round_trip(rewriter: Rewriter, node: Node) -> Node | None:
    source = _source(rewriter, node)
    return source if source is not None and val(source).dtype == val(node).dtype else None


@rule(CASTS)
def merge_casts(rewriter: Rewriter, node: Node) -> Node | None:
    if (source := _source(rewriter, node)) is None:
        return None
    dtype = val(node).dtype
    if op_of(node) in COPYING_CASTS:
        return rewriter.emit(op_of(node), source, **{**node.kwargs, "dtype": dtype})
    # `to` would return its input where the two casts made a copy.
    return rewriter.emit(aten._to_copy.default, source, dtype=dtype, memory_format=arguments(node).get("memory_format"))


class CollapseDtypeConversionPass(RulePass):
    """Merges two casts when the dtype between them loses nothing."""

    rules = (drop_round_trip, merge_casts)
