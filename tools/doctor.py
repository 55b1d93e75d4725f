"""What this machine can lower, compile and run. Each backend is tried on a small model."""

import importlib.util
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from rich.console import Group, RenderableType

from pomona.compile_specs.files import scratch_folder
from pomona.errors import PomonaError
from pomona.frontends.failures import summary
from pomona.frontends.progress import Progress, silent
from pomona.runtime_bridge.model import load
from pomona.tools.flags.options import Backend, LoweringOptions
from pomona.tools.flags.partitioners import NAMES, make_partitioner
from pomona.tools.lowering import lower_to_file, why_not_here
from pomona.tools.machine import Machine
from pomona.tools.reports import Report, facts, table, text
from pomona.tools.verify.check import check_model

_EXTRAS = (
    ("Load Hugging Face models", "transformers", "hub"),
    ("Load HLO and StableHLO", "jaxlib", "hlo"),
    ("Plot benchmarks", "matplotlib", "plot"),
)
_REINSTALL = "Install pomona again, in a new environment."


@dataclass(frozen=True)
class Ability:
    name: str
    ok: bool
    detail: str = ""  # If not, why, and how to get it.


@dataclass(frozen=True)
class Diagnosis(Report):
    machine: Machine
    abilities: list[Ability]

    def __rich__(self) -> RenderableType:
        rows = [(each.name, "yes" if each.ok else "no", each.detail) for each in self.abilities]
        return Group(facts(self.machine.facts), text(""), table(["This machine can", "", ""], rows))


def diagnose(progress: Progress = silent) -> Diagnosis:
    abilities: list[Ability] = []
    for backend in Backend:
        progress(f"Trying {NAMES[backend]}")
        abilities += _try(backend)
    abilities += [_gpu(), _compiler()]
    for name, module, extra in _EXTRAS:
        found = importlib.util.find_spec(module) is not None
        abilities.append(Ability(name, found, "" if found else f"pip install 'pomona[{extra}]'"))
    return Diagnosis(Machine.here(), abilities)


def _try(backend: Backend) -> Iterator[Ability]:
    lowers, runs = f"Lower to {NAMES[backend]}", f"Run {NAMES[backend]}"
    with scratch_folder() as folder:
        program, path = torch.export.export(torch.nn.Linear(4, 4), (torch.randn(2, 4),)), folder / "model.pte"
        try:
            partitioner = make_partitioner(LoweringOptions(backend=backend), program)
            lower_to_file(program, partitioner, path)
        except (PomonaError, ImportError, OSError) as error:
            yield Ability(lowers, False, f"{summary(error)} {_REINSTALL}")
            return
        yield Ability(lowers, True)
        try:
            if reason := why_not_here(partitioner):
                yield Ability(runs, False, f"{reason}. It needs a Mac.")
                return
            model = load(path)
            result, _ = check_model(model, program, partitioner, None)
            yield Ability(
                runs, result.ok, "".join(f"On {each}." for each in model.placements) if result.ok else result.verdict
            )
            for each in model.placements:
                advice = "" if each.is_system else "It needs macOS 27. Here Core AI has only the CPU."
                yield Ability("Run Core AI beyond the CPU", each.is_system, advice)
        except (PomonaError, ImportError, OSError) as error:
            yield Ability(runs, False, f"{summary(error)} {_REINSTALL}")


def _gpu() -> Ability:
    found = torch.backends.mps.is_available()
    advice = "It needs a Mac with Apple silicon. Here MLX runs on the CPU, which checks values but not speed."
    return Ability("Run MLX on a Metal GPU", found, "" if found else advice)


def _compiler() -> Ability:
    name, xcrun = "Compile Core AI ahead of time", shutil.which("xcrun")
    if xcrun is None:
        return Ability(name, False, "It needs a Mac with Xcode 27. Export here, and run `pomona compile` there.")
    found = subprocess.run(
        [xcrun, "--find", "coreai-build"], stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    advice = "It needs Xcode 27, and `xcodebuild -downloadComponent MetalToolchain`."
    return Ability(name, not found.returncode, advice if found.returncode else "")
