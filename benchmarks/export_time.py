"""The CPU time of `pomona export`, against a script that imports the libraries, loads the model and traces it once."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import measuring

ROUNDS = 3
TRACE_ONCE = f"""
import executorch.exir, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({measuring.LANGUAGE_MODEL!r}, use_cache=False).eval()
torch.export.export(model, (torch.arange(8)[None],))
"""


def cpu_seconds(*arguments: str | Path) -> float:
    before = os.times()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    export = [
        "-m",
        "pomona.tools.cli.app",
        "export",
        measuring.LANGUAGE_MODEL,
        "--no-check",
        "-o",
        measuring.new_path(),
    ]
    jobs = {
        "once": ["-c", TRACE_ONCE],
        "MLX": [*export, "--backend", "mlx"],
        "Core AI": [*export, "--backend", "coreai"],
    }
    rounds = [{name: cpu_seconds(*job) for name, job in jobs.items()} for _ in range(ROUNDS)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in jobs}
    once = seconds.pop("once")
    for name, own in seconds.items():
        work = f"Exporting SmolLM2 to {name}, CPU time against loading and tracing it once"
        measuring.report(work, own / once, f"{own:.1f} s against {once:.1f} s", at_most=2)


if __name__ == "__main__":
    main()
