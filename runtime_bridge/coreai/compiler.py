"""Run Apple's ahead-of-time compiler, `coreai-build`, and cache the bundles."""

import hashlib
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pomona.compile_specs import coreai_assets
from pomona.compile_specs.coreai_manifest import Asset
from pomona.compile_specs.options import AOTCompileConfig
from pomona.errors import PomonaError
from pomona.runtime_bridge import cache

PROGRESS_SECONDS = 10.0
_TAIL_BYTES = 2000
_NO_TOOLCHAIN = re.compile(rb"metal ?toolchain|unable to find utility", re.IGNORECASE)
_INDEX = "names"  # In a cache entry: the content names of its bundles, which show whether they are intact.


class CompileInterrupted(PomonaError, KeyboardInterrupt):
    """Ctrl-C during a compile."""


def find_xcrun() -> str:
    found = shutil.which("xcrun")
    if found is None:
        raise PomonaError(
            "Compiling ahead of time needs Xcode's xcrun, which is not on PATH. Lower without aot_compile_config, "
            "and add the bundles on a Mac with `pomona compile`, or pomona.backends.coreai.compile_pte."
        )
    return str(Path(found).absolute())


def compile_cached(
    portable: Path, content_name: str, config: AOTCompileConfig, version: str
) -> tuple[cache.Entry, dict[Path, Asset]]:
    """The bundles of the asset at `portable`, and the entry of the cache that keeps them while it lives."""
    xcrun, flags = find_xcrun(), _flags(config, version)
    name = hashlib.sha256(repr((content_name, flags, _compiler_identity(xcrun))).encode()).hexdigest()[:32] + ".bundles"
    found: dict[Path, Asset] = {}

    def is_intact(folder: Path) -> bool:
        found.clear()
        found.update(_described(folder, config))
        return (folder / _INDEX).is_file() and (folder / _INDEX).read_bytes() == _listing(found)

    def fill(folder: Path) -> None:
        _compile([xcrun, "coreai-build", "compile", portable.name, "--output", str(folder), *flags], portable, folder)
        found.clear()
        found.update(_described(folder, config))
        _require_architectures(config, [each.kind for each in found.values()])
        (folder / _INDEX).write_bytes(_listing(found))

    entry = cache.obtain(name, fill, is_intact)
    return entry, {entry.path / path.name: each for path, each in found.items()}


def _flags(config: AOTCompileConfig, version: str) -> list[str]:
    flags = ["--platform", str(config.platform), "--min-deployment-version", version]
    flags += ["--preferred-compute", str(config.preferred_compute)]
    flags += [word for name in config.architectures or () for word in ("--architecture", name)]
    return [*flags, "--expect-frequent-reshapes"] if config.expect_frequent_reshapes else flags


def _compiler_identity(xcrun: str) -> list[object]:
    """What changes when the compiler does: its own answer about its version, and the file that xcrun runs."""
    try:
        version, tool = (
            subprocess.run([xcrun, *words], stdin=subprocess.DEVNULL, capture_output=True, check=False)
            for words in (["coreai-build", "--version"], ["--find", "coreai-build"])
        )
    except OSError as error:
        raise PomonaError(f"{xcrun} cannot be run: {error.strerror}.") from error
    files = [Path(xcrun), Path(tool.stdout.decode(errors="replace").strip()[:1000])]
    stamps = [(each.stat().st_size, each.stat().st_mtime_ns) for each in files if each.is_file()]
    return [version.stdout, version.stderr, stamps]


def _compile(command: list[str], portable: Path, output: Path) -> None:
    with tempfile.TemporaryFile() as log:  # Not a pipe, which the compiler's output would fill.
        process = subprocess.Popen(command, cwd=portable.parent, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            _wait(process, output)
        except KeyboardInterrupt:
            raise CompileInterrupted("The ahead-of-time compile was interrupted. Nothing was written.") from None
        finally:
            process.kill()
            process.wait()
        log.seek(max(log.seek(0, 2) - _TAIL_BYTES, 0))
        tail = log.read()
    said = tail.decode(errors="replace").strip()
    if process.returncode < 0:
        raise PomonaError(
            f"coreai-build was interrupted by {signal.Signals(-process.returncode).name}.\n{said}".strip()
        )
    if process.returncode and _NO_TOOLCHAIN.search(tail):
        raise PomonaError(
            "coreai-build needs the Metal toolchain of Xcode 27 or later. Install it with "
            f"`xcodebuild -downloadComponent MetalToolchain`.\n{said}"
        )
    if process.returncode:
        raise PomonaError(f"coreai-build failed with exit status {process.returncode}. Its output ends:\n{said}")


def _wait(process: subprocess.Popen[bytes], output: Path) -> None:
    start = time.monotonic()
    while True:
        try:
            process.wait(PROGRESS_SECONDS)
            return
        except subprocess.TimeoutExpired:
            begun = len(list(output.glob("*.aimodelc")))
            print(f"Compiling for Core AI: {time.monotonic() - start:.0f} s, {begun} bundle(s) so far", file=sys.stderr)


def _described(folder: Path, config: AOTCompileConfig) -> dict[Path, Asset]:
    """The bundles in `folder`, which the compiler calls <stem>.<architecture>.aimodelc."""
    details = {"platform": str(config.platform), "preferred_compute": str(config.preferred_compute)}
    named = {path: re.fullmatch(r".+\.(\w+)\.aimodelc", path.name, re.ASCII) for path in sorted(folder.iterdir())}
    found = {path: coreai_assets.describe(path, match[1], **details) for path, match in named.items() if match}
    return {path: asset for path, asset in found.items() if asset.files}


def _listing(found: dict[Path, Asset]) -> bytes:
    return " ".join(asset.name for asset in found.values()).encode()


def _require_architectures(config: AOTCompileConfig, made: list[str]) -> None:
    missing = [name for name in config.architectures or () if name not in made]
    if missing or not made:
        raise PomonaError(
            f"coreai-build wrote no bundle for the architecture {', '.join(missing) or 'of any machine'} on "
            f"{config.platform}. It wrote: {', '.join(made) or 'nothing'}. With architectures=None it builds all."
        )
