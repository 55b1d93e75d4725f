"""Why a node is not delegated, as data."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.fx import Node

from pomona.backends.fx.operators import operator_name
from pomona.backends.reasons import Kind, kind_of

_FRAME = re.compile(
    r'File "(?P<file>[^\n]*)", line (?P<line>\d+)(?:, in )?(?P<function>[^\n]*)(?:\n(?!\s*File ") +(?P<code>[^\n]*))?'
)
_TORCH = str(Path(torch.__file__).parent) + "/"


@dataclass(frozen=True)
class Source:
    """The line of the user's model that a node came from."""

    file: str
    line: int
    code: str
    function: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @classmethod
    def of(cls, node: Node) -> "Source | None":
        """The innermost frame outside torch itself, or else the innermost."""
        found = _FRAME.finditer(node.meta.get("stack_trace") or "")
        frames = [frame for frame in found if not frame["file"].startswith("<eval_with_key>")]  # Generated code.
        frames = [frame for frame in frames if not frame["file"].startswith(_TORCH)] or frames
        if not frames:
            return None
        return cls(frames[-1]["file"], int(frames[-1]["line"]), frames[-1]["code"] or "", frames[-1]["function"])


@dataclass(frozen=True)
class Refusal:
    node: str
    operator: str
    reason: str
    module: str
    source: Source | None
    kind: Kind = Kind.OTHER

    def __str__(self) -> str:
        return f"{self.operator}{f' at {self.source}' if self.source else ''}: {self.reason}"

    @classmethod
    def of(cls, node: Node, reason: str) -> "Refusal":
        module = (module_paths(node) or [""])[-1]
        op = node.args[1] if node.target is torch.ops.higher_order.with_effects else node.target  # Export's wrapper.
        return cls(node.name, operator_name(op), str(reason), module, Source.of(node), kind_of(reason))


def module_paths(node: Node) -> list[str]:
    """The paths of the modules that ran `node`, outermost first."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
