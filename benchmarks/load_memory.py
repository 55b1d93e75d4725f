"""The resident memory that loading SmolLM2-135M and running one token adds, inline and with a sidecar."""

import resource
import subprocess
import sys
from pathlib import Path

import measuring
import psutil
import torch

import pomona


def growth(path: str) -> int:
    """Bytes, at the peak. It runs in a new process, whose peak so far is that of its imports."""
    before = psutil.Process().memory_info().rss
    model = pomona.load(path)
    assert model(torch.tensor([[1]]), torch.tensor([0])).isfinite().all()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) - before


def main() -> None:
    from pomona.frontends.hub import export_pretrained

    exported = export_pretrained(measuring.LANGUAGE_MODEL, dtype=torch.float32)
    for name, sidecar in (("inline", False), ("sidecar", True)):
        path = measuring.lowered(exported, uses_sidecar=sidecar)
        weights = sum(file.stat().st_size for file in Path(path).parent.iterdir())
        for way in measuring.each_way():
            # Through a shell that forks, because on Linux a process starts with the peak of the one that it replaces.
            added = int(subprocess.check_output(["sh", "-c", '"$@"; exit', "sh", sys.executable, __file__, path]))
            work = f"Peak memory of a load and one token, {name}, against the weights, {way}"
            measuring.report(work, added / weights, f"{added / 1e6:.0f} MB for {weights / 1e6:.0f} MB", at_most=1.3)


if __name__ == "__main__":
    print(growth(sys.argv[1])) if sys.argv[1:] else main()
