"""What a program with collectives asks of the processes that run it, and the file that lists a model's shards."""

import json
from dataclasses import asdict, dataclass

import torch
from torch.fx import GraphModule, Node

from pomona.compile_specs.envelope import Format
from pomona.errors import PomonaError

NAMESPACE = "_c10d_functional"  # Of PyTorch's functional collectives.
DEFAULT_NAME = "0"  # What init_process_group calls its group.
SHARDS = "shards"  # A constant method, in a file that only names the file of each rank.
_LIST = Format("list of shards", b"PSHD", 1)
_MARK = "pomona_group"


@dataclass(frozen=True)
class Group:
    """Who takes part in a collective. None is not known, and then any will do."""

    size: int | None = None  # Of all ranks.
    rank: int | None = None  # The one that the program is for.
    members: list[int] | None = None  # If they are only some. The others make the same call among themselves.
    model: str = ""  # Equal for the shards of one model.

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str) -> "Group | None":
        """None for a name of PyTorch's."""
        return cls(**json.loads(text)) if text.startswith('{"size"') else None

    def mark(self, node: Node) -> None:
        """Of a node's metadata, only "custom" survives decomposition and saving."""
        node.meta["custom"] = {**node.meta.get("custom", {}), _MARK: str(self)}

    @classmethod
    def marked(cls, node: Node) -> "Group | None":
        return cls.parse(node.meta.get("custom", {}).get(_MARK, ""))


def collectives(module: GraphModule) -> list[Node]:
    """The calls that name a group, which is their last argument. Those in branches and loops too."""
    nodes = (node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes)
    return [node for node in nodes if is_collective(node.target) and isinstance(node.args[-1], str)]


def is_collective(op: object) -> bool:
    return getattr(op, "namespace", None) == NAMESPACE


def shards_to_tensor(names: list[str]) -> torch.Tensor:
    return torch.frombuffer(bytearray(_LIST.seal(names)), dtype=torch.uint8)


def shards_from_bytes(data: bytes) -> list[str]:
    """The name of each rank's file."""
    names = _LIST.open(data)
    if not (isinstance(names, list) and names and all(isinstance(each, str) and "/" not in each for each in names)):
        raise PomonaError(f"The {_LIST.name} is damaged: it has to name files in one folder.")
    return names
