"""Run every benchmark, each in its own process, and write one report.

With --device it also runs the quick tests and those of Apple's tools, and times a model on every backend and form.
To run one alone: PYTHONPATH=benchmarks python benchmarks/on_mlx/mlx_overhead.py
"""

import argparse
import itertools
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pomona.compile_specs.options import Compute

HERE = Path(__file__).parent
POMONA = [sys.executable, "-m", "pomona.tools.cli.app"]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {"MiniLM": ENCODER, "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
NEEDS_A_MAC = f"Skipped: it needs a Mac, and this is {platform.system()}."
TABLE_HEAD = "| Work | Ratio | Target | Result | Measured |\n| --- | --- | --- | --- | --- |\n"


def output_of(*command: str | Path) -> tuple[str, bool]:
    print("Running", *command, file=sys.stderr, flush=True)
    environment = {**os.environ, "PYTHONPATH": str(HERE)}  # Where the scripts of a subfolder find `measuring`.
    done = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parent, env=environment)
    failure = f"\nFailed with status {done.returncode}:\n{done.stderr[-2000:]}" if done.returncode else ""
    return done.stdout + failure, not done.returncode


def form_jobs(scratch: Path) -> dict[str, list[str | Path] | str]:
    """Each form of Core AI graph, portable and compiled, so that one run on a Mac tells which is best."""
    jobs: dict[str, list[str | Path] | str] = {}
    for (name, model), compute, kind in itertools.product(MODELS.items(), Compute, ("portable", "compiled")):
        title, path = f"{name} in float16 for the {compute}, {kind}", scratch / f"{name}-{compute}-{kind}.pte"
        export = [*POMONA, "export", model, "--compute", compute, "--dtype", "float16", "-o", path]
        if kind == "compiled" and sys.platform != "darwin":
            jobs[title] = NEEDS_A_MAC
        else:
            jobs[f"Exporting {title}"] = [*export, "--aot"] if kind == "compiled" else export
            jobs[title] = [*POMONA, "bench", path]
    return jobs


def device_jobs(scratch: Path) -> dict[str, list[str | Path] | str]:
    """A command for each section, or the reason why it is skipped."""
    return {
        "Tests": [sys.executable, "-m", "pytest", "-m", "not slow or apple", "-q", "-rfEs", "--disable-warnings"],
        "The Swift package": ["make", "test-swift"] if shutil.which("swift") else "Skipped: it needs Swift.",
        "Every backend on MiniLM": [*POMONA, "bench", ENCODER],
        **form_jobs(scratch),
        "Core ML": [*POMONA, "verify", ENCODER, "--backend", "coreml"] if sys.platform == "darwin" else NEEDS_A_MAC,
    }


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--device", action="store_true")
    options = parser.parse_args()
    options.report.parent.mkdir(parents=True, exist_ok=True)

    patterns = "mlx_*.py", "coreai_*.py", "lowering_*.py", "*_memory.py"
    scripts = sorted(path for pattern in patterns for path in HERE.rglob(pattern))
    rows, outcomes = map(list, zip(*(output_of(sys.executable, script) for script in scripts), strict=True))
    sections = {"Ratios": TABLE_HEAD + "".join(rows)}
    with tempfile.TemporaryDirectory() as scratch:
        jobs: dict[str, list[str | Path] | str] = {
            "Machine": [*POMONA, "doctor"],
            "Passes on a longer graph": [sys.executable, HERE / "pass_scaling.py"],
            "Importing a longer HLO module": [sys.executable, HERE / "hlo_scaling.py"],
            **(device_jobs(Path(scratch)) if options.device else {}),
        }
        for title, job in jobs.items():
            text, passed = (job, True) if isinstance(job, str) else output_of(*job)
            sections[title] = f"```\n{text.strip()}\n```"
            outcomes.append(passed)
    report = "# pomona benchmarks\n" + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())
    options.report.write_text(report)
    print(report, f"\nWritten to {options.report}")
    return all(outcomes)


if __name__ == "__main__":
    sys.exit(not main())
