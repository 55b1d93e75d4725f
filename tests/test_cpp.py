"""The MLX backend with no Python in the process: the example, and the decoder under the sanitizers."""

import struct
import subprocess
import sys
from pathlib import Path

import mlx_samples
import pytest
import torch
from harness import assert_same, export, lower

import pomona

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def built(source, program):
    cmake, folder = Path(sys.executable).with_name("cmake"), ROOT / "build" / program
    subprocess.run([cmake, "-S", ROOT / source, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel", "2"], check=True)
    return folder / program


def test_the_example_runs_a_model_with_a_sidecar_and_an_operator_outside(tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)), torch.ones(2, 8)
    pomona.save(lower("mlx", export(model, [x]), uses_sidecar=True, exclude=["1"]).program, tmp_path / "model.pte")
    command = [built("examples/cpp", "run_model"), tmp_path / "model.pte", *tmp_path.glob("*.ptd")]
    printed = subprocess.check_output(command, text=True, env={})
    assert_same(torch.tensor([float(line) for line in printed.split()]), model(x).flatten())
    linked = subprocess.check_output(
        ["otool", "-L", command[0]] if sys.platform == "darwin" else ["ldd", command[0]], text=True
    )
    assert "libmlx" in linked
    assert "libpython" not in linked
    assert "libtorch" not in linked


def test_the_decoder_survives_mutated_payloads_under_the_sanitizers():
    (payload,) = lower("mlx", mlx_samples.exported()).payloads
    stream = b"".join(struct.pack("<I", len(each)) + each for each in mlx_samples.mutations(payload, 15_000))
    counts = subprocess.check_output([built("tests/fuzz", "fuzz_decoder")], input=stream, timeout=600)
    accepted, refused = map(int, counts.split())
    assert accepted + refused == 15_000
    assert min(accepted, refused) > 100
