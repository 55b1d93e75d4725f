"""Compare a lowered model with eager PyTorch, and trace a mismatch to its first wrong operator."""

import itertools
import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner
from rich.console import Group, RenderableType
from torch.export import ExportedProgram

from pomona.backends.fx.operators import operator_name
from pomona.backends.partition.partitioner import DelegatePartitioner
from pomona.backends.partition.refusals import Source, module_paths
from pomona.compile_specs.files import scratch_folder, writing
from pomona.compile_specs.signature import Signature
from pomona.errors import PomonaError
from pomona.frontends.failures import summary
from pomona.frontends.hub import Imported
from pomona.frontends.progress import Progress, silent
from pomona.runtime_bridge.method import bind
from pomona.runtime_bridge.model import Model, load
from pomona.tools.calling import call_flat
from pomona.tools.lowering import (
    backend_name,
    for_method,
    listed_sizes,
    lower_stages,
    lower_to_file,
    require_arguments,
    save_pt2,
    why_not_here,
)
from pomona.tools.reports import Report, counted, facts, table, text
from pomona.tools.verify.bisection import find_fault
from pomona.tools.verify.comparison import Difference, worst
from pomona.tools.verify.draws import with_fixed_draws
from pomona.tools.verify.eager import Eager, copied
from pomona.tools.verify.oracle import EAGER_FAILURES, Oracle
from pomona.tools.verify.pieces import Cutter
from pomona.tools.verify.probes import Call, Probes


@dataclass(frozen=True)
class Check:
    """One call. `error` is None if it was skipped, and then `detail` says why."""

    call: str
    shapes: list[list[int]]
    error: float | None
    ok: bool
    detail: str
    allowed: float = 0.0  # For the output that came nearest to its limit, whose error `error` is.

    @property
    def difference(self) -> Difference:
        return Difference(self.error or 0, self.detail, self.allowed)


@dataclass(frozen=True)
class Culprit:
    """The first operator that is wrong when its inputs are right."""

    operator: str
    node: str
    module: str
    source: Source | None
    detail: str
    together_with: list[str]  # The operators before it, if it is right without them.
    reproducer: Path


@dataclass(frozen=True)
class Verification(Report):
    """True if every call matched."""

    ok: bool
    backend: str
    tolerance: float  # What was allowed where an error came nearest to its limit.
    checks: list[Check]
    culprit: Culprit | None = None
    note: str | None = None  # Why a mismatch has no culprit.

    def __bool__(self) -> bool:
        return self.ok

    @property
    def verdict(self) -> str:
        made = [check for check in self.checks if check.error is not None]
        if not self.ok:
            return f"{self.backend} does not match eager on {made[-1].call}: {made[-1].detail}"
        nearest = worst(check.difference for check in made)
        return (
            f"{self.backend} matches eager on {counted(len(made), 'call')}. "
            f"The largest error is {nearest.error:.1e}, of {nearest.allowed:.1e} allowed."
        )

    def __rich__(self) -> RenderableType:
        rows = [(check.call, " ".join(map(str, check.shapes)), *_outcome(check)) for check in self.checks]
        parts: list[RenderableType] = [table(["Call", "Inputs", "Error", "Allowed", "Result"], rows), text("")]
        parts.append(text(self.verdict, "green" if self.ok else "bold red"))
        if found := self.culprit:
            details = {
                "First wrong operator": f"{found.operator} (node {found.node})",
                "Together with": ", ".join(found.together_with),
                "Module": found.module,
                "Source": found.source and f"{found.source}\n{found.source.code}".strip(),
                "Given eager's inputs": found.detail,
                "Reproducer": found.reproducer,
            }
            parts += [text(""), facts(details)]
        return Group(*parts, *[text(self.note)] * bool(self.note))


def _outcome(check: Check) -> tuple[str, str, str]:
    if check.error is None:
        return "", "", f"skipped: {check.detail}"
    return f"{check.error:.1e}", f"{check.allowed:.1e}", "ok" if check.ok else "MISMATCH"


def verify(
    exported: ExportedProgram,
    partitioner: Partitioner,
    *,
    tolerance: float | None = None,
    reproducer: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
) -> Verification:
    """Lower and run `exported` on its example, at the ends of each dynamic range, and again where it has state.

    On a mismatch, a small .pt2 that shows it is saved as `reproducer`, or else in a new temporary folder.
    """
    require_arguments("verify", exported, partitioner)
    if reason := why_not_here(partitioner, exported):
        raise PomonaError(f"Cannot verify here: {reason}.")
    exported = with_fixed_draws(exported)
    with scratch_folder() as folder:
        progress(f"Lowering to {backend_name(partitioner)}")
        lower_to_file(exported, partitioner, folder / "model.pte")
        progress("Comparing with eager")
        report, made = check_model(load(folder / "model.pte"), exported, partitioner, tolerance)
    if report.ok:
        return report
    found = _culprit(exported, partitioner, report, tolerance, made, reproducer, progress)
    outcome: dict[str, Any] = {"note" if isinstance(found, str) else "culprit": found}
    return Verification(False, report.backend, report.tolerance, report.checks, **outcome)


def check_model(
    model: Model,
    program: ExportedProgram,
    partitioner: Partitioner,
    tolerance: float | None,
    largest: bool = True,
    more: Sequence[Call] = (),
    method: str = "forward",
    oracle: Oracle | None = None,
) -> tuple[Verification, list[list[Any]]]:
    """Call a freshly loaded model until it differs from eager. Also return the inputs of the calls that were made."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise PomonaError(f"The tolerance must be 0 or more, not {tolerance}.")
    oracle, signature = oracle or Oracle(program, tolerance), model.signature(method)
    checks: list[Check] = []
    made: list[list[Any]] = []
    calls = probes_for(program, partitioner).calls(has_state=not signature or bool(signature.state), largest=largest)
    if listed_sizes(partitioner):  # They would have other sizes.
        more = ()
    for call in itertools.chain(calls, more):
        shapes = [list(value.shape) for value in call.inputs or () if isinstance(value, torch.Tensor)]
        if call.inputs is None:
            checks.append(Check(call.label, shapes, None, True, "the inputs would be too large"))
            continue
        if signature and (assumption := _broken_guard(signature, call.inputs)):
            checks.append(Check(call.label, shapes, None, True, assumption))
            continue
        for ignored, read in signature.tied_inputs if signature else ():
            call.inputs[ignored] = call.inputs[read]
        try:
            expected = oracle.expect(call.inputs)
        except EAGER_FAILURES as error:
            if not made:
                raise PomonaError(f"Eager PyTorch cannot run the example: {summary(error)}") from error
            checks.append(Check(call.label, shapes, None, True, f"eager raises: {summary(error)}"))
            continue
        made.append(call.inputs)
        ours = copied(call.inputs)
        try:
            actual = call_flat(model, ours, method)
            # With no signature, ExecuTorch returns the mutated inputs first.
            found = oracle.judge(actual, ours) if signature else oracle.judge(actual[len(actual) - len(expected) :])
        except PomonaError as error:
            found = Difference(math.inf, str(error))
        checks.append(Check(call.label, shapes, found.error, found.ok, found.detail, found.allowed))
        if not checks[-1].ok:
            break
    allowed = worst(check.difference for check in checks).allowed
    return Verification(checks[-1].ok, backend_name(partitioner), allowed, checks), made


def check_in_turn(
    model: Model, imported: Imported, partitioner: Partitioner, tolerance: float | None, largest: bool = True
) -> Verification:
    """Each method on the state that those before it left, and also on its trials."""
    checks, oracle = list[Check](), None
    for method, stage in imported.stages.items():
        oracle, trials = Oracle(stage.program, tolerance, oracle), [Call(*each) for each in stage.trials.items()]
        own = for_method(partitioner, method)
        found, _ = check_model(model, stage.program, own, tolerance, largest, trials, method, oracle)
        checks += [replace(each, call=f"{method}: {each.call}") if imported.earlier else each for each in found.checks]
        if not found.ok:
            break
    return Verification(found.ok, found.backend, worst(each.difference for each in checks).allowed, checks)


def verify_imported(
    imported: Imported,
    partitioner: Partitioner,
    tolerance: float | None,
    reproducer: Path,
    progress: Progress,
) -> Verification:
    """An encoder-decoder's methods are checked together, and only after a mismatch each alone, for its culprit."""
    report = None
    if imported.earlier and not why_not_here(partitioner):
        with scratch_folder() as folder:
            progress(f"Lowering to {backend_name(partitioner)}")
            lower_stages(imported, partitioner, folder / "model.pte")
            progress("Comparing with eager")
            if report := check_in_turn(load(folder / "model.pte"), imported, partitioner, tolerance):
                return report
    for method, stage in imported.stages.items():
        own = for_method(partitioner, method)
        if not (alone := verify(stage.program, own, tolerance=tolerance, reproducer=reproducer, progress=progress)):
            return alone
    return (
        alone if report is None else replace(report, note="No method is wrong alone, so the state from encode differs.")
    )


def _broken_guard(signature: Signature, inputs: Sequence[object]) -> str | None:
    """A size within its range may still be one that the export does not cover."""
    try:
        bind(signature, inputs)
    except PomonaError as error:
        return next((guard.message for guard in signature.guards if guard.message == str(error)), None)
    return None


def probes_for(program: ExportedProgram, partitioner: Partitioner | None) -> Probes:
    if listed := listed_sizes(partitioner):
        from pomona.backends.coreai.shapes.enumerations import by_symbol

        return Probes(program, by_symbol(program, listed))
    return Probes(program)


def _culprit(
    exported: ExportedProgram,
    partitioner: Partitioner,
    report: Verification,
    tolerance: float | None,
    made: list[list[Any]],
    reproducer: str | os.PathLike[str] | None,
    progress: Progress,
) -> Culprit | str:
    """The culprit of the last call's mismatch, or why none was found."""
    progress("Tracing eager's values")
    is_ours = isinstance(partitioner, DelegatePartitioner)
    program = partitioner.prepare(exported)[0] if is_ours else exported.run_decompositions({})
    original, prepared = Oracle(exported, tolerance), Eager(program)
    for inputs in made[:-1]:
        original.expect(inputs)
        prepared(copied(inputs))
    cutter = Cutter(program, prepared.values(copied(made[-1])))
    original.expect(made[-1])
    if not original.judge(prepared(copied(made[-1]))).ok:
        return "PyTorch itself differs on the fused and decomposed graph: the model is random, or a rewrite is wrong."
    found = find_fault(cutter, partitioner, report.checks[-1].difference, tolerance, progress)
    if found is None:
        return "No operator is wrong when it is given eager's inputs. Rounding may be adding up, or the state drifting."
    run, difference = found
    with writing("the reproducer"):
        path = Path(reproducer or Path(tempfile.mkdtemp(prefix="pomona-"), "mismatch.pt2"))
    save_pt2(cutter.cut(run.start, run.stop).program, path)
    *others, node = cutter.operators[run.start : run.stop]
    module, names = (module_paths(node) or [""])[-1], [operator_name(other.target) for other in others]
    return Culprit(operator_name(node.target), node.name, module, Source.of(node), difference.detail, names, path)
