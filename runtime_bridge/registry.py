"""Load the native module, after the libraries that it links against, and register its backends."""

import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import logging
import sys
from pathlib import Path
from types import ModuleType

from pomona.errors import PomonaError

# Their C++ ABI changes between patch releases. pyproject.toml pins the same versions.
LINKED_VERSIONS = {"executorch": "1.6.0", "mlx": "0.32.5"}


def _installed(distribution: str, path: str) -> str:
    return str(importlib.metadata.distribution(distribution).locate_file(path))


def _load_tuned_blas() -> None:
    """Put OpenBLAS ahead of the reference BLAS in MLX's Linux wheel, which is some 50 times slower."""
    if "mlx.core" in sys.modules:
        logging.getLogger("pomona").warning(
            "mlx was imported before pomona.register_backends(), so it keeps its slow reference BLAS."
        )
    ctypes.CDLL(_installed("scipy-openblas32", "scipy_openblas32/lib/libscipy_openblas.so"), ctypes.RTLD_GLOBAL)
    module = importlib.util.find_spec("pomona.runtime_bridge._native")
    assert module and module.origin
    ctypes.CDLL(str(Path(module.origin).with_name("libpomona_blas.so")), ctypes.RTLD_GLOBAL)


@functools.cache
def native() -> ModuleType:
    """The native module, with both backends registered."""
    for name, linked in LINKED_VERSIONS.items():
        found = importlib.metadata.version(name)
        if found.partition("+")[0] != linked:
            raise PomonaError(f"pomona was built against {name} {linked}, but {found} is installed. Install {linked}.")
    importlib.import_module("executorch.runtime")  # The runtime that we register with, and the portable kernels.
    if sys.platform == "linux":
        _load_tuned_blas()
    importlib.import_module("mlx.core")
    module = importlib.import_module("pomona.runtime_bridge._native")
    module.register_backends()
    return module


def register_backends() -> None:
    """Add PomonaCoreAI and PomonaMLX to ExecuTorch's runtime. Later calls do nothing."""
    native()
