"""Time a .pte, or a model on several backends in turn, with their outputs compared."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.exir.backend.partitioner import Partitioner
from rich.console import Group, RenderableType
from torch.export import ExportedProgram

from pomona.backends.fx.programs import private_copy
from pomona.backends.partition.signatures import partition_signature
from pomona.compile_specs.files import scratch_folder
from pomona.compile_specs.signature import Signature
from pomona.compile_specs.task import Decoding
from pomona.errors import PomonaError
from pomona.frontends.failures import summary
from pomona.frontends.progress import Progress, silent
from pomona.runtime_bridge.method import bind
from pomona.runtime_bridge.model import Model
from pomona.tools import arrays
from pomona.tools.bench import footprint
from pomona.tools.calling import call_flat, open_file, signature_of
from pomona.tools.lowering import lower_to_file, save_pt2, why_not_here
from pomona.tools.machine import Machine
from pomona.tools.reports import Report, facts, in_bytes, table, text
from pomona.tools.verify import probes
from pomona.tools.verify.comparison import worst
from pomona.tools.verify.eager import copied
from pomona.tools.verify.oracle import Oracle

_DECODE_STEPS = 4  # After each prefill.


@dataclass(frozen=True)
class Options:
    runs: int = 20
    prefill_tokens: int = 64
    inputs: Sequence[Path] = ()
    progress: Progress = silent


@dataclass(frozen=True)
class Timing:
    """For a language model, the latency is that of one decoded token."""

    name: str
    median_ms: float
    p95_ms: float
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None
    first_load_seconds: float | None = None
    later_load_seconds: float | None = None
    peak_memory_bytes: int | None = None
    error: float | None = None  # Against eager on the CPU.
    matches: bool | None = None
    runtime: str | None = None  # Of Core AI, with its compute unit.


@dataclass(frozen=True)
class Benchmark(Report):
    ok: bool  # Whether all the outputs that were compared match.
    model: str
    workload: str
    runs: int
    machine: Machine
    results: list[Timing]
    skipped: dict[str, str]

    def __rich__(self) -> RenderableType:
        rows: dict[str, Callable[[Timing], Any]] = {
            "First load": lambda t: t.first_load_seconds and f"{1000 * t.first_load_seconds:.0f} ms",
            "Later load": lambda t: t.later_load_seconds and f"{1000 * t.later_load_seconds:.0f} ms",
            "Median": lambda t: f"{t.median_ms:.{2 if t.median_ms < 10 else 1}f} ms",
            "p95": lambda t: f"{t.p95_ms:.{2 if t.median_ms < 10 else 1}f} ms",
            "Prefill": lambda t: t.prefill_tokens_per_second and f"{t.prefill_tokens_per_second:.1f} tokens/s",
            "Decode": lambda t: t.decode_tokens_per_second and f"{t.decode_tokens_per_second:.1f} tokens/s",
            "Peak memory": lambda t: None if t.peak_memory_bytes is None else in_bytes(t.peak_memory_bytes),
            "Error": lambda t: None if t.error is None else f"{t.error:.1e}{'' if t.matches else ' MISMATCH'}",
        }
        runtimes = "\n".join(f"{each.name}: {each.runtime}" for each in self.results if each.runtime)
        cells = [[label, *map(show, self.results)] for label, show in rows.items()]
        skipped = "\n".join(f"{name}: {reason}" for name, reason in self.skipped.items())
        about = {
            "Model": self.model,
            "Work": f"{self.workload}, {self.runs} runs",
            "Runs on": runtimes,
            **self.machine.facts,
        }
        grid = table(["", *(each.name for each in self.results)], (row for row in cells if any(row[1:])))
        return Group(grid, text(""), facts({**about, "Skipped": skipped}))


@dataclass(frozen=True)
class _Workload:
    """The calls of one run. A language model's are a prefill and then single tokens."""

    calls: list[list[Any]]
    prefill_tokens: int | None = None

    def __str__(self) -> str:
        if self.prefill_tokens:
            return f"a prefill of {self.prefill_tokens} tokens, then {len(self.calls) - 1} single tokens"
        shapes = [str(list(each.shape)) for each in self.calls[0] if isinstance(each, torch.Tensor)]
        return f"one call on {' '.join(shapes) or 'no tensor'}"


@dataclass
class _Contender:
    name: str
    run: footprint.Runner
    known: dict[str, Any]  # Fields of its Timing.
    seconds: list[list[float]] = field(default_factory=list)  # For each run, for each call.


def bench_file(path: Path, options: Options, sidecar_dir: Path | None = None) -> Benchmark:
    model = open_file(path, sidecar_dir)
    signature = signature_of(model)
    if (decoding := Decoding.implied_by(signature)) and model.listed_sizes:
        most = min(options.prefill_tokens, decoding.context - _DECODE_STEPS)
        lengths = model.listed_sizes[signature.symbols[0].name]
        options = replace(options, prefill_tokens=max((x for x in lengths if x <= most), default=min(lengths)))
    workload = _workload(signature, probes.made_up_for(signature, model.listed_sizes), options)
    contender = _Contender(path.name, functools.partial(call_flat, model), {})
    _once(contender.run, workload)
    options.progress("Measuring load time and memory")
    contender.known = _footprint(path, workload, sidecar_dir) | _runtime(model)
    return _race(str(path), [contender], workload, options, {})


def bench_model(
    name: str, program: ExportedProgram, partitioners: dict[str, Partitioner], options: Options
) -> Benchmark:
    """A backend that cannot lower or run the model here is skipped, with the reason."""
    workload = _workload(partition_signature(program), probes.Probes(program).example().inputs or [], options)
    contenders, skipped = [], {}

    def enter(label: str, run: footprint.Runner, known: dict[str, Any]) -> None:
        oracle, found = Oracle(program), []
        for inputs, got in zip(workload.calls, _once(run, workload), strict=True):  # This warms it up too.
            count = len(oracle.expect(inputs))
            found.append(oracle.judge(got[len(got) - count :]))
        contenders.append(_Contender(label, run, {**known, "error": worst(found).error, "matches": worst(found).ok}))

    with scratch_folder() as folder:
        for number, (label, partitioner) in enumerate(partitioners.items()):
            if reason := why_not_here(partitioner):
                skipped[label] = reason
                continue
            options.progress(f"Lowering to {label} and loading it")
            path = folder / f"{number}.pte"
            try:
                lower_to_file(private_copy(program), partitioner, path)
                known = _footprint(path, workload, None)  # First, so that a crash ends only that process.
                model = open_file(path, None)
                enter(label, functools.partial(call_flat, model), known | _runtime(model))
            except PomonaError as error:
                skipped[label] = summary(error)
        options.progress("Loading eager")
        label = "eager (MPS)" if torch.backends.mps.is_available() else "eager"
        try:
            save_pt2(program, folder / "eager.pt2")
            known = _footprint(folder / "eager.pt2", workload, None)
        except (PomonaError, RuntimeError) as error:  # Such as for a custom operator, which that process lacks.
            known, skipped[f"load time and memory of {label}"] = {}, summary(error)
        try:
            enter(label, footprint.eager_runner(private_copy(program)), known)
        except (RuntimeError, TypeError) as error:  # MPS lacks some operators and dtypes.
            skipped[label] = summary(error)
        return _race(name, contenders, workload, options, skipped)


def _runtime(model: Model) -> dict[str, str | None]:
    return {"runtime": "; ".join(map(str, model.placements)) or None}


def _workload(signature: Signature, example: list[Any], options: Options) -> _Workload:
    if options.inputs:
        inputs = arrays.read_inputs(options.inputs, signature)
        bind(signature, inputs)
        return _Workload([inputs])
    if (decoding := Decoding.implied_by(signature)) is None:
        return _Workload([example])
    context = decoding.context
    steps = min(_DECODE_STEPS, context - 1)
    count = min(options.prefill_tokens, context - steps)
    ids, positions = example[0].repeat(1, count + steps), torch.arange(count + steps)
    spans = [slice(count), *(slice(at, at + 1) for at in range(count, count + steps))]
    return _Workload([[ids[:, span], positions[span]] for span in spans], count)


def _once(run: footprint.Runner, workload: _Workload) -> list[list[Any]]:
    return [copied(run(copied(inputs))) for inputs in workload.calls]


def _footprint(path: Path, workload: _Workload, sidecar_dir: Path | None) -> dict[str, Any]:
    with scratch_folder() as scratch:
        return vars(footprint.measure(path, copied(workload.calls[0]), sidecar_dir, scratch))


def _race(
    name: str, contenders: list[_Contender], workload: _Workload, options: Options, skipped: dict[str, str]
) -> Benchmark:
    options.progress(f"Timing {options.runs} runs")
    for number in range(options.runs):
        for contender in contenders[:: -1 if number % 2 else 1]:  # So that none always follows the same other.
            contender.seconds.append([_timed(contender.run, copied(inputs)) for inputs in workload.calls])
    results = [_timing(contender, workload.prefill_tokens) for contender in contenders]
    ok = all(each.matches is not False for each in results)
    return Benchmark(ok, name, str(workload), options.runs, Machine.here(), results, skipped)


def _timed(run: footprint.Runner, inputs: list[Any]) -> float:
    start = time.perf_counter()
    run(inputs)
    return time.perf_counter() - start


def _timing(contender: _Contender, prefill_tokens: int | None) -> Timing:
    seconds = np.array(contender.seconds)
    median, p95 = np.percentile(seconds[:, 1:] if prefill_tokens else seconds, [50, 95]).tolist()
    rates = (prefill_tokens / float(np.median(seconds[:, 0])), 1 / median) if prefill_tokens else (None, None)
    return Timing(contender.name, 1000 * median, 1000 * p95, *rates, **contender.known)
