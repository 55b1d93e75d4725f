"""The partitioners' `exclude` option: module paths and operators that fall back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from pomona.backends.fx.operators import functional
from pomona.backends.partition.refusals import module_paths
from pomona.backends.private.of_torch import HigherOrderOperator, OpOverload, OpOverloadPacket
from pomona.backends.reasons import Kind, Reason
from pomona.errors import PomonaError


class Exclusions:
    def __init__(self, exclude: Any) -> None:
        several = isinstance(exclude, Iterable) and not isinstance(exclude, str | OpOverloadPacket)
        self._paths: list[str] = []
        self._operators: set[object] = set()
        for item in exclude if several else [exclude]:
            item = _operator_named(item) or item if isinstance(item, str) else getattr(item, "_opoverload", item)
            item = functional(getattr(item, "_parent_overload_packet", item))
            if isinstance(item, str):
                self._paths.append(item)
            elif isinstance(item, OpOverload | OpOverloadPacket | HigherOrderOperator):
                self._operators.add(item)
            else:
                raise PomonaError(
                    f'exclude takes module paths such as "encoder.layer.0" and operators such as '
                    f"torch.ops.aten.gelu, not {item!r}."
                )

    def reason(self, node: Node) -> str | None:
        op = functional(node.target)
        if op in self._operators or getattr(op, "overloadpacket", None) in self._operators:
            return Reason(Kind.EXCLUDED, "its operator is excluded")
        for path in self._paths:
            if any(_is_within(inner, path) for inner in module_paths(node)):
                return Reason(Kind.EXCLUDED, f"the module {path!r} is excluded")
        return None

    def unmatched(self, nodes: Iterable[Node]) -> list[str]:
        """The module paths that none of `nodes` belongs to."""
        seen = {path for node in nodes for path in module_paths(node)}
        return [path for path in self._paths if not any(_is_within(inner, path) for inner in seen)]


def _is_within(inner: str, outer: str) -> bool:
    return inner == outer or inner.startswith(outer + ".")


def _operator_named(text: str) -> OpOverload | OpOverloadPacket | None:
    """The operator that "aten.gelu" or "aten::gelu.default" names, or None for a module path."""
    namespace, _, rest = text.removeprefix("torch.ops.").replace("::", ".").partition(".")
    name, _, overload = rest.partition(".")
    if not (namespace.isidentifier() and name.isidentifier()):
        return None
    packet = getattr(getattr(torch.ops, namespace), name, None)
    found = getattr(packet, overload, None) if overload else packet
    return found if isinstance(found, OpOverload | OpOverloadPacket) else None
