"""The functions that a partition with a KV cache gets, for calls that write it in one piece or fill only a part."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pomona.backends.coreai.int64.bounds import name_of
from pomona.backends.coreai.shapes.extents import find_extents
from pomona.backends.coreai.shapes.preconditions import Preconditions, find_preconditions
from pomona.backends.coreai.shapes.variants import Boundary, Shapes
from pomona.backends.fx.nodes import INDEX_DTYPES, arguments, base_of, is_tensor, keeps_order, operand, val
from pomona.backends.fx.shapes import is_one, same_size
from pomona.backends.fx.sizes import to_sympy
from pomona.compile_specs.coreai_manifest import Extent
from pomona.compile_specs.options import Compute

# The lengths of cache that static functions attend over. Each one costs a function, so they are far apart.
_SHORTEST, _GROWTH = 256, 4


@dataclass(frozen=True)
class CacheUse:
    """What one function assumes of its calls. The host checks that."""

    suffix: str = ""  # For its name.
    extents: Mapping[Node, Extent] = field(default_factory=dict)  # By attention: an argument gives what it reads.
    limits: Mapping[Node, Extent] = field(default_factory=dict)  # By attention: it reads `most` slots.
    slices: frozenset[Node] = frozenset()  # The writes whose positions follow one another.
    runs: tuple[int, ...] = ()  # The inputs that have to hold such positions.
    preconditions: Preconditions = field(default_factory=Preconditions)


def distinct(extents: Mapping[Node, Extent]) -> list[Extent]:
    return list({repr(extent): extent for extent in extents.values()}.values())


def cache_uses(
    graph: Graph, sources: Mapping[Node, int | str], boundary: Boundary, shapes: Shapes, compute: Compute
) -> list[CacheUse]:
    """In the order that the engine tries. `sources` has the place of each input, and the name of each state."""
    reads, writes = find_extents(graph, sources, boundary.on_host), _writes(graph, sources)
    is_static = all(size.free_symbols <= shapes.fixed.keys() for *_, size in boundary.dynamic)
    certain = {node for node, index in writes.items() if _count(index, shapes) == 1 or _counts_up(node, index)}
    general = CacheUse(extents={} if is_static else reads, slices=frozenset(certain))
    if not shapes.is_required:
        return [general]
    asserted = find_preconditions(graph, sources)
    copies = {node: sources.get(index) for node, index in writes.items() if name_of(node) == "index_copy"}
    certain |= {node for node, source in copies.items() if asserted.asserts_consecutive(source)}
    usual = general = replace(general, slices=frozenset(certain), preconditions=asserted)
    given = {node: run for node in writes.keys() - certain if isinstance(run := sources.get(writes[node]), int)}
    if given and compute != Compute.CPU:
        runs = tuple(sorted(set(given.values())))
        usual = replace(general, suffix="_consecutive", slices=frozenset(certain | given.keys()), runs=runs)
    found, length = [], _SHORTEST
    while is_static and (limits := {node: replace(x, most=length) for node, x in reads.items() if length < x.most}):
        found.append(replace(usual, suffix=f"{usual.suffix}_upto{length}", limits=limits))
        length *= _GROWTH
    # The Neural Engine has no scatter, and a model with listed sizes already takes only some calls.
    takes_any = usual is not general and not (compute == Compute.NEURAL_ENGINE and shapes.fixed)
    return [*found, usual, general] if takes_any else [*found, usual]


def _count(node: Node, shapes: Shapes) -> object:
    count = to_sympy(val(node).numel())
    return count if isinstance(count, int) else count.subs(shapes.fixed)


def _counts_up(write: Node, index: Node) -> bool:
    """For `start + arange(n)`. Only in `index_copy`, because in `index_put` a negative position counts from the end."""
    if name_of(write) != "index_copy" or name_of(index) != "add" or arguments(index)["alpha"] != 1:
        return False
    ramps = [x for x in index.all_input_nodes if name_of(x) == "arange" and arguments(x).get("step", 1) == 1]
    others = [x for x in index.args[:2] if x not in ramps and is_tensor(x)]
    is_whole = len(ramps) == 1 and same_size(val(ramps[0]).numel(), val(index).numel())
    return is_whole and index.args[0] is not index.args[1] and all(is_one(val(x).numel()) for x in others)


def _writes(graph: Graph, sources: Mapping[Node, int | str]) -> dict[Node, Node]:
    """The writes to state along one axis, of no more positions than it has, each with the node of those positions."""
    found = {}
    for node in graph.nodes:
        if name_of(node) not in ("index_copy", "index_put") or (given := arguments(node)).get("accumulate"):
            continue
        indices = enumerate(given["indices"]) if "indices" in given else [(given["dim"], given["index"])]
        (dim, index), *others = ((dim, index) for dim, index in indices if index is not None)
        if others or val(index).ndim > 1 or not val(node).ndim or not isinstance(sources.get(base_of(node)), str):
            continue
        while index.op == "call_function" and keeps_order(index):
            index = operand(index)
        if val(index).dtype in INDEX_DTYPES and statically_known_true(val(index).numel() <= val(node).shape[dim]):
            found[node] = index
    return found
