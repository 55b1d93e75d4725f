import gc
import logging
import os
import re
import sys
import zlib

import harness
import metal
import pytest
import torch

import pomona

pomona.register_backends()  # Before anything imports mlx, so that it gets the tuned BLAS.
# On macOS 27 each dynamic model would be compiled, in some tests by the stand-in for xcrun.
os.environ["POMONA_COMPILE_ON_LOAD"] = "0"


def pytest_addoption(parser):
    parser.addoption(
        "--mlx-path",
        choices=["mixed", "other", "metal", "linux"],
        default="mixed",
        help="The Metal code path, or our Linux kernels. `mixed` gives those a quarter of the tests with no state, and "
        "`other` gives each test the path that `mixed` does not.",
    )
    parser.addoption("--entry-point", choices=harness.ENTRY_POINTS, default="lower", help="How harness.lower lowers.")
    parser.addoption("--virtual-gpu", action="store_true", help="Skip a test when Metal lacks its bfloat16 kernel.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception as error:
        if item.config.getoption("--virtual-gpu") and re.search(r"(?s)\[metal::Device] Unable to.*bfloat", str(error)):
            pytest.skip("a virtual GPU has no bfloat16")
        raise


@pytest.fixture(autouse=True)
def entry_point(request, monkeypatch):
    """A test that is marked with `harness.every_entry_point` runs once for each."""
    monkeypatch.setattr(harness, "entry_point", getattr(request, "param", request.config.getoption("--entry-point")))


@pytest.fixture(autouse=True)
def mlx_path(request, monkeypatch):
    """Whatever the choice, harness.check also runs a model with dynamic shapes or state on the Metal code path."""
    choice, name = request.config.getoption("--mlx-path"), request.node.nodeid
    by_default = bool(re.search("state|thread|fork|dynamic|test_model", name)) or zlib.crc32(name.encode()) % 4 < 3
    on_metal = {"mixed": by_default, "other": not by_default, "metal": True, "linux": False}[choice]
    monkeypatch.setenv(metal.SWITCH, str(int(on_metal)))
    with metal.watched():
        yield


@pytest.fixture
def on_metal_path(mlx_path, monkeypatch):
    monkeypatch.setenv(metal.SWITCH, "1")


@pytest.fixture(params=[False, True], ids=["cpu", "like_metal"])
def like_metal(request, mlx_path, monkeypatch):
    """Runs a test on our Linux kernels, and on the Metal code path."""
    monkeypatch.setenv(metal.SWITCH, str(int(request.param)))
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POMONA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        if sys.platform == "linux" and "PYTEST_XDIST_WORKER" in os.environ:  # A run of many tests.
            for name, value in metal.quick_compiler(tmp_path_factory.mktemp("kernels")).items():
                patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True, scope="module")
def cheap_exports():
    gc.freeze()  # Otherwise each full collection walks all that torch and transformers have imported.
    with pytest.MonkeyPatch.context() as patch:
        # pytest gives a logger that does not propagate a handler, and then torch prints every graph to this one.
        trace = logging.getLogger("torch.__trace")
        patch.setattr(trace, "propagate", True)
        patch.setattr(trace, "handlers", [])
        yield
    gc.unfreeze()
