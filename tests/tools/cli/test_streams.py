import io
import os
import resource
import stat
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_same, export, lower, on_both

import pomona
from pomona.tools.cli.streams import read_standard_input

from .. import tiny_models


@contextmanager
def files_of_at_most(size):
    """Python ignores SIGXFSZ, so a longer write fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@on_both
def test_export_writes_through_a_link_and_keeps_a_private_model_private(cli, stack, backend):
    Path("store").mkdir()
    Path("store/v1.pte").touch(0o600)
    Path("latest.pte").symlink_to("store/v1.pte")
    cli("export", stack[1], "-b", backend, "-o", "latest.pte", "--sidecar", status=0)
    x = torch.randn(2, 32)
    for name in ("latest.pte", "store/v1.pte"):
        assert_same(pomona.load(name)(x), stack[0](x))
    written = [path for path in [*Path().iterdir(), *Path("store").iterdir()] if path.name != "store"]
    assert Path("latest.pte").is_symlink() and len(written) == 4
    assert not any(path.stat().st_mode & 0o077 for path in written)


def test_save_follows_a_link_to_a_new_file_and_keeps_any_mode(tmp_path):
    layer, x = torch.nn.Linear(64, 64), torch.randn(64)
    program = lower("mlx", export(layer, [x]), uses_sidecar=True).program
    (tmp_path / "store").mkdir()
    (tmp_path / "link.pte").symlink_to(real := tmp_path / "store/real.pte")
    pomona.save(program, tmp_path / "link.pte")
    real.chmod(0o664)
    pomona.save(program, tmp_path / "link.pte")
    assert stat.S_IMODE(real.stat().st_mode) == 0o664
    for path in (real, tmp_path / "link.pte"):
        assert_same(pomona.load(path)(x), layer(x))


@pytest.mark.parametrize(
    "line", ["export M -o", "explain M --html", "verify M --reproducer", "bench M --plot", "run M -o", "compile M -o"]
)
def test_no_command_replaces_a_pipe_or_a_loop_of_links(cli, stack, line):
    os.mkfifo("pipe")
    Path("link").symlink_to("pipe")
    Path("loop").symlink_to("loop")
    name, _, flag = line.split()
    for target, message in (("pipe", "a pipe"), ("link", "a pipe"), ("loop", "a loop")):
        cli(name, stack[1], flag, target, *([] if name in ("run", "compile") else ["-b", "mlx"])).assert_refused(
            message
        )
    assert Path("pipe").is_fifo() and Path("link").is_symlink()


def test_no_file_of_the_source_is_written_over(cli, monkeypatch, tmp_path):
    tiny_models.language_model(folder := tmp_path / "cache/models--some--model/snapshots/1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    Path("soft.pte").symlink_to(folder / "config.json")
    Path("hard.pte").hardlink_to(folder / "model.safetensors")
    Path("plugin.py").write_text("pass")
    for model in (folder, "some/model"):
        for target in (folder / "model.safetensors", "soft.pte", "hard.pte", "plugin.py"):
            for name, flag in (("export", "-o"), ("explain", "--html")):
                cli(name, model, "-b", "mlx", "--plugin", "plugin.py", flag, target).assert_refused("it is an input")


def test_a_failed_write_is_an_error_and_leaves_the_old_file(tmp_path):
    exported = export(torch.nn.Linear(1024, 1024), [torch.ones(1024)])
    program = lower("mlx", exported).program
    (path := tmp_path / "m.pte").write_text("old")
    with files_of_at_most(2**21):
        with pytest.raises(pomona.PomonaError, match=r"m\.pte: File too large"):
            pomona.save(program, path)
        with pytest.raises(pomona.PomonaError, match=r"TMPDIR.*File too large"):
            lower("coreai", exported)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_run_prints_every_digit(cli):
    x = torch.tensor([1234567.891011, 1e-9], dtype=torch.float64)
    np.save("x.npy", x.numpy())
    pomona.save(lower("mlx", export(lambda x: (x / 3, x[0].item()), [x])).program, "m.pte")
    assert cli("run", "m.pte", "x.npy", "--json", status=0).data["outputs"][1]["values"] == 1234567.891011
    shown = cli("run", "m.pte", "x.npy", status=0).out
    assert "1234567.891011" in shown and "3.3333333333333337e-10" in shown


def test_standard_input_is_utf8_however_it_was_saved(monkeypatch):
    def read(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return read_standard_input()

    assert read("café\r\nau lait".encode("utf-8-sig")) == "café\nau lait"
    for data in ("café".encode("latin-1"), "café".encode("utf-16"), "tea".encode("utf-16-le")):
        with pytest.raises(pomona.PomonaError, match="not UTF-8"):
            read(data)
