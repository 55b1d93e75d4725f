import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import assert_same, export

import pomona
from pomona.tools.cli import terminal

from . import tiny_models
from .models import Stack, plant


def test_the_function_and_the_command_write_the_same_file_and_report(cli, stack):
    report = pomona.export(stack[1], "a.pte", backend="MLX", quantize="int8", bits={"layers.1": 4}).to_json()
    flags = "--quantize", "int8", "--bits", "layers.1=4", "--json"
    assert cli("export", stack[1], "-b", "mlx", "-o", "b.pte", *flags, status=0).data == {
        **json.loads(report),
        "file": "b.pte",
    }
    assert Path("a.pte").read_bytes() == Path("b.pte").read_bytes()


def test_a_program_that_is_quantized_for_export_stays_as_it_was(tmp_path):
    module, x = Stack(1).eval(), torch.randn(2, 32)
    pomona.export(program := export(module, [x]), tmp_path / "m.pte", "mlx", quantize="int3", check=False)
    assert_same(program.module()(x), module(x))


def test_a_mismatch_raises_with_the_report(tmp_path, stack, monkeypatch):
    plant(monkeypatch, pomona.MLXPartitioner(), torch.ops.aten.tanh.default, lambda g, y, x: x)
    with pytest.raises(pomona.PomonaError, match="was not written") as raised:
        pomona.export(stack[1], tmp_path / "m.pte", "mlx")
    assert not raised.value.report.ok and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": None}, "Missing option --backend"),
        ({"backend": "metal"}, "one of coreai, mlx, coreml"),
        ({"quantise": "int4"}, "Did you mean quantize"),
        ({"max_context": "64"}, "max_context must be a whole number"),
        ({"max_batch": 0}, "1 or more"),
        ({"check": "no"}, "True or False"),
        ({"dtype": torch.int8}, "one of float32"),
        ({"image_size": (0, 3)}, "a height and a width"),
        ({"tolerance": float("nan")}, "0 or more"),
    ],
)
def test_a_bad_option_is_named(tmp_path, stack, options, message):
    with pytest.raises(pomona.PomonaError, match=message):
        pomona.export(stack[1], tmp_path / "m.pte", **{"backend": "mlx", **options})


def test_a_language_model_reports_its_steps_and_what_it_lacks_and_gives_up_its_tokenizer(cli):
    tiny_models.language_model("model", num_hidden_layers=1, max_position_embeddings=8)
    tokenizer, steps = tiny_models.byte_tokenizer("model"), []
    options = {"quantize": "int8", "speculate": False, "check": False}
    report = pomona.export("model", "m.pte", "mlx", progress=lambda *step: steps.append(step), **options)
    assert "Speculative decoding left out: as asked" in " ".join(str(report).split())
    shares = [step[1] for step in steps if step[0] == "Calibrating"]
    assert ("Tracing forward",) in steps and len(shares) > 4 and shares == sorted(shares) and shares[-1] == 1
    cli("inspect", "m.pte", "--extract", "for the app", status=0)
    extracted = type(tokenizer.backend_tokenizer).from_file("for the app/tokenizer.json")
    assert extracted.encode("the fox").ids == tokenizer("the fox").input_ids


def test_a_long_step_estimates_what_is_left(monkeypatch):
    times = iter([0, 10, 40])
    shown = terminal.Terminal(io.StringIO(), err := io.StringIO(), as_json=False)
    monkeypatch.setattr(terminal, "time", type("Clock", (), {"monotonic": times.__next__}))
    for done in (0, 0.1, 0.25):
        shown.step("Calibrating", done)
    assert err.getvalue() == "Calibrating: 25%, about 0:02:00 left\n"


ENDED = """
import os, pathlib, signal, sys
from pomona.compile_specs.files import scratch_folder
from pomona.tools.cli.app import app, main
from pomona.tools.cli.commands import command

@command(app, "write")
def write(terminal):
    with scratch_folder(beside=pathlib.Path("model.pte")) as folder:
        (folder / "model.pte").touch()
        signal.raise_signal(int(sys.argv[1]))

signal.signal(int(sys.argv[1]), signal.Handlers[sys.argv[2]])
main(["write"])
"""


@pytest.mark.parametrize(
    ("number", "handler"), [(signal.SIGTERM, "SIG_DFL"), (signal.SIGHUP, "SIG_DFL"), (signal.SIGHUP, "SIG_IGN")]
)
def test_a_signal_ends_a_command_after_its_cleanup_unless_it_is_ignored(tmp_path, number, handler):
    done = subprocess.run([sys.executable, "-c", ENDED, str(int(number)), handler], cwd=tmp_path, capture_output=True)
    assert done.returncode == (-number if handler == "SIG_DFL" else 0) and not list(tmp_path.iterdir())
