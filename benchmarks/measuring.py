"""What the benchmarks share: lowering, interleaved timing, and the rows of a report."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from executorch.exir import to_edge_transform_and_lower
from torch.export import ExportedProgram

import pomona

pomona.register_backends()  # Before any peer imports mlx, so that both get the same BLAS.

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FOLDER = tempfile.TemporaryDirectory()


def new_path() -> Path:
    """For a .pte that lasts as long as the process."""
    return Path(tempfile.mkdtemp(dir=_FOLDER.name), "model.pte")


def lowered(exported: ExportedProgram | dict[str, ExportedProgram], constants: Any = None, **options: Any) -> Path:
    """A .pte, lowered to MLX."""
    path = new_path()
    edge = to_edge_transform_and_lower(
        exported, partitioner=[pomona.MLXPartitioner(**options)], constant_methods=constants
    )
    pomona.save(edge.to_executorch(), path)
    return path


def each_way() -> Iterator[str]:
    """Models that are loaded in an iteration of this loop take its code path. It yields the path's name."""
    if sys.platform == "darwin":
        yield "on Metal"
        return
    for switch, name in (("1", "Metal code path"), ("0", "Linux kernels")):
        os.environ["POMONA_MLX_LIKE_METAL"] = switch
        yield name


def interleaved(*jobs: Callable[[], Any], rounds: int, calls: int = 1) -> list[float]:
    """The median seconds for one call of each job. They take turns, in an order that flips every round."""
    times: list[list[float]] = [[] for _ in jobs]
    for number in range(rounds + 1):
        for index in range(len(jobs))[:: -1 if number % 2 else 1]:
            times[index] += timeit.repeat(jobs[index], number=1, repeat=calls)
    return [statistics.median(found[calls:]) for found in times]  # The first round warms up.


def peak_in_new_process(script: str, *arguments: str | Path) -> int:
    """What the script gives `print_peak`. A shell forks, because on Linux a process starts with its parent's peak."""
    return int(subprocess.check_output(["sh", "-c", '"$@"; exit', "sh", sys.executable, script, *arguments]))


def print_peak(job: Callable[..., object], *arguments: str) -> None:
    """The bytes that the job adds to a new process, whose peak so far is that of its imports. Mapped files count."""
    before = psutil.Process().memory_info().rss
    job(*arguments)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) - before)


def report(
    work: str, ratio: float, detail: str, *, at_most: float | None = None, at_least: float | None = None
) -> None:
    met = ratio <= at_most if at_most is not None else ratio >= (at_least or 0)
    target = f"at most {at_most}" if at_most is not None else f"at least {at_least}"
    print(f"| {work} | {ratio:.3g} | {target} | {'met' if met else 'MISSED'} | {detail} |", flush=True)
