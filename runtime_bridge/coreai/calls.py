"""What the host settles before Core AI runs: the variant for a call's shapes, and the ranges of its integers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pomona.compile_specs.coreai_manifest import Extent, Manifest, RangeCheck, Variant
from pomona.compile_specs.expressions import evaluate
from pomona.errors import PomonaError

_SHORTEST_EXTENT = 32


@dataclass(frozen=True)
class Call:
    """All that follows from the shapes of the inputs."""

    variant: Variant
    ranges: dict[int | str, list[RangeCheck]]  # With numbers for their ends.
    empty_outputs: dict[str, list[int]]
    extents: list[Extent]  # With numbers for their offsets.
    limits: list[Extent]  # Likewise.


def plan_calls(manifest: Manifest, inputs: Sequence[Any]) -> list[Call]:
    """One for each variant that takes these shapes."""
    if len(inputs) != len(manifest.signature.inputs):
        raise PomonaError(f"The Core AI partition takes {len(manifest.signature.inputs)} inputs, got {len(inputs)}.")
    try:
        sizes = manifest.signature.bind(inputs)
        dims = _first_match(manifest, inputs).dims
        return [_plan(variant, sizes, inputs) for variant in manifest.variants if variant.dims == dims]
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise PomonaError(f"A size in the Core AI payload cannot be computed for these inputs: {error!r}.") from error


def _plan(variant: Variant, sizes: dict[str, Any], inputs: Sequence[Any]) -> Call:
    for check in variant.sizes:
        if not evaluate(check.holds, sizes):
            shapes = ", ".join(str(list(each.shape)) for each in inputs if isinstance(each, torch.Tensor))
            raise PomonaError(f"{check.message} The inputs have the shapes {shapes}.")
    ranges: dict[int | str, list[RangeCheck]] = {}
    for each in sorted(variant.ranges, key=lambda check: check.purpose != "index"):
        start, stop = (int(evaluate(end, sizes)) for end in (each.start, each.stop))
        ranges.setdefault(each.source, []).append(RangeCheck(each.source, start, stop, each.purpose))
    empty = {name: [int(evaluate(n, sizes)) for n in shape] for name, shape in variant.empty_outputs.items()}
    extents, limits = (
        [replace(each, offset=int(evaluate(each.offset, sizes))) for each in group]
        for group in (variant.extents, variant.limits)
    )
    return Call(variant, ranges, empty, extents, limits)


def choose(calls: Sequence[Call], values: Callable[[int | str], np.ndarray]) -> Call:
    """The first that takes these positions. `values` reads an input by its place, or state by its argument's name."""
    for call in calls:
        fits = all(_needed(limit, values(limit.source)) <= limit.most for limit in call.limits)
        if fits and all(_counts_up(values(source).reshape(-1)) for source in call.variant.runs):
            return call
    raise PomonaError(
        "The model was lowered for the Neural Engine, where it writes its cache in one piece. "
        "So the positions of a call have to count up in ones, from 0 or more."
    )


def _counts_up(positions: np.ndarray) -> bool:
    return bool((positions[:1] >= 0).all() and (np.diff(positions) == 1).all())


def _first_match(manifest: Manifest, inputs: Sequence[Any]) -> Variant:
    for variant in manifest.variants:
        if all(inputs[index].shape[axis] == size for index, axis, size in variant.dims):
            return variant
    listed: dict[tuple[int, int], set[int]] = {}
    for variant in manifest.variants:
        for index, axis, size in variant.dims:
            listed.setdefault((index, axis), set()).add(size)
    unlisted = [(index, axis) for index, axis in listed if inputs[index].shape[axis] not in listed[index, axis]]
    index, axis = (unlisted or list(listed))[0]
    raise PomonaError(
        f"Dimension {axis} of input {manifest.signature.inputs[index].name!r} is {inputs[index].shape[axis]}, but "
        f"the model was lowered for the sizes {', '.join(map(str, sorted(listed[index, axis])))}. Pad the input to "
        "one of them, or add it to input_enumerations."
    )


def _needed(extent: Extent, positions: np.ndarray) -> float:
    return positions.max().item() + extent.offset if positions.size and positions.min() >= 0 else math.inf


def extent_length(extent: Extent, positions: np.ndarray) -> int:
    """A power of 2, or the whole cache: Core AI specializes a function for each new shape, which can take seconds."""
    needed = max(int(min(_needed(extent, positions), extent.most)), _SHORTEST_EXTENT)
    return min(1 << (needed - 1).bit_length(), extent.most)


def check_ranges(values: Any, checks: Sequence[RangeCheck], what: str) -> None:
    """`values` is a NumPy array."""
    if not values.size:
        return
    low, high = values.min().item(), values.max().item()
    for check in checks:
        if low < check.start or high >= check.stop:
            culprit = low if low < check.start else high
            if check.purpose == "index":
                raise PomonaError(f"{what} has the index {culprit}, out of range for a dimension of size {check.stop}.")
            raise PomonaError(
                f"{what} has the value {culprit}. Core AI has no int64, and takes an index, a position or a mask "
                f"from {check.start} to {check.stop - 1}."
            )
