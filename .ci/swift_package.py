"""Write a self-contained Swift package: our sources, and what they need from the wheels, in its folder third_party.

Without a destination, only third_party is written, into this checkout. On a Mac it also holds MLX's frameworks.
"""

import argparse
import hashlib
import importlib.metadata
import plistlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ["runtime_bridge/native", "runtime_bridge/swift"]
PYTHON_ONLY = shutil.ignore_patterns("python", "blas.cpp")
CHECKOUT_ONLY = "\n// The published package ends here."
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"](.+?)[>"]', re.MULTILINE)
HEADER_FOLDERS = [
    ("executorch", "executorch/include"),
    ("executorch", "executorch/include/executorch/runtime/core/portable_type/c10"),  # These come from PyTorch.
    ("mlx", "mlx/include"),
    ("nlohmann-json", "nlohmann_json/include"),
]
LICENSORS = ["executorch", "torch", "mlx", "nlohmann-json"]
FRAMEWORKS = {"LibMLX": "libmlx.dylib", "LibJACCL": "libjaccl.dylib"}  # MLX links the second.
README = """# pomona for Swift

`make swift-package` writes this package from pomona's main branch, whose docs/swift.md is its manual.
The files in third_party/ come from ExecuTorch, PyTorch, MLX and nlohmann/json, under the licences in that folder.
"""


def installed(distribution: str, path: object) -> Path:
    return Path(str(importlib.metadata.distribution(distribution).locate_file(str(path))))


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def included_headers(sources: Iterable[Path]) -> dict[Path, Path]:
    """The wheels' headers that the sources include, directly or not, and for any platform, by their include path."""
    folders = [installed(*each) for each in HEADER_FOLDERS]
    found: dict[Path, Path] = {}
    waiting = list(sources)
    while waiting:
        file = waiting.pop()
        for name in INCLUDE.findall(file.read_text()):
            for folder in folders:
                for header in (folder / name, file.parent / name):
                    if header.is_relative_to(folder) and header.is_file() and header.relative_to(folder) not in found:
                        found[header.relative_to(folder)] = header
                        waiting.append(header)
    return found


def write_xcframework(name: str, folder: Path) -> None:
    """A library of MLX's wheel as a framework, which Xcode then embeds and signs by itself."""
    libraries = installed("mlx-metal", "mlx/lib")
    places = {each: f"@rpath/{each}.framework/Versions/A/{each}" for each in FRAMEWORKS}
    with tempfile.TemporaryDirectory() as scratch:
        framework = Path(scratch, f"{name}.framework")
        version = framework / "Versions" / "A"
        copy(libraries / FRAMEWORKS[name], version / name)
        changes = [part for each, file in FRAMEWORKS.items() for part in ("-change", f"@rpath/{file}", places[each])]
        run("install_name_tool", "-id", places[name], *changes, version / name)
        info = {
            "CFBundleExecutable": name,
            "CFBundleIdentifier": f"org.pomona.{name}",
            "CFBundlePackageType": "FMWK",
            "CFBundleShortVersionString": importlib.metadata.version("mlx-metal"),
            "CFBundleVersion": importlib.metadata.version("mlx-metal"),
        }
        (version / "Resources").mkdir()
        (version / "Resources" / "Info.plist").write_bytes(plistlib.dumps(info))
        if name == "LibMLX":  # MLX looks for its shaders in Resources, beside its binary.
            copy(libraries / "mlx.metallib", version / "Resources" / "mlx.metallib")
        version.with_name("Current").symlink_to("A")
        for entry in (name, "Resources"):
            (framework / entry).symlink_to(f"Versions/Current/{entry}")
        run("codesign", "--force", "--sign", "-", framework)
        shutil.rmtree(output := folder / f"{name}.xcframework", ignore_errors=True)
        run("xcodebuild", "-create-xcframework", "-framework", framework, "-output", output)


def write_third_party(package: Path, source_folders: list[str]) -> None:
    folder = package / "third_party"
    sources = [file for each in source_folders for file in (package / each).rglob("*") if file.suffix in (".h", ".cpp")]
    for name, header in included_headers(sources).items():
        copy(header, folder / "include" / name)
    for name in LICENSORS:
        files = importlib.metadata.files(name) or []
        licence = min((file for file in files if file.match("*.dist-info/licenses/LICENSE*")), key=str)
        copy(installed(name, licence), folder / "licenses" / f"{name}.txt")
    if sys.platform == "darwin":
        for name in FRAMEWORKS:
            write_xcframework(name, folder)


def write_package(package: Path) -> None:
    if package.exists():
        readme = package / "README.md"
        if any(package.iterdir()) and not (readme.is_file() and readme.read_text().startswith(README.split("\n")[0])):
            sys.exit(f"{package} is not a package that this script wrote, so it is left as it is.")
        shutil.rmtree(package)
    package.mkdir(parents=True)
    (package / "README.md").write_text(README)
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, package / folder, ignore=PYTHON_ONLY)
    (package / "Package.swift").write_text((ROOT / "Package.swift").read_text().partition(CHECKOUT_ONLY)[0])
    write_third_party(package, SOURCES)


def move_frameworks_to(url: str, package: Path) -> None:
    """The shaders are too large for git. So each framework becomes an archive beside the package, for `url`."""
    manifest = (package / "Package.swift").read_text()
    for name in FRAMEWORKS:
        local, archive = f"third_party/{name}.xcframework", package.with_name(f"{name}.xcframework.zip")
        run("ditto", "-c", "-k", "--keepParent", package / local, archive)
        shutil.rmtree(package / local)
        checksum = hashlib.sha256(archive.read_bytes()).hexdigest()
        manifest = manifest.replace(f'path: "{local}"', f'url: "{url}/{archive.name}", checksum: "{checksum}"')
    (package / "Package.swift").write_text(manifest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path, nargs="?")
    parser.add_argument("--frameworks-url", help="On a Mac: where the archives of MLX's frameworks will be published.")
    arguments = parser.parse_args()
    if not arguments.destination:
        write_third_party(ROOT, [*SOURCES, "tests/runtime_bridge/swift"])
    else:
        write_package(arguments.destination)
        if arguments.frameworks_url:
            move_frameworks_to(arguments.frameworks_url, arguments.destination)
