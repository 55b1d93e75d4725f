"""Turn recorded steps into what runs: dead ones dropped, and the rest in as few kernels as can be."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from pomona.backends.mlx.ir.graph import ELEMENTWISE
from pomona.backends.mlx.ir.rotations import with_rotations_joined
from pomona.backends.mlx.ir.values import Body, Step, Value, nested, reads

# Metal gives a kernel 31 buffers, and MLX stops fusing past a depth of 11.
_LONGEST_CHAIN = 10
_ALWAYS_RUN = ("cond", "loop", "scan", "all_gather", "all_sum")


def schedule(body: Body) -> Body:
    """Works from the last step back, so that what is needed later is always known."""
    needed = set(body.yields)
    kept: list[Step] = []
    for step in reversed(with_rotations_joined(body.steps)):
        if step.results and step.name not in _ALWAYS_RUN and needed.isdisjoint(step.results):
            continue
        step.arguments = tuple(schedule(part) if isinstance(part, Body) else part for part in step.arguments)
        needed.update(reads(step))
        kept.append(step)
    return Body(_grouped(_with_sums_folded(kept, body.yields), set(body.yields))[::-1], body.yields)


def _with_sums_folded(steps: list[Step], yields: list[Value]) -> list[Step]:
    """A matmul's kernel can add a residual, if nothing else reads the matmul."""
    readers, own, folded = Counter([*yields, *(x for step in steps for x in reads(step))]), set(steps), set()
    for step in steps:
        for matmul, other in (step.arguments, step.arguments[::-1]) if step.name == "add" else ():
            is_free = matmul.step in own and readers[matmul] == 1 and matmul.shape == other.shape
            if is_free and (factors := matmul.made_by("matmul")):
                step.name, step.arguments, step.origin = "addmm", (other, *factors), matmul.step.origin
                folded.add(matmul.step)
                break
    return [step for step in steps if step not in folded]


def _grouped(backwards: Iterable[Step], needed: set[Value]) -> list[Step]:
    steps: list[Step] = []
    for is_chain, group in groupby(backwards, lambda step: step.name in ELEMENTWISE and not step.on_host):
        run = list(group)
        for start in range(0, len(run), _LONGEST_CHAIN if is_chain else 1):
            chain = run[start : start + (_LONGEST_CHAIN if is_chain else 1)][::-1]
            steps.append(_fused(chain, needed) if len(chain) > 1 else chain[0])
            needed.update(reads(steps[-1]))
    return steps


def _fused(chain: list[Step], needed: set[Value]) -> Step:
    made = [step.results[0] for step in chain]
    sources = dict.fromkeys(x for step in chain for x in nested(step.arguments, Value) if x not in made)
    results = [value for value in made if value in needed]
    origin = chain[-1].origin._replace(operator=" + ".join(dict.fromkeys(step.origin.operator for step in chain)))
    return Step("fused", (list(sources), Body(chain, results)), results, origin=origin)
