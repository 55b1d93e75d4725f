"""Spare a model with dynamic shapes the seconds that the system takes to specialize it for each new one.

Swift asks for that with `expectFrequentReshapes`. Apple's Python bindings cannot, but its compiler can.
"""

import functools
import logging
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pomona.compile_specs.options import AOTCompileConfig, deployment_version
from pomona.errors import PomonaError
from pomona.runtime_bridge import cache
from pomona.runtime_bridge.coreai import compiler

Loaded = TypeVar("Loaded")

SWITCH = "POMONA_COMPILE_ON_LOAD"
_ASK_ARCHITECTURE = "import CoreAI; if #available(macOS 27, *) { print(AIModel.deviceArchitectureName) }"
_ASKING_SECONDS = 60

logger = logging.getLogger("pomona")


def load_compiled(portable: Path, compute: str, load: Callable[[Path], Loaded]) -> tuple[Loaded, cache.Entry] | None:
    """What `load` makes of this Mac's bundle of the asset, and the entry that holds it. None if there is no bundle."""
    if os.environ.get(SWITCH) == "0":
        return None
    try:
        architectures = _architectures(compiler.find_xcrun())
        config = AOTCompileConfig(preferred_compute=compute, architectures=architectures, expect_frequent_reshapes=True)
        entry, bundles = compiler.compile_cached(portable, portable.name, config, deployment_version(None))
    except compiler.CompileInterrupted:
        raise KeyboardInterrupt from None
    except PomonaError as error:
        logger.debug("%s was not compiled: %s", portable.name, error)
        _warn_once("Xcode's compiler is missing or failed")
        return None
    for path in bundles:
        try:
            return load(path.resolve()), entry
        except Exception as error:  # Core AI has no error type of its own.
            logger.debug("%s does not load: %s", path.name, error)
    _warn_once("the bundle that Xcode compiled does not load")
    return None


@functools.cache
def _architectures(xcrun: str) -> list[str] | None:
    """This Mac's, which only Swift can ask for. With None, the compiler builds all, and each is tried."""
    try:
        command = [xcrun, "swift", "-e", _ASK_ARCHITECTURE]
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ASKING_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    name = answer.stdout.decode(errors="replace").strip()
    return [name] if name.isalnum() and not answer.returncode else None


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning(
        "Core AI will specialize this model again for each new input shape, which can take seconds each time, because "
        "%s. To avoid that, install Xcode 27 and run `xcodebuild -downloadComponent MetalToolchain`, load a file that "
        "was exported with --aot, or use the MLX backend. Swift apps are not affected.",
        reason,
    )
