"""Runs the Metal code path on a CPU, and reads its calls for what Metal would refuse and what they would cost."""

import contextlib
import importlib.metadata
import json
import os
import shlex
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from unittest import mock

from pomona.runtime_bridge.registry import native

SWITCH = "POMONA_MLX_LIKE_METAL"

_LISTED = json.loads((Path(__file__).parent / "backends/mlx/metal_kernels.json").read_text())
_KERNELS = {primitive: set(dtypes.split()) for primitive, dtypes in _LISTED.items()}
_ANY = _KERNELS["AsType"]
# These only set strides, or else copy.
_VIEWS = {
    "Broadcast",
    "Contiguous",
    "ExpandDims",
    "Flatten",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unflatten",
    "View",
}
_KERNELS |= dict.fromkeys(_VIEWS, _ANY)
# These are compiled when they first run, so the wheel's library does not name them. Metal has no 64-bit atomics.
_KERNELS |= dict.fromkeys(["Gather", "GatherAxis", "Compiled"], _ANY)
_SCATTERS = [f"Scatter{how}" for how in ("", " Sum", " Prod", " Max", " Min", "Axis")]
_KERNELS |= dict.fromkeys(_SCATTERS, _ANY - {"int64", "uint64", "complex64"})
# A kernel is named for the dtype of its first input, but for these.
_BY_RESULT = {"Arange", "Quantize", "Select"}


def _primitive(operation):
    """A few names go on with what the primitive does."""
    return next((name for name in ("Compiled", "View") if operation.name.startswith(name)), operation.name)


def _has_kernel(operation):
    name = _primitive(operation)
    dtype = operation.result if name in _BY_RESULT else operation.inputs[0]
    return dtype in _KERNELS.get(name, ()) and {operation.result, *operation.inputs} <= _ANY


class Calls:
    """What the device was asked to do since the last reading."""

    def __init__(self):
        record = native().recording.take()
        self.evaluations, self.traces, self.drains = record.evaluations, record.traces, record.drains
        batches = [[each for each in evaluation.operations if each.on_device] for evaluation in self.evaluations]
        operations = [each for batch in batches for each in batch]
        awaited = [each.is_awaited for each, batch in zip(self.evaluations, batches, strict=True) if batch]
        self.waits, self.early_starts = awaited.count(True), awaited.count(False)
        self.kernels = Counter(name for name in map(_primitive, operations) if name not in _VIEWS)
        self.on_host = Counter(each.name for one in self.evaluations for each in one.operations if not each.on_device)
        refused = {(each.name, *each.inputs) for each in (*operations, *record.fused) if not _has_kernel(each)}
        assert not refused, f"Metal has no kernel for {sorted(refused)}"


def read(function, *arguments):
    """The calls that one use of a model makes."""
    Calls()
    function(*arguments)
    return Calls()


def code_path(like_metal):
    """Models that are loaded in this context run the Metal code path, or our Linux kernels. A Mac always has Metal."""
    return mock.patch.dict(os.environ, {SWITCH: str(int(like_metal))})


def quick_compiler(folder):
    """The environment in which MLX compiles its CPU kernels in `folder`, with their one header compiled beforehand.

    That header is most of each kernel's second. And MLX's cache of kernels is not safe to share between processes.
    """
    include, header = (
        importlib.metadata.distribution("mlx").locate_file("mlx/include"),
        "mlx/backend/cpu/compiled_preamble.h",
    )
    compiler, compiled, wrapper = shutil.which("g++"), folder / f"{header}.gch", folder / "g++"
    compiled.parent.mkdir(parents=True)
    flags = ["-std=c++17", "-O3", "-Wall", "-fPIC", "-I", include]
    subprocess.run([compiler, *flags, "-x", "c++-header", include / header, "-o", compiled], check=True)
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([compiler, "-I", str(folder)])} "$@"\n')
    wrapper.chmod(0o700)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "TMPDIR": str(folder)}


@contextlib.contextmanager
def watched():
    """Fails if anything goes to the device that Metal has no kernel for."""
    native().recording.start()
    try:
        yield
        Calls()
    finally:
        native().recording.stop()
