"""Hand a long graph to the device in parts, so that it works while the host builds the rest."""

from collections.abc import Collection

from pomona.backends.mlx.ir.values import Body, Step, Value, nested, reads

_MATMULS = {"matmul", "addmm", "quantized_matmul", "gather_mm", "gather_qmm", "convolution"}
_MAY_FAIL = {"require", "check", "check_indices", "loop", "scan"}  # A loop, by being interrupted.
_FIRST_PART = 4  # Matmuls: about one layer of a transformer.


def paced(body: Body, written: Collection[Value]) -> Body:
    """Each part is twice the one before, which the device takes longer to run than the host takes to build this.

    A call that fails must leave the state whole, so a graph that has `written` state is held back until its last check.
    """
    steps = body.steps
    held_back = max((place for place, step in enumerate(steps) if _may_fail(step)), default=0) if written else 0
    last_read = {x: place for place, step in enumerate(steps) for x in reads(step)}
    matmuls = [place for place, step in enumerate(steps) if step.name in _MATMULS and not step.on_host]
    submits, due, yields = {}, _FIRST_PART, set(body.yields)
    for count, place in enumerate(matmuls[:-_FIRST_PART], 1):
        if count >= due and place > held_back:
            # MLX updates a buffer in place only if no register still holds it.
            spent = [x for x in written if last_read.get(x, len(steps)) < place and x not in yields]
            submits[place], due = [Step("submit", (steps[place].results[0], spent))], 2 * count + _FIRST_PART
    return Body([each for place, step in enumerate(steps) for each in (step, *submits.get(place, ()))], body.yields)


def _may_fail(step: Step) -> bool:
    return step.name in _MAY_FAIL or any(
        map(_may_fail, (x for body in nested(step.arguments, Body) for x in body.steps))
    )
