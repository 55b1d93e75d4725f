"""Run every benchmark, each in its own process and under a time limit, and write one report as they end.

With --device it also runs the tests, tries the faults that people report on devices, and times each backend and form.
With --quick it runs only what needs a device most, and ends within ten minutes.
To run one alone: PYTHONPATH=benchmarks python benchmarks/on_mlx/mlx_overhead.py
"""

import argparse
import contextlib
import itertools
import math
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pomona.compile_specs.files import replacing

HERE = Path(__file__).parent
POMONA = [sys.executable, "-m", "pomona.tools.cli.app"]
ENCODER, LANGUAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDS_A_MAC = None if sys.platform == "darwin" else f"it needs a Mac, and this is {platform.system()}"
RATIOS = "Ratios"
TABLE_HEAD = "| Work | Ratio | Target | Result | Measured |\n| --- | --- | --- | --- | --- |\n"
QUICK_SECONDS = 600
FAULTS = ("new-shapes", "alternating-lengths", "weight-copies", "long-cache", "neural-argmax", "partial-rope")
FAULTS += ("int4-embedding", "linked-path", "bundle-options")


@dataclass(frozen=True)
class Step:
    section: str  # Steps may share one.
    command: Sequence[str | Path]
    seconds: float  # After these, its processes are killed.
    skipped: str | None = None  # Why it cannot run here.
    needs: Path | None = None  # A file that an earlier step writes.


def run(step: Step, seconds: float) -> tuple[str, str | None]:
    """What the step printed, also if it was cut short, and how it failed, if it did."""
    print("Running", *step.command, file=sys.stderr, flush=True)
    # PYTHONPATH is where the scripts of a subfolder find `measuring`.
    environment = {**os.environ, "PYTHONPATH": str(HERE), "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        process = subprocess.Popen(step.command, cwd=HERE.parent, env=environment, start_new_session=True, **streams)
        try:
            status = process.wait(seconds)
            failure = f"Failed with status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = f"Stopped at its time limit of {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a zombie.
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # One that hangs in a driver may never end.
                process.wait(5)
        out.seek(0)
        err.seek(0)
        return out.read(), failure and f"{failure}. Its log ends:\n{err.read()[-2000:]}"


def write_report(steps: Sequence[Step], path: Path, total_seconds: float = math.inf) -> bool:
    """Whether all passed. The file names a step before it starts, so that even a frozen machine leaves a trace."""
    sections: dict[str, str] = {}
    deadline, passed = time.monotonic() + total_seconds, True

    def save(state: str) -> None:
        bodies = {
            title: TABLE_HEAD + x if title == RATIOS else f"```\n{x.strip()}\n```" for title, x in sections.items()
        }
        with replacing(path) as file:
            parts = (f"\n## {title}\n\n{body}\n" for title, body in bodies.items())
            file.write(f"# pomona benchmarks\n\n{state}\n{''.join(parts)}".encode())

    for step in steps:
        name, left = " ".join(Path(word).name for word in step.command[1:]), deadline - time.monotonic()
        skipped = step.skipped or ("the report's time is up" if left <= 0 else None)
        if step.needs and not step.needs.exists():
            skipped = skipped or f"{step.needs.name} was not written"
        save(f"Unfinished: the last step to start was `{name}`.")
        output, failure = (f"Skipped {name}: {skipped}.\n", None) if skipped else run(step, min(step.seconds, left))
        sections[step.section] = sections.get(step.section, "") + output
        if failure:
            sections["Failures"] = sections.get("Failures", "") + f"{name}: {failure}\n\n"
            passed = False
    save("All steps passed, but for any that were skipped." if passed else "Some steps failed: see Failures.")
    return passed


def benchmark_steps() -> Iterator[Step]:
    patterns = "mlx_*.py", "coreai_*.py", "lowering_*.py", "*_memory.py", "*_time.py"
    for script in sorted(path for pattern in patterns for path in HERE.rglob(pattern)):
        yield Step(RATIOS, [sys.executable, script], 3600)
    yield Step("Passes on a longer graph", [sys.executable, HERE / "pass_scaling.py"], 900)
    yield Step("Importing a longer HLO module", [sys.executable, HERE / "hlo_scaling.py"], 900)


def quick_steps(scratch: Path, seconds: float) -> Iterator[Step]:
    """What only a device can tell, the most wanted first. Each step gets `seconds`."""
    forms = {
        "MLX in float16": ["--backend", "mlx"],
        "Core AI's GPU in float16": ["--compute", "gpu"],
        "MLX in int4": ["--backend", "mlx", "--quantize", "int4", "--no-calibrate"],
    }

    def rows(number: int) -> Iterator[Step]:
        name, flags = list(forms.items())[number]
        section, path = f"A forward pass of SmolLM2 over 1 to 16 rows, on {name}", scratch / f"rows-{number}.pte"
        export = [*POMONA, "export", LANGUAGE_MODEL, *flags, "--dtype", "float16", "--no-check", "-o", path]
        yield Step(section, export, 2 * seconds)
        yield Step(section, [sys.executable, HERE / "device/rows.py", path], seconds, needs=path)

    yield from rows(0)
    for name in FAULTS:
        yield Step("Faults that people report on devices", [sys.executable, HERE / "device/faults.py", name], seconds)
    yield from rows(1)
    yield from rows(2)


def form_steps(scratch: Path) -> Iterator[Step]:
    """Each form of Core AI graph, portable and compiled, so that one run on a Mac tells which is best."""
    models = {"MiniLM": ENCODER, "SmolLM2": LANGUAGE_MODEL}
    for (name, model), compute, aot in itertools.product(models.items(), ("gpu", "neural-engine", "cpu"), (0, 1)):
        section = f"{name} in float16 for the {compute}, {'compiled' if aot else 'portable'}"
        path, skipped = scratch / f"{name}-{compute}-{aot}.pte", NEEDS_A_MAC if aot else None
        export = [*POMONA, "export", model, "--compute", compute, "--dtype", "float16", "-o", path]
        yield Step(section, [*export, "--aot"] if aot else export, 1800, skipped)
        yield Step(section, ["env", "POMONA_COMPILE_ON_LOAD=0", *POMONA, "bench", path], 600, skipped, needs=path)


def device_steps(scratch: Path) -> Iterator[Step]:
    yield from quick_steps(scratch, 600)
    tests = [sys.executable, "-m", "pytest", "-m", "not slow or apple", "-q", "-rfEs", "--disable-warnings"]
    yield Step("Tests", tests, 3600)
    yield Step("The Swift package", ["make", "test-swift"], 1800, None if shutil.which("swift") else "it needs Swift")
    yield Step("Every backend on MiniLM", [*POMONA, "bench", ENCODER], 900)
    yield from form_steps(scratch)
    yield Step("Core ML", [*POMONA, "verify", ENCODER, "--backend", "coreml"], 900, NEEDS_A_MAC)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--device", action="store_true")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        steps = [Step("Machine", [*POMONA, "doctor"], 120)]
        if options.quick:
            steps += quick_steps(Path(folder), 60)
        else:
            steps += [*(device_steps(Path(folder)) if options.device else ()), *benchmark_steps()]
        passed = write_report(steps, options.report, QUICK_SECONDS if options.quick else math.inf)
    print(options.report.read_text(), f"\nWritten to {options.report}")
    return passed


if __name__ == "__main__":
    sys.exit(not main())
