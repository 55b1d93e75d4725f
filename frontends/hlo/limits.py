"""The stated limits of size and nesting, and the checks that hold a module to them before any real work."""

import re

import numpy as np

from pomona.errors import PomonaError
from pomona.frontends.hlo.program import Block, Module

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MAX_BRACKET_DEPTH = 256
MAX_NESTING = 64  # of calls and regions together, and of tuples
MAX_INSTRUCTIONS = 1_000_000  # with every call inlined
MAX_ELEMENTS = 2**48  # of one tensor

_BRACKET_STEPS = bytes.maketrans(b"([{<)]}>", b"\x01\x01\x01\x01\xff\xff\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"([{<)]}>"))


def check_brackets(code: str) -> None:
    """Refuse text (without its strings and comments) that would overflow the stack of jaxlib's parsers."""
    steps = re.sub("->|<=|>=", "", code).encode().translate(_BRACKET_STEPS, _NOT_BRACKETS)
    if np.frombuffer(steps, np.int8).cumsum().max(initial=0) > MAX_BRACKET_DEPTH:
        raise PomonaError(f"its brackets nest deeper than the limit of {MAX_BRACKET_DEPTH}")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise PomonaError(f"its calls, regions or tuples are recursive or nest deeper than the limit of {MAX_NESTING}")


def check_inlined_size(module: Module) -> None:
    """Refuse a module that is too long or too deep once its calls are inlined, without inlining them."""
    measured: dict[Block, tuple[int, int]] = {}

    def measure(block: Block, depth: int) -> tuple[int, int]:
        check_nesting(depth)
        if block not in measured:
            inner = [region for op in block.ops for region in op.regions]
            inner += [module.functions[op.callee] for op in block.ops if op.callee in module.functions]
            sizes = [measure(child, depth + 1) for child in inner]
            measured[block] = len(block.ops) + sum(n for n, _ in sizes), max((h + 1 for _, h in sizes), default=0)
        return measured[block]

    length, height = measure(module.functions[module.entry], 0)
    check_nesting(height)
    if length > MAX_INSTRUCTIONS:
        raise PomonaError(f"with its calls inlined it has more than the limit of {MAX_INSTRUCTIONS:,} instructions")
