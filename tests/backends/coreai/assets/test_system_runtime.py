"""How a load treats the runtime of macOS 27. coreai-core's own runtime does the work, and is told to pass for it."""

import gc
import logging
import os
import shutil

import pytest
import torch
from coreai.runtime import SpecializationOptions
from coreai_samples import FORMATS, sample_model
from harness import assert_same

import pomona
from pomona.backends.coreai import compile_pte
from pomona.compile_specs.coreai_pte import read_manifests
from pomona.runtime_bridge.coreai import driver, reshapes

pytestmark = pytest.mark.skipif(SpecializationOptions.is_supported(), reason="It would not load a stand-in bundle.")

IDS = torch.tensor([4, 0])
DYNAMIC, STATIC = FORMATS / "coreai_v3.pte", FORMATS / "coreai_v3_sidecar.pte"


@pytest.fixture
def loads(monkeypatch, xcrun):
    """The path and the options of each load. A bundle is declined unless the options are the default ones."""
    seen, load = [], driver._load

    async def watched(path, is_bundle, options):
        seen.append((path, options))
        if is_bundle and options != "default":
            raise RuntimeError("Failed to specialize.")
        return await load(path, is_bundle, None)

    gc.collect()  # So that no earlier test's model is still loaded.
    reshapes._warn_once.cache_clear()
    monkeypatch.delenv(reshapes.SWITCH, raising=False)
    monkeypatch.setattr(driver, "is_system", lambda: True)
    monkeypatch.setattr(driver, "_options", str)
    monkeypatch.setattr(driver, "_load", watched)
    return seen


def run(path, **options):
    model = pomona.load(path, **options)
    assert_same(model(IDS), sample_model()(IDS))
    assets = model.assets
    del model
    gc.collect()
    return assets


@pytest.mark.parametrize(("mood", "asked"), [("", ["h13g"]), ("no swift", None)])
def test_a_dynamic_model_is_compiled_once_for_frequent_reshapes(loads, xcrun, monkeypatch, caplog, mood, asked):
    monkeypatch.setenv("STAND_IN_XCRUN", mood)
    run(DYNAMIC)
    run(DYNAMIC)
    run(STATIC)
    (told,) = xcrun()
    assert (told["expect_frequent_reshapes"], told["preferred_compute"], told["architecture"]) == (True, "gpu", asked)
    assert [path.suffix for path, _ in loads] == [".aimodelc"] * 4 + [".aimodel"]
    assert caplog.text == ""


def test_without_the_compiler_one_warning_says_what_to_do(loads, monkeypatch, caplog):
    monkeypatch.setenv("STAND_IN_XCRUN", "no toolchain")
    run(DYNAMIC)
    run(DYNAMIC)
    (warning,) = [each for each in caplog.records if each.levelno == logging.WARNING]
    assert "for each new input shape" in warning.message and "MetalToolchain" in warning.message


def test_compiling_on_load_can_be_switched_off(loads, xcrun, monkeypatch):
    monkeypatch.setenv(reshapes.SWITCH, "0")
    run(DYNAMIC)
    assert (xcrun(), [path.suffix for path, _ in loads]) == ([], [".aimodel"])


def test_a_bundle_is_tried_again_with_default_options(loads, tmp_path):
    compile_pte(DYNAMIC, pomona.AOTCompileConfig(architectures=["h13g"]), tmp_path / "model.pte")
    assert run(tmp_path / "model.pte") == ["h13g"]
    assert [options for _, options in loads] == ["gpu", "default"]


@pytest.mark.parametrize("linked", ["folder", "files"])
def test_core_ai_is_given_no_symbolic_link(loads, tmp_path, linked):
    name = read_manifests(STATIC)["forward"][0].assets[0].name
    if linked == "folder":
        (tmp_path / "sidecars").symlink_to(FORMATS)
    else:  # As in Hugging Face's cache.
        shutil.copytree(FORMATS / name, tmp_path / "sidecars" / name, copy_function=os.symlink)
    run(STATIC, sidecar_dir=tmp_path / "sidecars")
    ((path, _),) = loads
    assert all(each == each.resolve() for each in (path, *path.iterdir()))
    assert (path == FORMATS.resolve() / name) == (linked == "folder")
