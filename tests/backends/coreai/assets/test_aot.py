"""Compiling ahead of time, with a stand-in for xcrun, and with the real one where it exists."""

import shutil
import signal
import subprocess
import tempfile

import pytest
import torch
from coreai_samples import lower_sample, manifests, sample_model
from harness import Function, assert_same, export, lower

import pomona
from pomona import AOTCompileConfig, PomonaError
from pomona.backends.coreai import compile_pte
from pomona.compile_specs.coreai_pte import extract_assets, read_manifests
from pomona.runtime_bridge import cache
from pomona.runtime_bridge.coreai import compiler

IDS = torch.tensor([4, 0])
OTHER_MAC = AOTCompileConfig(architectures=["h16c"])


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def kinds(manifest):
    return [asset.kind for asset in manifest.assets]


def loads_as(path):
    model = pomona.load(path)
    assert_same(model(IDS), sample_model()(IDS))
    return model.assets


@pytest.fixture(scope="module")
def portable():
    return lower_sample().program


@pytest.fixture
def saved(portable, tmp_path):
    pomona.save(portable, tmp_path / "model.pte")
    return tmp_path / "model.pte"


@pytest.mark.parametrize("uses_sidecar", [False, True])
def test_the_bundle_of_this_machine_runs(xcrun, tmp_path, uses_sidecar):
    config = AOTCompileConfig("macos", "GPU", expect_frequent_reshapes=True)
    with pomona.coreai_sidecar_dir(tmp_path):
        lowered = lower_sample(aot_compile_config=config, min_deployment_version=28, uses_sidecar=uses_sidecar)
    pomona.save(lowered.program, tmp_path / "model.pte")
    assert kinds(manifests(lowered)[0]) == ["h13g", "h16c", "portable"]
    assert len(list(tmp_path.iterdir())) == 1 + 3 * uses_sidecar
    assert loads_as(tmp_path / "model.pte") == ["h13g"]
    wanted = {"platform": "macOS", "preferred_compute": "gpu", "min_deployment_version": "28.0"}
    assert xcrun()[0].items() >= {**wanted, "expect_frequent_reshapes": True, "architecture": None}.items()


def test_the_portable_asset_serves_when_no_bundle_loads(xcrun, saved, caplog):
    compile_pte(saved, OTHER_MAC)
    assert loads_as(saved) == ["portable"]
    assert "no bundle loads here (h16c)" in caplog.text


def test_the_compiler_is_told_what_the_model_is_shaped_for(xcrun, saved):
    compile_pte(saved, OTHER_MAC)
    lower_sample(aot_compile_config=OTHER_MAC, compute="neural-engine", input_enumerations=[{0: [2]}])
    told = [(each["preferred_compute"], each["expect_frequent_reshapes"]) for each in xcrun()]
    assert told == [("none", True), ("neural-engine", False)]
    preferring = AOTCompileConfig(preferred_compute="neural-engine")
    assert pomona.CoreAIPartitioner(aot_compile_config=preferring).compute == "neural-engine"


def test_with_nothing_that_loads_the_error_lists_what_the_file_holds(xcrun, saved):
    compile_pte(saved, AOTCompileConfig("iOS"))
    compile_pte(saved, AOTCompileConfig(architectures=["h16c"], keep_portable=False))
    with pytest.raises(PomonaError, match=r"(?s)holds:.*h16c.*h18p: it is for iOS.*keep_portable"):
        pomona.load(saved)
    with pytest.raises(PomonaError, match="no asset left to compile"):
        compile_pte(saved, OTHER_MAC)


def test_a_saved_file_compiles_to_what_lowering_would_have_made(xcrun, saved, tmp_path):
    before = saved.read_bytes()
    compile_pte(saved, OTHER_MAC, tmp_path / "compiled.pte")
    assert saved.read_bytes() == before
    assert read_manifests(tmp_path / "compiled.pte") == {
        "forward": manifests(lower_sample(aot_compile_config=OTHER_MAC))
    }
    assert [path.suffix for path in extract_assets(tmp_path / "compiled.pte", tmp_path)] == [".aimodelc", ".aimodel"]


def test_compiling_refuses_a_damaged_file_and_writes_a_checksum(xcrun, saved):
    def damage():
        data = bytearray(saved.read_bytes())
        data[data.index(b"forward")] ^= 1
        saved.with_name("damaged.pte").write_bytes(data)
        return saved.with_name("damaged.pte")

    with pytest.raises(PomonaError, match="do not match their checksum"):
        compile_pte(damage(), OTHER_MAC)
    compile_pte(saved, OTHER_MAC)
    with pytest.raises(PomonaError, match="do not match their checksum"):
        pomona.load(damage())


def test_compiling_drops_every_piece_of_an_asset_that_it_replaces(xcrun, tmp_path):
    table, path = torch.nn.Embedding(9000, 1024), tmp_path / "model.pte"
    pomona.save(lower("coreai", export(table, [IDS])).program, path)
    (bundle,) = compile_pte(path, AOTCompileConfig(architectures=["h13g"], keep_portable=False))
    assert path.stat().st_size < bundle.size + 2**16
    assert_same(pomona.load(path)(IDS), table(IDS))


def test_compiling_keeps_what_executorch_itself_holds(xcrun, tmp_path):
    def step(m, x):
        m.total.add_(x.double() * m.scale)
        return (x * m.scale.float()).tanh(), m.total * 2

    model = Function(step, total=torch.ones(3).double(), scale=torch.randn(3).double())
    (tmp_path / "out").mkdir()
    with pomona.coreai_sidecar_dir(tmp_path):
        pomona.save(lower("coreai", export(model, [torch.ones(3)]), uses_sidecar=True).program, tmp_path / "a.pte")
    compile_pte(tmp_path / "a.pte", OTHER_MAC, tmp_path / "out" / "b.pte")
    loaded = pomona.load(tmp_path / "out" / "b.pte")
    for x in torch.randn(2, 3):
        assert_same(loaded(x), model(x))


def test_bundles_are_cached_by_content_options_and_compiler(xcrun, saved, tmp_path, monkeypatch):
    def compiles(config=OTHER_MAC):
        before = len(xcrun())
        compile_pte(saved, config, tmp_path / "out.pte")
        return len(xcrun()) - before

    assert [compiles(), compiles(), compiles(AOTCompileConfig(None, "gpu", ["h16c"]))] == [1, 0, 1]
    for cached in cache.root().rglob("weights"):
        cached.write_text("damaged")
    assert compiles() == 1
    monkeypatch.setenv("STAND_IN_XCRUN", "upgraded")
    assert compiles() == 1
    pomona.save(lower_sample(input_enumerations=[{0: [2]}]).program, saved)
    assert compiles() == 1


@pytest.mark.parametrize(
    ("mood", "architectures", "message"),
    [
        ("no toolchain", None, "xcodebuild -downloadComponent MetalToolchain"),
        ("fails", None, r"(?s)^coreai-build failed with exit status 1.{0,2100}error: the last line$"),
        ("killed", None, "interrupted by SIGTERM"),
        ("ctrl-c", None, "was interrupted"),
        ("", ["h16c", "h99z"], "no bundle for the architecture h99z on macOS. It wrote: h16c"),
    ],
)
def test_a_failed_compile_says_why_and_leaves_nothing(xcrun, tmp_path, monkeypatch, mood, architectures, message):
    monkeypatch.setenv("STAND_IN_XCRUN", mood)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(PomonaError, match=message), pomona.coreai_sidecar_dir(tmp_path / "sidecars"):
        lower_sample(aot_compile_config=AOTCompileConfig(architectures=architectures), uses_sidecar=True)
    assert [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")] == []
    assert list(cache.root().iterdir()) == []


def test_a_failed_compile_leaves_the_saved_file_as_it_was(xcrun, saved, monkeypatch):
    before = saved.read_bytes()
    monkeypatch.setenv("STAND_IN_XCRUN", "fails")
    with pytest.raises(PomonaError, match="the last line"):
        compile_pte(saved, OTHER_MAC)
    assert (list(saved.parent.iterdir()), saved.read_bytes()) == ([saved], before)


def test_no_xcrun_is_found_out_before_any_conversion(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PomonaError, match="xcrun, which is not on PATH"):
        pomona.CoreAIPartitioner(aot_compile_config=OTHER_MAC).transform_for_pre_decomposition(None)


@pytest.mark.parametrize(("mood", "regions"), [("", 1), ("gpu only", 0)])
def test_a_bundle_with_no_neural_engine_region_is_reported(xcrun, saved, monkeypatch, caplog, mood, regions):
    monkeypatch.setenv("STAND_IN_XCRUN", mood)
    bundle, _ = compile_pte(saved, AOTCompileConfig("iOS", "neural-engine"))
    assert bundle.neural_engine_regions == regions
    assert ("no region for it in h18p" in caplog.text) == (not regions)


def test_a_long_compile_shows_progress(xcrun, saved, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "PROGRESS_SECONDS", 0.001)
    compile_pte(saved, OTHER_MAC)
    assert "Compiling for Core AI" in capsys.readouterr().err


def has_real_compiler():
    command = ["xcrun", "--find", "coreai-build"]
    return shutil.which("xcrun") and subprocess.run(command, capture_output=True, check=False).returncode == 0


@pytest.mark.slow
@pytest.mark.apple
@pytest.mark.skipif(not has_real_compiler(), reason="needs Xcode with coreai-build")
def test_a_bundle_of_the_real_compiler_runs(saved):
    compile_pte(saved, AOTCompileConfig(keep_portable=False))
    assert loads_as(saved) != ["portable"]
