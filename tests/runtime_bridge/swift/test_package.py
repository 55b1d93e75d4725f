"""The Swift package, its tests and its example. `make test-swift` runs these."""

import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from coreai.runtime import SpecializationOptions

import pomona

from . import structured_cases, text_cases

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
BUILD = ROOT / "build" / "swift"
# The Swift is optimized, as in an app, since only then does a wrong lifetime show.
# With no traits, it fetches no package on Linux.
OPTIONS = ["--disable-default-traits", "--scratch-path", BUILD, "-debug-info-format", "none", "-Xswiftc", "-O"]
PROMPT = [5, 9, 2]
ON_LINUX = sys.platform == "linux"
BACKENDS = ["mlx", "coreai"] if ON_LINUX or SpecializationOptions.is_supported() else ["mlx"]
WHEELS = [importlib.metadata.distribution(name).locate_file(f"{name}/lib") for name in ("executorch", "mlx")]
LIBRARIES = {"LIBRARY_PATH": ":".join(map(str, WHEELS))} if ON_LINUX else {}
APP = """// swift-tools-version: 6.2
import PackageDescription

let products: [Target.Dependency] = ["Pomona", "PomonaMLX"].map { .product(name: $0, package: "pomona") }
let package = Package(
  name: "app", platforms: [.macOS(.v26)], dependencies: [.package(url: "URL", branch: "swiftpm", traits: [])],
  targets: [.executableTarget(name: "app", dependencies: products)])
"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("swift"), reason="needs Swift")]
on_a_mac = pytest.mark.skipif(ON_LINUX, reason="needs Xcode")


@pytest.fixture(scope="module")
def built():
    subprocess.run([sys.executable, ROOT / ".ci/swift_package.py"], check=True)
    subprocess.run(["swift", "build", "--build-tests", *OPTIONS], cwd=ROOT, env=os.environ | LIBRARIES, check=True)


@pytest.fixture(scope="module")
def cases(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("cases")
    runpy.run_path(str(HERE / "cases.py"))["write"](folder, BACKENDS, not pytestconfig.getoption("--virtual-gpu"))
    text_cases.write(folder, BACKENDS)
    structured_cases.write(folder, BACKENDS)
    return folder


@pytest.fixture
def variables(built, cases, tmp_path):
    (tmp_path / "specialized").mkdir()
    stand_in = {"STAND_IN_PYTHON": sys.executable, "STAND_IN_SPECIALIZED": tmp_path / "specialized"}
    return {**os.environ, **LIBRARIES, **stand_in, "POMONA_SWIFT_CASES": cases, "POMONA_CACHE_DIR": tmp_path}


def generated(path, variables, prompt=PROMPT, program=BUILD / "debug" / "generate"):
    command = [program, path, "8", *map(str, prompt)]
    return [int(token) for token in subprocess.check_output(command, env=variables, timeout=300).split()]


def test_the_packages_own_tests_pass(variables):
    command = ["swift", "test", "--skip-build", "--disable-xctest", *OPTIONS]
    subprocess.run(command, cwd=ROOT, env=variables, check=True, timeout=900)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_example_gives_the_tokens_that_python_gives(cases, variables, backend):
    fresh, stored = list(cases.glob(f"language_{backend}*.pte")), list(cases.glob(f"formats/{backend}_*_language.pte"))
    assert fresh and stored
    for path in fresh + stored:
        prompt = PROMPT * 25 if path in fresh else PROMPT  # The long one takes a call of each length.
        expected = pomona.generate(pomona.load(path), prompt, max_tokens=8, temperature=0).tokens
        assert len(expected) > 2
        assert generated(path, variables, prompt) == expected


def test_an_app_adds_the_published_package_by_its_url_and_needs_no_python(cases, tmp_path):
    package, app, tools = tmp_path / "pomona", tmp_path / "An app", tmp_path / "bin"
    subprocess.run([sys.executable, ROOT / ".ci/swift_package.py", package], check=True)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-b", "swiftpm"], ["add", "--all"], [*author, "commit", "-m", "Publish"]):
        subprocess.run(["git", *command], cwd=package, check=True, capture_output=True)
    shutil.copytree(ROOT / "examples/swift/Generate", app / "Sources" / "app")
    (app / "Package.swift").write_text(APP.replace("URL", package.as_uri()))
    tools.mkdir()
    for name in filter(shutil.which, ["swift", "git", "sh", "ld", "ld.gold", "xcrun"]):
        (tools / name).symlink_to(shutil.which(name))
    variables = {"PATH": str(tools), "HOME": str(tmp_path), **LIBRARIES}
    variables |= {name: os.environ[name] for name in ("CC", "DEVELOPER_DIR") if name in os.environ}
    subprocess.run(["swift", "build", "-debug-info-format", "none"], cwd=app, env=variables, check=True)

    program, path = app / ".build/debug/app", cases / "chat_mlx.pte"
    expected = pomona.generate(pomona.load(path), PROMPT, max_tokens=8, temperature=0).tokens
    assert generated(path, {"PATH": str(tools)}, program=program) == expected
    linked = subprocess.check_output([*(["ldd"] if ON_LINUX else ["otool", "-L"]), program])
    assert b"libmlx" in linked.lower()
    assert b"libpython" not in linked
    assert b"libtorch" not in linked


def test_the_driver_is_compiled_and_its_classes_store_no_struct_of_core_ai(built):
    """A class that does has a function that completes its layout at run time, and that crashes an older OS."""
    symbols = subprocess.check_output(["nm", BUILD / "debug" / "generate"], text=True)
    classes = set(re.findall(r"\$s12CoreAIDriver\d+([A-Za-z]+)CMn$", symbols, re.MULTILINE))
    if "LoadedModel" not in classes and not ON_LINUX and "CI" not in os.environ:
        pytest.skip("needs the SDK of OS 27")
    assert classes >= {"LoadedModel", "Function", "State"}, "The Core AI driver was not compiled."
    assert set(re.findall(r"\$s12CoreAIDriver\d+([A-Za-z]+)CMr$", symbols, re.MULTILINE)) <= {"Box"}


@pytest.mark.skipif(not ON_LINUX, reason="looks into the stand-in")
def test_a_model_is_specialized_once_and_stored_once_and_again_after_a_purge(cases, variables, tmp_path):
    def run():
        tokens = generated(cases / "language_coreai.pte", variables)
        assert not list(tmp_path.glob("coreai/**/*.aimodel"))
        assert len(list(tmp_path.glob("bookmarks/*/*"))) == 1
        (specialized,) = (tmp_path / "specialized").iterdir()
        return tokens, specialized

    tokens, specialized = run()
    assert specialized.name.startswith("gpu dynamic")
    assert run() == (tokens, specialized)
    shutil.rmtree(specialized)
    assert run()[0] == tokens


@pytest.mark.skipif(not ON_LINUX, reason="looks into the stand-in")
def test_the_system_forgets_the_least_recently_used_model_when_the_cache_is_full(cases, variables, tmp_path):
    def specialized_after(name, **limit):
        generated(cases / f"{name}.pte", variables | limit)
        return set((tmp_path / "specialized").iterdir())

    first = specialized_after("language_coreai")
    both = specialized_after("language_coreai_phone")
    last = specialized_after("chat_coreai", POMONA_CACHE_SIZE="1")
    assert first < both and len(last) == 1 and not last & both


@on_a_mac
def test_the_stand_in_declares_what_the_sdk_does():
    sdk = Path(subprocess.check_output(["xcrun", "--show-sdk-path"], text=True).strip())
    files = list(sdk.glob("System/Library/SubFrameworks/CoreAI*.framework/Modules/*/*.swiftinterface"))
    if not files:
        pytest.skip("needs the SDK of OS 27")
    assert runpy.run_path(str(HERE / "interface.py"))["differences"](files) == []


@on_a_mac
def test_xcode_builds_the_package_for_an_iphone(built):
    command = ["xcodebuild", "build", "-quiet", "-scheme", "Pomona", "-destination", "generic/platform=iOS"]
    subprocess.run([*command, "-derivedDataPath", ROOT / "build" / "xcode"], cwd=ROOT, check=True)
