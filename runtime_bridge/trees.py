"""Nested arguments and results, by the trees in a Signature."""

import functools
from collections import namedtuple
from collections.abc import Iterator, Mapping
from typing import Any

from pomona.errors import PomonaError


class Record(dict[str, Any]):
    """Stands for a dataclass or a transformers ModelOutput: read it by attribute, by key or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return tuple(self.values())[key]


@functools.cache
def _named_tuple(*fields: str) -> Any:
    return namedtuple("Result", fields, rename=True)


def build(tree: Any, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    kind, keys, children = tree
    items = [build(child, leaves) for child in children]
    if kind == "namedtuple":
        return _named_tuple(*keys)(*items)
    if keys is not None:
        return (dict if kind == "dict" else Record)(zip(keys, items, strict=True))
    return items if kind == "list" else tuple(items)


def flatten(tree: Any, value: Any, place: str) -> list[Any]:
    if tree is None:
        return [value]
    kind, keys, children = tree
    if keys is None or kind == "namedtuple":
        if not isinstance(value, list | tuple) or len(value) != len(children):
            raise PomonaError(f"{place} has to be a sequence of {len(children)}.")
        keys = range(len(children))
    else:
        value = value if isinstance(value, Mapping) else {k: getattr(value, k) for k in keys if hasattr(value, str(k))}
        if set(value) != set(keys):
            raise PomonaError(f"{place} has to have the keys {keys}, not {list(value)}.")
    pairs = zip(keys, children, strict=True)
    return [leaf for key, child in pairs for leaf in flatten(child, value[key], f"{place}[{key!r}]")]
