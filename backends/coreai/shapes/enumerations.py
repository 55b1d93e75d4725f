"""The `input_enumerations` option: from sizes of the model's inputs to values of their symbols."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import SupportsIndex

import torch
from torch.export import ExportedProgram

from pomona.backends.fx.programs import user_inputs
from pomona.backends.fx.sizes import linear_form, to_sympy
from pomona.backends.partition.signatures import symbols
from pomona.errors import PomonaError

MOST_COMBINATIONS = 128
Enumerations = list[dict[int, list[int]]]


def checked(given: object) -> Enumerations | None:
    """One entry for each input, with each list of sizes sorted."""
    if given is None:
        return None
    try:
        if not isinstance(given, Sequence) or not all(each is None or isinstance(each, Mapping) for each in given):
            raise TypeError
        return [{_integer(axis): _sizes(sizes) for axis, sizes in (each or {}).items()} for each in given]
    except TypeError:
        raise PomonaError(
            "input_enumerations takes one entry for each input, None or {dimension: [sizes]}, such as "
            f"[{{1: [16, 64]}}, None], not {given!r}."
        ) from None


def _integer(given: SupportsIndex) -> int:
    if isinstance(given, bool):
        raise TypeError
    return operator.index(given)


def _sizes(given: Iterable[SupportsIndex]) -> list[int]:
    sizes = sorted(set(map(_integer, given)))
    if not sizes or sizes[0] < 1:
        raise PomonaError(f"input_enumerations needs one or more sizes of at least 1 for a dimension, not {sizes}.")
    return sizes


def by_symbol(program: ExportedProgram, enumerations: Sequence[Mapping[int, list[int]]] | None) -> dict[str, list[int]]:
    if enumerations is None:
        return {}
    inputs, ranges = user_inputs(program), {symbol.name: symbol for symbol in symbols(program)}
    if len(enumerations) != len(inputs):
        names = ", ".join(node.name for node in inputs)
        raise PomonaError(f"input_enumerations has {len(enumerations)} entries, for {len(inputs)} inputs ({names}).")
    found: dict[str, tuple[list[int], str]] = {}
    for node, entry in zip(inputs, enumerations, strict=True):
        example = node.meta.get("val")
        shape = example.shape if isinstance(example, torch.Tensor) else ()
        for axis, sizes in entry.items():
            place = f"dimension {axis} of input {node.name!r}"
            if not -len(shape) <= axis < len(shape):
                raise PomonaError(f"input_enumerations names {place}, which has {len(shape)} dimensions.")
            form = linear_form(shape[axis])
            if form is None:
                raise PomonaError(
                    f"input_enumerations names {place}, which is static ({to_sympy(shape[axis])}). "
                    "Export it with torch.export.Dim."
                )
            name, scale, offset = str(form[0]), *form[1:]
            allowed = range(scale * ranges[name].min + offset, scale * ranges[name].max + offset + 1, scale)
            if outside := [size for size in sizes if size not in allowed]:
                raise PomonaError(
                    f"input_enumerations lists {outside[0]} for {place}, outside the exported range {allowed[0]} to "
                    f"{allowed[-1]}" + ("." if scale == 1 else f" in steps of {scale}.")
                )
            values = [(size - offset) // scale for size in sizes]
            if found.setdefault(name, (values, f"{sizes} for {place}"))[0] != values:
                raise PomonaError(
                    f"input_enumerations lists {found[name][1]} and {sizes} for {place}, but export has tied the two "
                    "to one size. List the same sizes, or only one of the two."
                )
    if (count := math.prod(len(values) for values, _ in found.values())) > MOST_COMBINATIONS:
        raise PomonaError(f"input_enumerations makes {count} combinations, and the limit is {MOST_COMBINATIONS}.")
    return {name: values for name, (values, _) in found.items()}
