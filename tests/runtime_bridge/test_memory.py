import gc

import psutil
import torch
from harness import Function, export, lower, on_both

import pomona


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


@on_both
def test_calls_and_loads_do_not_grow_memory(backend, tmp_path):
    """Each call moves 32 KB, and each load 1 MB of weights, so a leak of either is far past the limit."""
    model = Function(
        lambda m, x, i: m.total.add_(m.table(i)) + x, table=torch.nn.Embedding(64, 4096), total=torch.ones(1, 4096)
    )
    inputs, path = (torch.randn(1, 4096), torch.tensor([3])), tmp_path / "model.pte"
    pomona.save(lower(backend, export(model, inputs)).program, path)

    def work(calls, loads):
        loaded = pomona.load(path)
        for _ in range(calls):
            loaded(*inputs)
        for _ in range(loads):
            pomona.load(path)(*inputs)
        return resident()

    warm = work(500, 20)
    grown = work(10_000, 200) - warm
    print(f"{backend}: {grown / 1e6:.1f} MB, {grown / warm:.2%}")
    assert grown < min(0.05 * warm, 40e6)


def test_a_generous_maximum_costs_no_memory_at_load_or_in_a_fork():
    model = Function(lambda m, x: x[:, None] * m.total.add_(1), total=torch.zeros(1024))
    exported = export(model, [torch.ones(4)], [{0: torch.export.Dim("n", max=2**17)}])  # Its output: 512 MB.
    lowered = lower("mlx", exported, take_over_mutable_buffer=False)
    before = resident()
    loaded = lowered.load()
    loaded(torch.ones(3))
    fork = loaded.fork()
    assert fork(torch.ones(2)).unique().tolist() == [2]
    assert resident() - before < 50e6
