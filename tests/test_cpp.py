"""The backends with no Python in the process: the example, and the decoders under the sanitizers."""

import random
import struct
import subprocess
import sys
from pathlib import Path

import mlx_samples
import msgpack
import pytest
import torch
from coreai_samples import FORMATS, mutate
from harness import assert_same, export, lower

import pomona
from pomona.compile_specs.coreai_pte import SavedProgram

from .tools import tiny_models

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def built(source, program, *settings, name=None):
    cmake, folder = Path(sys.executable).with_name("cmake"), ROOT / "build" / (name or Path(source).name)
    subprocess.run(
        [cmake, "-S", ROOT / source, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}", *settings], check=True
    )
    subprocess.run([cmake, "--build", folder, "--target", program, "--parallel", "2"], check=True)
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


def test_the_example_generates_transformers_tokens(tmp_path):
    model = tiny_models.language_model(tmp_path, num_hidden_layers=1)
    pomona.export(tmp_path, tmp_path / "m.pte", backend="mlx", check=False)
    printed = subprocess.check_output([built("examples/cpp", "generate"), tmp_path / "m.pte", "9", "5", "6"], env={})
    assert [*map(int, printed.split())] == model.generate(torch.tensor([[5, 6]]), max_new_tokens=9)[0, 2:].tolist()


def assert_survived(program, payloads):
    stream = b"".join(struct.pack("<I", len(each)) + each for each in payloads)
    accepted, refused = map(
        int, subprocess.check_output([built("tests/fuzz", program)], input=stream, timeout=600).split()
    )
    assert accepted + refused == len(payloads)
    assert min(accepted, refused) > 100


def test_the_decoder_survives_mutated_payloads_under_the_sanitizers():
    (payload,) = lower("mlx", mlx_samples.exported()).payloads
    assert_survived("fuzz_decoder", list(mlx_samples.mutations(payload, 15_000)))


def test_the_manifest_decoder_survives_mutated_payloads_of_each_version_under_the_sanitizers():
    chance, payloads = random.Random(0), []
    for name in ("v1", "v2_cache", "v3", "v3_cache", "v3_sidecar"):
        payload = SavedProgram(FORMATS / f"coreai_{name}.pte").file.program.backend_delegate_data[0].data
        payloads += mlx_samples.mutations(payload, 900)
        for _ in range(1100):
            mutate(body := msgpack.unpackb(payload[mlx_samples.HEADER :]), chance)
            payloads.append(mlx_samples.sealed(payload, msgpack.packb(body)))
    assert len(payloads) == 10_000
    assert_survived("fuzz_manifest", payloads)
