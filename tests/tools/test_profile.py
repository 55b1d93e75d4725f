import json
from pathlib import Path

import metal
import numpy as np
import pytest
import torch
from harness import Function, assert_same, export, lower
from torch import nn

import pomona


class Lopsided(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 8)
        self.register_buffer("total", torch.zeros(2, 8))

    def forward(self, x):
        hidden = self.first(x).softmax(-1)
        return self.total.add_(self.second(hidden))


def saved(path, backend, model, inputs):
    pomona.save(lower(backend, export(model, inputs)).program, path)
    return pomona.load(path)


def test_the_kernels_of_a_graph_that_starts_early_all_count(tmp_path, on_metal_path):
    x = torch.randn(2, 8)
    model = saved(tmp_path / "m.pte", "mlx", nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))), [x])
    found = pomona.profile(model, x, runs=1)
    assert metal.read(model, x).early_starts and (found.kernels, found.waits) == (20, 1)


def test_a_profile_has_each_module_operator_and_line_and_leaves_the_state(tmp_path, on_metal_path):
    x = torch.randn(2, 8)
    model = saved(tmp_path / "m.pte", "mlx", Lopsided(), [x])
    forked = model.fork()
    found = pomona.profile(model, x, runs=3)
    assert_same(model(x), forked(x), 0)
    calls = metal.read(model, x)
    assert (found.kernels, found.waits) == (calls.kernels.total(), calls.waits) and 0 < found.host_share < 1
    assert sum(each.kernels for each in found.by("module")) == found.kernels
    assert {"first", "second"} < {each.name for each in found.by("module")}
    (softmax,) = (step for step in found.steps if "softmax" in step.operator)
    line = Lopsided.forward.__code__.co_firstlineno + 1
    assert (softmax.source, softmax.kernels) == (f"Lopsided: forward, line {line}", ["Softmax"])
    assert softmax.compute_ms > 0 and softmax.host_ms > 0 and softmax.source in str(found)
    assert Path(__file__).stem.encode() not in model.path.read_bytes()


def test_a_loop_is_one_step_with_the_kernels_of_all_its_turns(tmp_path, on_metal_path):
    def run(x, count):
        return torch.while_loop(lambda i, y: i < count, lambda i, y: (i + 1, y.softmax(0)), (count * 0, x))[1]

    model = saved(tmp_path / "m.pte", "mlx", Function(run), [torch.randn(4), torch.tensor(2)])
    few, many = (pomona.profile(model, torch.randn(4), torch.tensor(count), runs=1) for count in (2, 6))
    turns = [max(step.kernels.count("Softmax") for step in each.steps) for each in (few, many)]
    assert turns == [2, 6] and len(few.steps) == len(many.steps)


@pytest.mark.parametrize("backend", ["mlx", "coreai"])
def test_the_command_writes_a_trace(cli, tmp_path, backend):
    saved(tmp_path / "m.pte", backend, Lopsided(), [torch.randn(2, 8)])
    np.save("x.npy", np.ones((2, 8), np.float32))
    report = cli("profile", "m.pte", "x.npy", "--trace", "t.json", "--runs", 2, "--json", status=0).data
    assert report["median_ms"] > 0 and bool(report["by_module"]) == (backend == "mlx")
    events = [each for each in json.loads(Path("t.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert events[0]["name"] == "forward" and all(each["dur"] >= 0 for each in events)
    assert any(each["args"].get("module") == "second" for each in events) == (backend == "mlx")
    cli("profile", "m.pte", "x.npy", "x.npy").assert_refused("takes 1 input")
    cli("profile", "m.pte", "x.npy", "--trace", "x.npy").assert_refused("x.npy")
