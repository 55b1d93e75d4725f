"""Imports XLA HLO, StableHLO and JAX functions as ExportedPrograms. Nothing heavy loads until one is imported."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pomona.errors import PomonaError
from pomona.frontends.hlo.registry import CustomCall, register_custom_call
from pomona.frontends.locations import HLO_SUFFIXES as SUFFIXES

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from pomona.frontends.hlo.program import Module

__all__ = ["SUFFIXES", "CustomCall", "import_hlo", "import_jax", "register_custom_call"]

# The usual endings of the four forms. `import_hlo` itself goes by a file's content.


def import_hlo(path: str | os.PathLike[str], *, rank: int | None = None) -> ExportedProgram:
    """Import an HloModuleProto, HLO text, or StableHLO as text or bytecode.

    `rank` is the replica that will run the program. It picks the replica group of each all-reduce.
    """
    _require_jax()
    from pomona.frontends.hlo.forms import read_file

    try:
        return _translate(read_file(Path(path)), rank)
    except PomonaError as error:
        raise PomonaError(f"{path}: {error}") from error.__cause__


def import_jax(function: Callable[..., Any], *examples: Any) -> ExportedProgram:
    """Import a JAX function for the shapes and types of the examples: JAX, NumPy or PyTorch arrays, or trees of them.

    The program takes the examples' leaves, and returns the result's leaves, in the order of `jax.tree.leaves`.
    """
    _require_jax()
    from pomona.frontends.hlo.tracing import as_inputs, trace

    try:
        program = _translate(trace(function, examples), None)
    except PomonaError as error:
        raise PomonaError(f"{getattr(function, '__name__', 'the function')}: {error}") from error.__cause__
    if program.example_inputs:
        program.example_inputs = as_inputs(examples, program.example_inputs[0]), {}
    return program


def _require_jax() -> None:
    if not all(map(importlib.util.find_spec, ["jax", "jaxlib"])):
        raise PomonaError("Importing HLO, StableHLO or JAX needs the hlo extra: pip install 'pomona[hlo]'")


def _translate(module: Module, rank: int | None) -> ExportedProgram:
    from pomona.frontends.hlo import ops  # noqa: F401  (fills the table of lowerings)
    from pomona.frontends.hlo.translator import Translator

    return Translator(module, rank).translate()
