import copy

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from harness import Function, Rejected, assert_same, check, every_entry_point, export, lower, on_both, partitioner
from torch import nn, randn, tensor
from torch.export import Dim

import pomona

pytestmark = every_entry_point


def running_total():
    return Function(lambda m, x: m.total.add_(x) * 2, total=tensor([5.0, -3.0]))


def attend_to_cache(m, x, at):
    m.cache.index_copy_(2, at, x)
    return nn.functional.scaled_dot_product_attention(x, m.cache, m.cache, torch.arange(12) <= at[:, None])


@on_both
def test_a_cache_is_filled_rolled_back_and_kept_whole_after_a_bad_position(backend):
    places = [[0, 1, 2], [3], [4, 12], [-1], [4, 5], [2], [11], [7, 3]]
    calls = [(randn(1, 2, len(at), 8), tensor(at)) for at in places]
    calls[2:4] = map(Rejected, calls[2:4])
    length = Dim("n", min=1, max=8)
    check(backend, Function(attend_to_cache, cache=randn(1, 2, 12, 8)), *calls, dynamic=[{2: length}, {0: length}])


@on_both
def test_a_bad_computed_index_leaves_the_state_as_it_was(backend):
    def step(m, x):
        m.seen.index_add_(0, (x * 2).long(), x)
        return m.seen + 1

    calls = [[tensor(values)] for values in ([0.6, 1.1], [0.1, 7.0], [1.6, 0.1])]
    model = Function(step, seen=torch.ones(4))
    loaded = lower(backend, export(model, calls[0])).load()
    assert_same(loaded(*calls[0]), model(*calls[0]))
    with pytest.raises(pomona.PomonaError, match="out of"):
        loaded(*calls[1])
    assert_same(loaded(*calls[2]), model(*calls[2]))


@on_both
def test_buffers_that_are_returned_only_written_or_assigned_from_an_input_live_in_the_delegate(backend):
    def step(m, x):
        previous = m.last + m.twin
        m.last.copy_(x)
        m.twin.copy_(x)
        m.unread.copy_(x * 2)
        m.steps += 1
        m.part[1:].mul_(2)
        m.whole.copy_(m.part)
        m.echo.copy_(m.other.add_(x))
        return m.total.add_(x), previous, m.steps.float()

    buffers = {name: randn(3) for name in ("last", "twin", "unread", "total", "echo", "other", "part", "whole")}
    check(backend, Function(step, steps=tensor(4, dtype=torch.int32), **buffers), *[[randn(3)] for _ in range(3)])


@on_both
@pytest.mark.parametrize("inside", [True, False])
def test_reset_restores_the_state_and_two_copies_share_none(backend, inside):
    lowered = lower(backend, export(running_total(), [randn(2)]), take_over_mutable_buffer=inside)
    assert lowered.calls == (1, 0 if inside else 1)
    first, second, x = lowered.load(), lowered.load(), torch.ones(2)
    assert [first(x).tolist(), first(x).tolist(), second(x).tolist()] == [[12, -4], [14, -2], [12, -4]]
    first.reset()
    assert [first(x).tolist(), second(x).tolist()] == [[12, -4], [14, -2]]


@on_both
def test_a_buffer_used_on_both_sides_of_a_split_is_right(backend):
    def step(m, x):
        m.total.copy_(torch.erf(m.total * x) + m.total)
        return m.total * 2

    check(
        backend,
        Function(step, total=randn(3)),
        *[[randn(3)] for _ in range(3)],
        whole=False,
        exclude=[torch.ops.aten.erf],
    )


@on_both
def test_a_call_that_fails_after_a_write_blocks_the_model_until_reset(backend):
    def step(m, x, i):
        return torch.erf(m.total.add_(x) * 1)[i] * 2

    model = Function(step, total=torch.zeros(2))
    good, bad = (torch.ones(2), tensor([1])), (torch.ones(2), tensor([5]))
    loaded = lower(backend, export(model, good), exclude=[torch.ops.aten.erf]).load()
    with pytest.raises(pomona.PomonaError, match="out of"):
        loaded(*bad)
    with pytest.raises(pomona.PomonaError, match=r"reset\(\)"):
        loaded(*good)
    loaded.reset()
    assert_same(loaded(*good), model(*good))


def methods_on_one_module():
    core = Function(lambda m, x: m.total.add_(m.layer(x)) * 1, layer=nn.Linear(256, 256), total=randn(256))
    return {
        "peek": Function(lambda m, x: m.core.total * 2 + m.core.layer(x), core=core),
        "step": Function(lambda m, x: m.other_name(x), other_name=core),
        "apart": Function(lambda m, x: m.core(x), core=copy.deepcopy(core)),
    }


@on_both
def test_methods_store_weights_once_and_share_the_state_that_eager_shares(backend):
    methods, x = methods_on_one_module(), randn(256)
    lowered = lower(backend, {name: export(module, [x]) for name, module in methods.items()})
    assert lowered.calls == (3, 0)
    assert len(lowered.program.buffer) < 1.2 * 256 * 256 * 4
    loaded = lowered.load()
    for name in ("peek", "step", "peek", "apart", "step", "peek"):
        assert_same(loaded.run(name, x), methods[name](x))


@on_both
def test_methods_that_could_not_share_their_state_are_refused(backend):
    model = running_total()
    with pytest.raises(pomona.PomonaError, match="share the mutated buffer 'total'"):
        lower(backend, {name: export(model, [randn(2)]) for name in "ab"}, take_over_mutable_buffer=False)


@pytest.mark.parametrize(
    ("other", "cause"), [(["coreai"], "they are on Core AI and MLX"), ([], "'b' has no partitioner")]
)
def test_methods_on_different_backends_are_refused_only_if_they_share_state(other, cause):
    def lowered(first, second):
        chosen = {"a": [partitioner("mlx")], "b": [partitioner(name) for name in other]}
        methods = {"a": export(first, [randn(2)]), "b": export(second, [randn(2)])}
        return to_edge_transform_and_lower(methods, partitioner=chosen)

    model = running_total()
    with pytest.raises(pomona.PomonaError, match=cause):
        lowered(model, model)
    assert lowered(model, running_total()).methods == {"a", "b"}


@on_both
def test_a_norm_is_not_folded_from_statistics_that_another_method_updates(backend):
    core, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)).eval(), randn(1, 2, 3)

    def adapt(m, x):
        m.core[1].running_mean.add_(x.mean((0, 2)) + 1)

    methods = {"adapt": Function(adapt, core=core), "forward": core}
    lowered = lower(backend, {name: export(module, [x]) for name, module in methods.items()})
    assert lowered.calls == (2, 0)
    loaded = lowered.load()
    for name in ("forward", "adapt", "forward"):
        assert_same(loaded.run(name, x), methods[name](x))


@on_both
def test_the_stock_runtime_shares_state_within_a_program_and_not_between_two(backend):
    model, x = running_total(), torch.ones(2)
    methods = {"step": export(model, [x]), "get": export(Function(lambda m: m.core.total, core=model), [])}
    data = lower(backend, methods).program.buffer
    programs = [Runtime.get().load_program(data) for _ in range(2)]
    for program, count in zip(programs, (1, 3), strict=True):
        for _ in range(count):
            program.load_method("step").execute([x])
    assert [program.load_method("get").execute([])[0].tolist() for program in programs] == [[6, -2], [8, 0]]


def test_the_stock_runtime_refuses_state_that_other_methods_would_overwrite():
    methods = {"step": export(running_total(), [randn(2)]), "other": export(torch.sin, [randn(9)])}
    program = Runtime.get().load_program(lower("mlx", methods, take_over_mutable_buffer=False).program.buffer)
    for name in methods:
        with pytest.raises(RuntimeError, match=r"Use pomona\.load"):
            program.load_method(name)


@pytest.mark.parametrize(("backend", "inside"), [("mlx", True), ("coreai", True), ("mlx", False)])
def test_a_parameter_and_interleaved_views_are_state_and_each_write_sees_the_old_values(backend, inside):
    def step(m, x):
        m.odd.copy_(m.even)
        m.even.copy_(m.weight)
        m.weight.add_(x)
        return m.odd * 2, m.even + 1

    whole, weight = randn(6), nn.Parameter(randn(3), requires_grad=False)
    model = Function(step, weight=weight, even=whole[::2], odd=whole[1::2])
    check(backend, model, *[[randn(3)] for _ in range(4)], whole=inside, take_over_mutable_buffer=inside)


def test_state_that_overlaps_what_another_method_reads_is_refused():
    whole = torch.zeros(2, 4)
    write, read = Function(lambda m, x: m.row.add_(x) * 2, row=whole[1]), Function(lambda m, x: m.all + x, all=whole)
    with pytest.raises(pomona.PomonaError, match="'row' shares memory with 'all'"):
        lower("mlx", {"write": export(write, [randn(4)]), "read": export(read, [randn(4)])})


@pytest.mark.parametrize(("backend", "inside"), [("mlx", True), ("coreai", True), ("mlx", False)])
def test_a_fork_starts_from_the_state_so_far_and_goes_its_own_way(backend, inside):
    model, x = (
        lower(backend, export(running_total(), [randn(2)]), take_over_mutable_buffer=inside).load(),
        torch.ones(2),
    )
    model(x)
    fork, twin = model.fork(), copy.deepcopy(model)
    assert [model(x).tolist(), model(x).tolist(), fork(x).tolist()] == [[14, -2], [16, 0], [14, -2]]
    del model
    fork.reset()
    assert [fork(x).tolist(), twin(x).tolist()] == [[12, -4], [14, -2]]


def test_a_call_that_fails_after_a_write_outside_blocks_the_model_and_its_forks_until_reset():
    model = Function(lambda m, x, i: m.total.add_(1).sum() + x[i], total=torch.zeros(2))
    loaded = lower("coreai", export(model, [randn(2), tensor([1])]), take_over_mutable_buffer=False).load()
    with pytest.raises(pomona.PomonaError, match="out of"):
        loaded(randn(2), tensor([5]))
    for attempt in (lambda: loaded(randn(2), tensor([0])), loaded.fork):
        with pytest.raises(pomona.PomonaError, match=r"reset\(\)"):
            attempt()
    loaded.reset()
    assert loaded(torch.ones(2), tensor([0])).item() == 3
