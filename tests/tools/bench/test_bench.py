from pathlib import Path

import pytest
import torch

import pomona

from ..models import plant

pytestmark = pytest.mark.slow  # Each contender is loaded in two new processes.


def test_every_backend_is_timed_or_skipped_with_a_reason(cli, stack):
    data = cli("bench", stack[1], "--runs", 3, "--plot", "my plot.SVG", "--json", status=0).data
    results = {each["name"].removesuffix(" (MPS)"): each for each in data["results"]}
    assert results.keys() | data["skipped"].keys() == {"Core AI", "MLX", "Core ML", "XNNPACK", "eager"}
    assert data["skipped"].keys() <= {"Core ML"} and data["machine"]["versions"]["torch"].startswith("2.")
    for each in results.values():
        assert each["matches"] and 0 < each["median_ms"] <= each["p95_ms"] and each["first_load_seconds"] > 0
    assert "XNNPACK" in Path("my plot.SVG").read_text()


def test_a_fast_wrong_backend_is_a_mismatch(cli, stack, monkeypatch):
    plant(monkeypatch, pomona.MLXPartitioner(), torch.ops.aten.tanh.default, lambda g, y, x: x)
    assert "MISMATCH" in cli("bench", stack[1], "--backend", "mlx", "--runs", 1, status=1).out
