"""PyTorch's functional collectives give, on MLX's ring, what they are defined to give."""

import contextlib

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from harness import assert_same, export, lower
from torch.testing._internal.distributed.fake_pg import FakeStore

import pomona

c10d = torch.ops._c10d_functional


@contextlib.contextmanager
def traced_for(size):
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def reduced(x, how="sum"):
    return c10d.wait_tensor(c10d.all_reduce(x, how, "0"))


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_collective_at_any_length(tmp_path, size):
    with traced_for(size) as world:

        def model(x):
            in_place = x.clone()
            dist.all_reduce(in_place)
            return [
                in_place,
                *(collectives.all_reduce(x.T, how, world) for how in ("sum", "avg", "max", "min", "product")),
                collectives.all_gather_tensor(x, 0, world),
                collectives.all_gather_tensor(x[:2], 1, world),
                *(collectives.reduce_scatter_tensor(x, how, 1, world) for how in ("sum", "max")),
                *collectives.all_reduce_coalesced([x[0, 0], x[:, :0]], "sum", world),
            ]

        rows = torch.export.Dim("rows", min=2, max=2**15)
        path = ranks.saved(export(model, [torch.ones(4, 6)], [{0: rows}]), tmp_path / "m.pte")
    for length, like_metal in ((2, False), (5, True), (20001, True)):  # The ring itself sums only long ones.
        x = torch.randn(size, length, 6)
        total, highest = x.sum(0), x.amax(0)
        shared = [total, total.T, x.mean(0).T, highest.T, x.amin(0).T, x.prod(0).T, x.flatten(0, 1)]
        results = ranks.group(size).call(ranks.run, [path] * size, [(each.clone(),) for each in x], like_metal)
        for rank, found in enumerate(results):
            own = [each.chunk(size, 1)[rank] for each in (total, highest)]
            assert_same(found, [*shared, torch.cat([*x[:, :2]], 1), *own, total[0, 0], total[:, :0]])
            assert torch.equal(found[0], results[0][0])


@pytest.mark.slow
def test_each_dtype_keeps_its_own_arithmetic(tmp_path):
    dtypes = (torch.bool, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64)
    values = torch.tensor([[100, 0, 7], [99, 0, -3]])
    inputs = [[(row * (2**40 + 1) if each == torch.int64 else row).to(each) for each in dtypes] for row in values]
    program = export(lambda *xs: [reduced(x, how) for x in xs for how in ("sum", "max", "product")], inputs[0])
    expected = [each for a, b in zip(*inputs, strict=True) for each in (a + b, a.maximum(b), a * b)]
    for found in ranks.group(2).call(ranks.run, [ranks.saved(program, tmp_path / "m.pte")] * 2, inputs, True):
        assert_same(found, expected, tolerance=0)


def test_ranks_with_different_graphs_exchange_in_the_order_that_was_written(tmp_path):
    def first(x):
        a, b, _ = reduced(x), reduced(x * 10), reduced(torch.ones(2))
        return a.neg().neg().flip(0).flip(0), b

    def second(x):
        _, b, c = reduced(x), reduced(x * 10), reduced(x)
        return c, b.flip(0).flip(0)

    x = torch.tensor([1.0, 2.0])
    paths = [ranks.saved(export(each, [x]), tmp_path / f"{each.__name__}.pte") for each in (first, second)]
    assert_same(ranks.group(2).call(ranks.run, paths, [(x,), (x * 2,)]), [(x * 3, x * 30), (x * 2 + 1, x * 30)])


@pytest.mark.slow
def test_a_loop_exchanges_in_each_turn(tmp_path):
    def model(x):
        return torch.while_loop(lambda x: x.sum() < 20, lambda x: (reduced(x, "avg") + reduced(x),), (x,))[0]

    path = ranks.saved(export(model, [torch.ones(2)]), tmp_path / "m.pte")
    inputs = [(torch.ones(2),), (torch.full([2], 3.0),)]
    assert_same(ranks.group(2).call(ranks.run, [path] * 2, inputs), [torch.full([2], 18.0)] * 2)


def test_ranks_whose_collectives_differ_do_not_load(tmp_path):
    paths = [ranks.saved(export(reduced, [torch.ones(n)]), tmp_path / f"{n}.pte") for n in (2, 3)]
    ranks.all_fail(ranks.group(2).outcomes(ranks.run, paths), "Ranks 0 and 1 have different models")


def test_a_group_of_some_ranks_is_refused():
    with traced_for(4):
        half = dist.new_group([0, 1])
        program = export(lambda x: collectives.all_reduce(x, "sum", half), [torch.ones(2)])
        with pytest.raises(pomona.PomonaError, match=r"only the ranks \[0, 1\], and MLX forms just one group"):
            lower("mlx", program)
    with pytest.raises(pomona.PomonaError, match="ranks that are not known here"):
        lower("mlx", program)
