"""Find the first operator that a backend gets wrong, by lowering ever smaller pieces of the model."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from executorch.exir.backend.partitioner import Partitioner

from pomona.compile_specs.files import scratch_folder
from pomona.errors import PomonaError
from pomona.frontends.progress import Progress
from pomona.runtime_bridge.model import load
from pomona.tools.calling import call_flat
from pomona.tools.lowering import lower_to_file, without_listed_sizes
from pomona.tools.verify.comparison import Difference
from pomona.tools.verify.eager import copied
from pomona.tools.verify.oracle import Oracle
from pomona.tools.verify.pieces import Cutter

logger = logging.getLogger("pomona")

# A half within the tolerance is still followed if its error is this share of the whole's: later layers amplify it.
_TELLING_SHARE = 0.1


def narrow(count: int, error_of: Callable[[int, int], float], error: float, tolerance: float) -> range | None:
    """The first short run of operators that is wrong when its inputs are right. All `count` of them have `error`."""
    start, stop = 0, count
    while stop - start > 1:
        middle = (start + stop) // 2
        halves = [(start, middle), (middle, stop)]
        wrong = next((half for half in halves if error_of(*half) > tolerance), None)
        if wrong is None:
            wrong = max(halves, key=lambda half: error_of(*half))
            if error_of(*wrong) < _TELLING_SHARE * error:
                break
            tolerance = error_of(*wrong) / 2
        (start, stop), error = wrong, error_of(*wrong)
    if error_of(start, stop) <= tolerance:
        return None
    # If more than one is left, the fault needs operators on both sides of the middle, as a wrong fusion does.
    stop = _first(lambda end: error_of(start, end) > tolerance, (start + stop) // 2, stop)
    start = _first(lambda begin: error_of(begin, stop) <= tolerance, start, stop) - 1
    return range(start, stop)


def _first(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The least number above `low` for which `holds`, given that it does for `high`."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def find_fault(
    cutter: Cutter,
    partitioner: Partitioner,
    whole: Difference,
    tolerance: float | None,
    progress: Progress,
) -> tuple[range, Difference] | None:
    """Which of the cutter's operators are at fault, and how they differ from eager."""
    partitioner = without_listed_sizes(partitioner)  # They go by the whole model's inputs.

    @functools.cache
    def difference(start: int, stop: int) -> Difference:
        progress(f"Trying operators {start + 1} to {stop} of {len(cutter.operators)}")
        piece = cutter.cut(start, stop)
        if not piece.expected:
            return Difference()
        with scratch_folder() as folder:
            try:
                with _no_warnings():
                    lower_to_file(piece.program, partitioner, folder / "piece.pte")
                model = load(folder / "piece.pte")
            except PomonaError as failure:  # The whole did load, so this comes from the cut and proves nothing.
                logger.info("Operators %d to %d do not load alone: %s", start + 1, stop, failure)
                return Difference()
            oracle = Oracle(piece.program, tolerance)
            oracle.expect(piece.inputs)
            try:
                return oracle.judge(call_flat(model, copied(piece.inputs)))
            except PomonaError as failure:
                return Difference(math.inf if whole.error == math.inf else 0, str(failure))

    found = narrow(len(cutter.operators), lambda start, stop: difference(start, stop).excess, whole.excess, 1)
    return (found, difference(found.start, found.stop)) if found else None


@contextmanager
def _no_warnings() -> Iterator[None]:
    """Each piece would repeat what lowering the whole has said."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
