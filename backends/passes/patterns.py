"""A small language for the shape of an expression, and its matcher."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from torch.fx import Node

from pomona.backends.fx.nodes import arguments, is_tensor, op_of, operand, overloads, readers
from pomona.backends.passes.engine import Rule
from pomona.backends.passes.rewriter import Rewriter
from pomona.backends.table import Operator


@dataclass(frozen=True)
class Match:
    """What a pattern's names stand for, and the calls that it covers."""

    bound: dict[str, Any] = field(default_factory=dict)
    calls: tuple[Node, ...] = ()

    def __getitem__(self, name: str) -> Any:
        return self.bound[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.bound.get(name, default)

    def bind(self, name: str, value: object) -> Iterator["Match"]:
        if name not in self.bound:
            yield Match({**self.bound, name: value}, self.calls)
        elif self.bound[name] == value:
            yield self

    def is_sealed(self, root: Node) -> bool:
        """Whether nothing outside the match reads one of its intermediate results."""
        inside = set(self.calls)
        return all(call is root or inside.issuperset(readers(call)) for call in inside)


class Pattern:
    """An expression to look for. `+`, `-`, `*` and `/` build calls, and `|` offers an alternative."""

    @property
    def ops(self) -> frozenset[Operator]:
        """The operators that a match can end in."""
        return frozenset()

    def search(self, rewriter: Rewriter, value: object, match: Match) -> Iterator[Match]:
        """Every way to extend `match` so that this pattern describes `value`."""
        raise NotImplementedError

    def matches(self, rewriter: Rewriter, value: object) -> Iterator[Match]:
        return self.search(rewriter, value, Match())

    def __or__(self, other: "Pattern") -> "Pattern":
        return _Either(self, other)

    def __add__(self, other: "Pattern") -> "Pattern":
        return Call(_ADD, self, other, alpha=1) | Call(_ADD, other, self, alpha=1)

    def __mul__(self, other: "Pattern") -> "Pattern":
        return Call(_MUL, self, other) | Call(_MUL, other, self)

    def __sub__(self, other: "Pattern") -> "Pattern":
        return Call(_SUB, self, other, alpha=1)

    def __truediv__(self, other: "Pattern") -> "Pattern":
        return Call(_DIV, self, other)


_ADD = overloads("add.Tensor", "add.Scalar")
_SUB = overloads("sub.Tensor", "sub.Scalar")
_MUL = overloads("mul.Tensor", "mul.Scalar")
_DIV = overloads("div.Tensor", "div.Scalar")


@dataclass(frozen=True)
class Tensor(Pattern):
    """Any tensor, seen past clones and other identities. A name that is used twice means the same tensor."""

    name: str

    def search(self, rewriter: Rewriter, value: object, match: Match) -> Iterator[Match]:
        if is_tensor(value):
            yield from match.bind(self.name, rewriter.origin(value))


@dataclass(frozen=True)
class Number(Pattern):
    """A number that is known at lowering, as a literal or as a tensor of one element."""

    name: str

    def search(self, rewriter: Rewriter, value: object, match: Match) -> Iterator[Match]:
        if (number := rewriter.constants.scalar(value)) is not None:
            yield from match.bind(self.name, number)


@dataclass(frozen=True)
class _Either(Pattern):
    first: Pattern
    second: Pattern

    @property
    def ops(self) -> frozenset[Operator]:
        return self.first.ops | self.second.ops

    def search(self, rewriter: Rewriter, value: object, match: Match) -> Iterator[Match]:
        yield from self.first.search(rewriter, value, match)
        yield from self.second.search(rewriter, value, match)


class Call(Pattern):
    """A free call of one of `ops`, seen past identities.

    An argument, by position or by its name in the schema, is a pattern, a list of them, or a literal. `name`
    binds the call itself, and `where` is a further condition on it.
    """

    def __init__(
        self,
        ops: Collection[Operator],
        *args: object,
        name: str | None = None,
        where: Callable[[Node], bool] | None = None,
        **kwargs: object,
    ) -> None:
        self._ops, self._args, self._kwargs, self._name, self._where = frozenset(ops), args, kwargs, name, where

    @property
    def ops(self) -> frozenset[Operator]:
        return self._ops

    def search(self, rewriter: Rewriter, value: object, match: Match) -> Iterator[Match]:
        node = rewriter.origin(value)
        if op_of(node) not in self._ops or not rewriter.is_free(node) or (self._where and not self._where(node)):
            return
        covered = [cast(Node, value)]
        while covered[-1] is not node:
            covered.append(operand(covered[-1]))
        given = arguments(node)
        pairs = [*zip(self._args, given.values(), strict=False), *((p, given[k]) for k, p in self._kwargs.items())]
        for found in _search_all(rewriter, pairs, Match(match.bound, (*match.calls, *covered))):
            yield from found.bind(self._name, node) if self._name else (found,)


def _search_all(rewriter: Rewriter, pairs: list[tuple[object, object]], match: Match) -> Iterator[Match]:
    if not pairs:
        yield match
        return
    (expected, value), rest = pairs[0], pairs[1:]
    if isinstance(expected, Pattern):
        for found in expected.search(rewriter, value, match):
            yield from _search_all(rewriter, rest, found)
    elif isinstance(expected, list):
        if isinstance(value, list | tuple) and len(value) == len(expected):
            yield from _search_all(rewriter, [*zip(expected, value, strict=True), *rest], match)
    elif expected == (rewriter.constants.scalar(value) if isinstance(value, Node) and expected is not None else value):
        yield from _search_all(rewriter, rest, match)


def fusion(pattern: Pattern) -> Callable[[Callable[[Rewriter, Match], Node | None]], Rule]:
    """Make a `Rule` of a function that checks a match of `pattern` and returns its replacement, or None.

    The function sees only matches whose intermediate results have no other reader.
    """

    def decorate(build: Callable[[Rewriter, Match], Node | None]) -> Rule:
        def rewrite(rewriter: Rewriter, node: Node) -> Node | None:
            if rewriter.origin(node) is not node:
                return None
            sealed = (match for match in pattern.matches(rewriter, node) if match.is_sealed(node))
            return next(filter(None, (build(rewriter, match) for match in sealed)), None)

        return Rule(pattern.ops, rewrite, exact=False)

    return decorate
