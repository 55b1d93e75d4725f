"""Load time and peak memory, measured in a process that has done nothing else."""

import functools
import importlib
import io
import json
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

import pomona
from pomona.errors import PomonaError
from pomona.frontends.failures import summary
from pomona.tools.calling import call_flat
from pomona.tools.verify.eager import Eager

Runner = Callable[[Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class Footprint:
    first_load_seconds: float  # With an empty cache of ours.
    later_load_seconds: float
    peak_memory_bytes: int  # Through a load and a call, above what the imports take.


def measure(path: Path, inputs: Sequence[Any], sidecar_dir: Path | None, scratch: Path) -> Footprint:
    """Of a .pte, or of a .pt2 in eager. `scratch` is an empty folder."""
    torch.save(list(inputs), data := io.BytesIO())
    (scratch / "inputs.pt").write_bytes(data.getbuffer())
    command = [sys.executable, "-P", "-m", __name__, str(path), str(sidecar_dir or path.parent), str(scratch)]
    environment = {**os.environ, "POMONA_CACHE_DIR": str(scratch / "cache")}
    runs = []
    for _ in range(2):
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise PomonaError(said or f"its process ended with status {done.returncode}")
        runs.append(json.loads((scratch / "result.json").read_bytes()))
    return Footprint(runs[0]["seconds"], runs[1]["seconds"], max(run["bytes"] for run in runs))


def eager_runner(program: torch.export.ExportedProgram) -> Runner:
    """On MPS where there is one. Copying the outputs back waits for the GPU."""
    if not torch.backends.mps.is_available():
        return Eager(program)
    eager = Eager(move_to_device_pass(program, "mps"))

    def on(device: str, values: Sequence[Any]) -> list[Any]:
        return [each.to(device) if isinstance(each, torch.Tensor) else each for each in values]

    return lambda inputs: on("cpu", eager(on("mps", inputs)))


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure starts from the parent's.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _main(path: Path, sidecar_dir: Path, scratch: Path) -> None:
    pomona.register_backends()
    if path.suffix == ".pt2":  # Its reader's imports are no part of a load.
        importlib.import_module("torch.export.pt2_archive._package")
    inputs = torch.load(scratch / "inputs.pt")
    before, start = _peak_bytes(), time.perf_counter()
    run: Runner
    if path.suffix == ".pt2":
        run = eager_runner(torch.export.load(path))
    else:
        run = functools.partial(call_flat, pomona.load(path, sidecar_dir=sidecar_dir))
    seconds = time.perf_counter() - start
    run(inputs)
    (scratch / "result.json").write_text(json.dumps({"seconds": seconds, "bytes": _peak_bytes() - before}))


if __name__ == "__main__":
    try:
        _main(*map(Path, sys.argv[1:]))
    except Exception as error:
        sys.exit(summary(error))
    os._exit(0)  # The result is written, and how a runtime's threads take the shutdown is no part of it.
