import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from harness import assert_same, export, lower, on_both

import pomona

from ...backends.coreai.conftest import xcrun  # noqa: F401
from ..models import plant


@pytest.fixture(scope="module")
def pte(tmp_path_factory):
    class Two(torch.nn.Module):
        def forward(self, x, y):
            return x - y, x.sum()

    path = tmp_path_factory.mktemp("files") / "two inputs.PTE"
    pomona.save(lower("mlx", export(Two(), [torch.randn(2, 3), torch.randn(2, 3)])).program, path)
    return path


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "pomona.tools.cli.app", "export", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--backend" in done.stdout and "typer" in imported and not imported & {"torch", "numpy", "executorch"}


@pytest.mark.slow
def test_a_command_prints_nothing_of_its_libraries_even_as_it_exits(stack):
    command = [sys.executable, "-m", "pomona.tools.cli.app", "explain", stack[1], "--backend", "coreai"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert [line.split()[0].rstrip(":") for line in printed.splitlines()] == ["Loading", "Partitioning"]


@on_both
def test_export_writes_a_checked_file_with_its_sidecar(cli, stack, backend):
    module, source = stack
    report = cli("export", source, "-b", backend, "-o", "my model.pte", "--uses-sidecar", "--json", status=0).data
    assert [check["shapes"] for check in report["check"]["checks"]] == [[[3, 32]], [[1, 32]]]
    assert sorted(path.name for path in Path().iterdir()) == sorted(["my model.pte", *report["sidecars"]])
    x = torch.randn(5, 32)
    assert_same(pomona.load("my model.pte")(x), module(x))
    contents = cli("inspect", "my model.pte", "--json", status=0).data
    assert contents["sidecars"] == [{"name": report["sidecars"][0], "is_present": True}]
    assert contents["methods"][0]["inputs"] == [{"name": "x", "type": "float32[1..5, 32]"}]


def test_core_ai_takes_its_flags_and_its_assets_can_be_extracted(cli, stack, monkeypatch):
    flags = "--input-enumerations", "x:0=2,4", "--min-deployment-version", "27.1", "--exclude", "layers.1"
    done = cli("export", stack[1], "-b", "coreai", "-o", "m.pte", *flags, status=0)
    assert "4 operators outside" in done.out
    assert "warning: " in done.err and "Core AI matches eager" in done.out
    assert "portable" in cli("inspect", "m.pte", "--extract", "for xcode", status=0).out
    assert sorted(path.suffix for path in Path("for xcode").iterdir()) == [".aimodel", ".json"]
    monkeypatch.setenv("PATH", "")
    assert "`pomona explain` lists all" in done.err
    cli("compile", "m.pte").assert_refused("xcrun, which is not on PATH. Run this on a Mac")
    cli("export", stack[1], "-b", "coreai", "-o", "m.pte", "--aot").assert_refused("Export without --aot")


def test_a_mismatch_leaves_the_old_file(cli, stack, monkeypatch):
    Path("m.pte").write_text("old")
    plant(monkeypatch, pomona.MLXPartitioner(), torch.ops.aten.tanh.default, lambda g, y, x: x)
    assert "was not written" in cli("export", stack[1], "-b", "mlx", "-o", "m.pte", "--sidecar", status=1).out
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_a_pt2_can_be_quantized(cli, stack):
    report = cli("export", stack[1], "-b", "mlx", "-o", "m.pte", "--quantize", "int8", "--json", status=0).data
    x = torch.export.load(stack[1].open("rb")).example_inputs[0][0]
    want = stack[0](x).detach()
    measured = float((pomona.load("m.pte")(x) - want).norm() / want.norm())
    assert 0 < measured < 0.01 and report["loss"]["relative_error"] == pytest.approx(measured, rel=0.01)


def test_hlo_is_a_model(cli):
    Path("f.HLO").write_text("HloModule f\nENTRY main {\n x = f32[4] parameter(0)\n ROOT y = f32[4] tanh(x)\n}\n")
    assert cli("verify", "f.HLO", "-b", "mlx", "--json", status=0).data["ok"]


@pytest.mark.slow
@pytest.mark.apple
def test_core_ml_lowers_and_says_whether_it_checked(cli, stack):
    report = cli("export", stack[1], "-b", "coreml", "-o", "m.pte", "--json", status=0).data
    assert report["partitions"] == 1 and bool(report["check"]) != bool(report["not_checked"])
    assert "CoreMLBackend" in cli("inspect", "m.pte", status=0).out


def test_run_reads_and_writes_each_format(cli, pte):
    x, y = torch.randn(2, 3), torch.randn(2, 3)
    with Path("x.NPY").open("wb") as file:
        np.save(file, np.asfortranarray(x.numpy()).astype(">f4"))
    np.savez("in order.npz", x, y)
    np.savez_compressed("named.npz", y=y, x=x)
    safetensors.torch.save_file({"y": y}, "y.safetensors")
    for inputs in (["in order.npz"], ["named.npz"], ["y.safetensors", "x.NPY"]):
        assert_same(torch.tensor(cli("run", pte, *inputs, "--json", status=0).data["outputs"][0]["values"]), x - y)
    assert "output_0: float32[2, 3]" in cli("run", pte, "named.npz", "-o", "out.NPZ", status=0).out
    assert_same(torch.from_numpy(np.load("out.NPZ")["output_1"]), x.sum())
    cli("run", pte, "named.npz", "-o", "out.safetensors", status=0)
    assert_same(safetensors.torch.load_file("out.safetensors")["output_0"], x - y)


def test_outputs_keep_their_names_and_profile_makes_up_inputs(cli):
    class Named(torch.nn.Module):
        def forward(self, x):
            return {"file": x + 1, "maps": [x * 2, x * 3]}

    pomona.export(export(Named(), [torch.ones(2)]), "m.pte", "mlx", check=False)
    np.save("x.npy", np.ones(2, np.float32))
    (method,) = cli("inspect", "m.pte", "--json", status=0).data["methods"]
    assert [each["name"] for each in method["outputs"]] == ["file", "maps.0", "maps.1"]
    assert "maps.1: float32[2]" in cli("run", "m.pte", "x.npy", "-o", "out.npz", status=0).out
    assert {name: each[0] for name, each in np.load("out.npz").items()} == {"file": 2, "maps.0": 2, "maps.1": 3}
    assert cli("profile", "m.pte", "--json", status=0).data["steps"]


def test_json_stays_valid_with_infinities(cli, pte):
    np.savez("in.npz", *np.full((2, 2, 3), np.inf, np.float32))
    first, second = cli("run", pte, "in.npz", "--json", status=0).data["outputs"]
    assert (first["values"][0][0], second["values"]) == ("nan", "inf")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export gone.pt2 -b mlx -o m.pte", "gone.pt2: there is no such file"),
        ("export empty.pt2 -b mlx -o m.pte", "empty.pt2 is empty"),
        ("export text.pt2 -b mlx -o m.pte", "not a .pt2"),
        ("export zip.pt2 -b mlx -o m.pte", "cannot be loaded as a .pt2"),
        ("export PTE -b mlx -o m.pte", "not a model to lower"),
        ("export model.GGUF -b mlx -o m.pte", "GGUF format, which pomona does not read. Export the original"),
        ("export folder -b mlx -o m.pte", "no config.json"),
        ("export no:such:id -b mlx -o m.pte", "no file or folder here"),
        ("export PT2 -b mlx -o gone/m.pte", "does not exist"),
        ("export PT2 -b mlx -o PT2", "it is an input"),
        ("export PT2 -b mlx -o m.pte --aot", "needs --backend coreai"),
        ("export PT2 -b mlx -o m.pte --dtype float16", "already traced"),
        ("export PT2 -b mlx -o m.pte --min-deployment-version 27", "does not apply"),
        ("export PT2 -b coreai -o m.pte --min-deployment-version 26", "starts at OS 27"),
        ("export PT2 -b coreai -o m.pte --input-enumerations y:0=1", "The inputs are x"),
        ("export PT2 -b mlx -o m.pte --quantize int4 --group-size 64", "groups of 64"),
        ("explain [red]gone[/red].pt2 -b mlx", "[red]gone[/red].pt2"),
        ("verify PT2 -b mlx --plugin text.pt2", "The plugin text.pt2 failed"),
        ("inspect text.pt2", "not a .pte"),
        ("inspect PTE --extract out", "no Core AI asset"),
        ("compile empty.pt2", "is empty"),
        ("run text.pt2", "no .pte file"),
        ("run PTE x.npy", "takes 2 input(s)"),
        ("run PTE x.npy double.npy", "is float64[2, 3], expected float32[2, 3]"),
        ("run PTE x.npy other.npz", "holds 'z'"),
        ("run PTE x.npy objects.npy", "cannot be read"),
        ("run PTE x.npy text.pt2", "must end in"),
        ("run PTE x.npy x.npy -o m.npy", "there are 2 outputs"),
        ("run PTE --method other", "no method 'other'"),
        ("generate PTE --prompt hello", "not a language model"),
        ("bench PTE --plot m.doc", "must end in"),
        ("bench gone.pte", "no such file"),
    ],
)
def test_bad_input_gets_one_message(cli, stack, pte, line, message):
    Path("empty.pt2").touch()
    Path("text.pt2").write_text("This is some text, and no model.")
    Path("folder").mkdir()
    Path("model.GGUF").write_bytes(b"GGUF")
    with zipfile.ZipFile("zip.pt2", "w") as archive:
        archive.writestr("a/b", "c")
    np.save("x.npy", np.ones((2, 3), np.float32))
    np.save("double.npy", np.ones((2, 3)))
    np.save("objects.npy", np.array([{}]))
    np.savez("other.npz", z=np.ones(1))
    before = sorted(Path().iterdir())
    cli(*({"PT2": stack[1], "PTE": pte}.get(word, word) for word in line.split())).assert_refused(message)
    assert sorted(Path().iterdir()) == before


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    cli("explain", "some/model", "-b", "mlx").assert_refused("pomona[hub]")


def test_what_dependencies_print_shows_only_with_verbose(cli, stack):
    Path("noisy.py").write_text("import os\nos.write(1, b'from C')\nos.write(2, b'from C')\n")
    line = "explain", stack[1], "-b", "mlx", "--plugin", "noisy.py", "--html", "page.html", "--json"
    quiet, verbose = cli(*line, status=0), cli(*line, "--verbose", status=0)
    assert quiet.data == verbose.data and (quiet.err.count("from C"), verbose.err.count("from C")) == (0, 2)
    assert "MLX takes all 6 operators" in Path("page.html").read_text()


@pytest.mark.slow
def test_doctor_tries_each_backend(cli):
    abilities = {each["name"]: each for each in cli("doctor", "--json", status=0).data["abilities"]}
    assert all(abilities[name]["ok"] for name in ("Run MLX", "Run Core AI", "Lower to Core ML"))
    on_cpu = "CPU runtime" in abilities["Run Core AI"]["detail"]
    assert abilities["Run Core AI beyond the CPU"]["ok"] != on_cpu
    assert all(each["ok"] or each["detail"] for each in abilities.values())


def test_bundles_come_from_export_or_later_from_compile(cli, stack, xcrun):  # noqa: F811
    cli("export", stack[1], "-b", "coreai", "-o", "m.pte", "--architecture", "H16C", status=0)
    flags = "--platform", "ios", "--preferred-compute", "neural-engine", "--no-keep-portable"
    assets = cli("compile", "m.pte", "-o", "phone.pte", *flags, "--json", status=0).data["assets"]
    assert {(each["architecture"], each["neural_engine_regions"]) for each in assets} == {("h16c", 0), ("h18p", 1)}
    assert [(each["platform"], each["architecture"]) for each in xcrun()] == [("macOS", ["h16c"]), ("iOS", None)]
