"""Check from any machine that pomona installs on a Mac: its dependencies resolve, and its C++ compiles and links."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "mac"
WHEELS = BUILD / "wheels"
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
MAC, LINUX = "aarch64-apple-darwin", "x86_64-manylinux_2_35"
PURE_SOURCES = "antlr4-python3-runtime,docopt"  # They have no wheel, and need no compiler.


def run(module: str, *arguments: object, **variables: str) -> None:
    environment = {**os.environ, "MACOSX_DEPLOYMENT_TARGET": "26.0", **variables}
    if subprocess.run([sys.executable, "-m", module, *map(str, arguments)], cwd=ROOT, env=environment).returncode:
        sys.exit(f"check-mac: {module} {arguments[0]} failed.")


def uv_pip(command: str, platform: str, *arguments: object) -> None:
    wheels_only = "--only-binary", ":all:", "--no-binary", PURE_SOURCES
    run("uv", "pip", command, "-q", "--python", sys.executable, "--python-platform", platform, *wheels_only, *arguments)


def resolve() -> None:
    claimed = SpecifierSet(SETTINGS["project"]["requires-python"])
    for version in claimed.filter(f"3.{minor}" for minor in range(100)):
        for platform in (MAC, LINUX):
            uv_pip("compile", platform, "--python-version", version, "--all-extras", "pyproject.toml")
        print(f"Python {version}: the dependencies resolve for macOS and Linux.", flush=True)


def unpack_wheels() -> None:
    """Those that the build requires, and the one that holds MLX's library."""
    pins = {each.name: each.specifier for each in map(Requirement, SETTINGS["build-system"]["requires"])}
    pins["mlx-metal"] = pins["mlx"]
    uv_pip("install", MAC, "--target", WHEELS, "--no-deps", *(f"{name}{pin}" for name, pin in pins.items()))


def python_headers() -> Path:
    """This Python's. Debian's pyconfig.h only picks the real one by the target, and knows no Mac."""
    own = Path(sysconfig.get_path("include"))
    folder = shutil.copytree(own, BUILD / "python", dirs_exist_ok=True)
    for real in own.parent.glob(f"{sysconfig.get_config_var('MULTIARCH')}/{own.name}/pyconfig.h"):
        shutil.copy2(real, folder)
    return folder


def build() -> None:
    variables = {
        "ZIG": importlib.metadata.distribution("ziglang").locate_file("ziglang/zig"),
        "Python_EXECUTABLE": sys.executable,
        "Python_INCLUDE_DIR": python_headers(),
    }
    options = [f"-D{name}={value}" for name, value in variables.items()]
    options += ["--toolchain", str(ROOT / ".ci/mac.cmake"), "--log-level=WARNING"]
    # CMakeLists.txt asks Python where the wheels are, and so finds the Mac's.
    run("cmake", "-S", ROOT, "-B", BUILD / "cmake", *options, PYTHONPATH=str(WHEELS))
    run("cmake", "--build", BUILD / "cmake", "--parallel", os.cpu_count(), PYTHONPATH=str(WHEELS))
    print("The C++ compiles and links for arm64 macOS, and only Python's symbols are left to the process.")


if __name__ == "__main__":
    resolve()
    unpack_wheels()
    subprocess.run([sys.executable, ROOT / "tests/backends/mlx/metal_kernels.py", WHEELS], check=True)
    build()
