"""Time a loaded model's calls, whole and step by step."""

import statistics
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from pomona.compile_specs.coreai_pte import SavedProgram
from pomona.compile_specs.envelope import MLX_PAYLOAD
from pomona.compile_specs.task import Decoding
from pomona.errors import PomonaError
from pomona.runtime_bridge import trees
from pomona.runtime_bridge.model import Model
from pomona.runtime_bridge.registry import native
from pomona.tools import arrays
from pomona.tools.calling import signature_of
from pomona.tools.profile.report import Event, Profile, Step

Span = Any  # Of runtime_bridge/native/mlx_backend/timeline.h.
Origin = tuple[str, str, str]  # A module, an operator and a source line.
Place = tuple[int, int]  # A payload's checksum, and a step of it.

_MLX = "PomonaMLX"
_STEPPED_RUNS = 3
_BESIDES: Origin = ("", "(checks and outputs)", "")
# MLX's primitives that only set strides, where the layout allows.
_VIEWS = ("Broadcast", "Contiguous", "ExpandDims", "Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unflatten")


@dataclass(frozen=True)
class _Run:
    seconds: float
    spans: list[Span]


def profile(model: Model, /, *inputs: Any, method: str = "forward", runs: int = 10, **named: Any) -> Profile:
    """Where a call's time goes. The calls are made on a fork, so `model` and the inputs stay as they are."""
    if not isinstance(model, Model):
        raise PomonaError(f"profile takes the result of pomona.load, not {type(model).__name__}.")
    return _profile(model, method, runs, inputs, named)


def profile_files(model: Model, method: str, runs: int, files: Sequence[Path]) -> Profile:
    """With no files, a language model gets one token, and any other model the made-up inputs of `bench`."""
    signature = signature_of(model, method)
    if files:
        inputs = arrays.read_inputs(files, signature)
    elif Decoding.implied_by(signature):
        inputs = [torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)]
    else:
        from pomona.tools.verify.probes import made_up_for  # It brings the slow imports of lowering.

        inputs = made_up_for(signature, model.listed_sizes)
    args, named = trees.build(signature.input_tree, iter(inputs)) if model.signature(method) else (inputs, {})
    return _profile(model, method, runs, args, named)


def _profile(model: Model, method: str, runs: int, args: Sequence[Any], named: dict[str, Any]) -> Profile:
    if not isinstance(runs, int) or runs < 1:
        raise PomonaError(f"runs must be 1 or more, not {runs!r}.")
    forked, recording, timeline = model.fork(), native().recording, native().timeline

    def run(by_step: bool) -> _Run:
        given, by_name = tree_map_only(torch.Tensor, torch.clone, (args, named))
        timeline.start(by_step)
        try:
            start = time.perf_counter()
            forked.run(method, *given, **by_name)
            seconds = time.perf_counter() - start
        finally:
            spans = timeline.stop()
        return _Run(seconds, spans)

    run(by_step=False)  # It compiles kernels, and copies the state.
    plain = sorted((run(by_step=False) for _ in range(runs)), key=lambda each: each.seconds)
    usual, median = plain[runs // 2], statistics.median(each.seconds for each in plain)
    events = [Event(method, "A call", 0, usual.seconds)]
    events += [Event("wait for MLX", "A call", span.start, span.seconds) for span in usual.spans]
    if not usual.spans:
        return Profile(method, runs, 1e3 * median, None, None, None, [], "Only MLX's steps can be timed.", events)

    was_recording = recording.is_running()
    recording.start()  # Reading the graph takes time, so the calls above were made without.
    try:
        counted, stepped = run(by_step=False), [run(by_step=True) for _ in range(min(runs, _STEPPED_RUNS))]
    finally:
        if not was_recording:
            recording.stop()
    has_device = any(each.on_device for span in counted.spans for each in span.operations)

    def kernels(span: Span) -> list[str]:
        ran = [each.name for each in span.operations if each.on_device or not has_device]
        return [name for name in reversed(ran) if name not in _VIEWS and not name.startswith("View")]

    origins, note = _origins(model.path, method)
    for span in stepped[-1].spans:
        module, operator, source = origins.get((span.payload, span.step), _BESIDES)
        details: dict[str, object] = {"module": module, "source": source, "kernels": kernels(span)}
        track = "By step: MLX" if span.is_wait else "By step: host"
        events.append(Event(operator, track, usual.seconds + span.start, span.seconds, details))
    host = statistics.median(1 - sum(span.seconds for span in each.spans) / each.seconds for each in plain)
    awaited = [span for span in counted.spans if span.is_wait]
    waits = sum(any(each.on_device or not has_device for each in span.operations) for span in awaited)
    count = sum(len(kernels(span)) for span in counted.spans)
    return Profile(method, runs, 1e3 * median, host, count, waits, _steps(stepped, origins, kernels), note, events)


def _steps(runs: list[_Run], origins: dict[Place, Origin], kernels: Callable[[Span], list[str]]) -> list[Step]:
    """Each has its median over the runs, and the kernels of the last."""
    seconds: dict[tuple[Place, bool], list[float]] = defaultdict(lambda: [0.0] * len(runs))
    names: dict[Place, list[str]] = defaultdict(list)
    for number, run in enumerate(runs):
        for span in run.spans:
            seconds[(place := (span.payload, span.step)), span.is_wait][number] += span.seconds
            names[place] += kernels(span) if run is runs[-1] else []
    steps = []
    for place, ran in names.items():
        host, compute = (1e3 * statistics.median(seconds[place, is_wait]) for is_wait in (False, True))
        steps.append(Step(*origins.get(place, _BESIDES), host, compute, ran))
    return steps


def _origins(path: Path, method: str) -> tuple[dict[Place, Origin], str | None]:
    """Where each step came from, and what the steps leave out."""
    program, notes = SavedProgram(path).file.program, {}
    found: dict[Place, Origin] = {}
    (plan,) = (each for each in program.execution_plan if each.name == method)
    if plan.operators or any(each.id != _MLX for each in plan.delegates):
        notes["What runs outside MLX is in the host's share, and in no step."] = True
    for payload in (
        program.backend_delegate_data[each.processed.index].data for each in plan.delegates if each.id == _MLX
    ):
        body, checksum = MLX_PAYLOAD.open(payload), zlib.crc32(payload)
        if "origins" in body:
            origins = [(body["names"][a], body["names"][b], body["names"][c]) for a, b, c in body["origins"]]
        else:
            origins = [("", step[0], "") for step in body["steps"]]
            notes["The file does not name its modules and lines. Lower it again to see them."] = True
        found |= {(checksum, step): origin for step, origin in enumerate(origins)}
    return found, " ".join(notes) or None
