"""`pomona.lower`, and what it shares with `to_edge_transform_and_lower`."""

import inspect

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from harness import Function, Lowered, assert_same, every_entry_point, export, lower, on_both, partitioner
from torch import nn, randn
from torch.export import Dim

import pomona
from pomona.backends.private import call_stack


def two_methods():
    core = Function(lambda m, x: m.total.add_(m.layer(x)) * 2, layer=nn.Linear(4, 4), total=randn(4))
    peek = Function(lambda m, x: torch.erf(m.core.total + x), core=core)
    return {"forward": export(core, [randn(4)]), "peek": export(peek, [randn(4)])}


@on_both
def test_both_entry_points_write_the_same_bytes(backend):
    methods, constants = two_methods(), {"get_max_seq_len": 7}
    ours = pomona.lower(methods, partitioner(backend), constants)
    theirs = to_edge_transform_and_lower(methods, partitioner=[partitioner(backend)], constant_methods=constants)
    assert ours.buffer == theirs.to_executorch().buffer


def test_progress_names_each_stage_and_method():
    labels = []
    pomona.lower(two_methods(), partitioner("mlx"), progress=labels.append)
    stages = ("Functionalizing", "Fusing", "Decomposing", "Partitioning")
    each = [f"{stage} {method}" for stage in stages for method in ("forward", "peek")]
    assert labels == [*each, "Converting forward, peek", "Emitting forward, peek"]


def test_each_method_may_have_a_backend_of_its_own():
    layer, x = nn.Linear(4, 4), randn(4)
    methods = {name: export(layer, [x]) for name in ("mlx", "coreai")}
    program = pomona.lower(methods, {name: partitioner(name) for name in methods})
    plans = program.executorch_program.execution_plan
    assert {plan.name: plan.delegates[0].id for plan in plans} == {"mlx": "PomonaMLX", "coreai": "PomonaCoreAI"}
    loaded = Lowered(program, []).load()
    assert_same([loaded.run(name, x) for name in methods], [layer(x)] * 2)


def test_bad_arguments_are_named():
    exported, chosen = export(torch.sin, [randn(2)]), partitioner("mlx")
    for arguments, cause in [
        ((nn.ReLU(), chosen), "'forward' is of type ReLU"),
        (({}, chosen), "no method"),
        ((exported, [chosen]), "not list. For other partitioners"),
        (({"a": exported, "b": exported}, {"a": chosen}), "for 'b'"),
        ((exported, chosen, {"forward": 1}), "both a program and a constant method"),
        ((exported, chosen, [1]), "constant_methods must be a dict"),
    ]:
        with pytest.raises(pomona.PomonaError, match=cause):
            pomona.lower(*arguments)


def test_executorch_traces_none_of_what_a_delegate_claimed(monkeypatch):
    traced, run = [], torch.export.ExportedProgram.run_decompositions

    def watched(program, *args):
        traced.append(len(program.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)))
        return run(program, *args)

    exported = export(lambda x: x.sin().sin().sin(), [randn(3)])
    monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", watched)
    to_edge_transform_and_lower(exported, partitioner=[partitioner("mlx")]).to_executorch()
    assert traced == [0]


def test_the_lowered_program_still_runs_in_pytorch():
    layer, x = nn.Linear(4, 4), randn(2, 4)
    edge = to_edge_transform_and_lower(export(layer, [x]), partitioner=[partitioner("mlx")])
    assert_same(edge.exported_program().module()(x), layer(x))


def test_a_subclass_with_its_own_hook_sees_each_method_before_it_is_lowered():
    class Tagging(pomona.MLXPartitioner):
        def transform_for_pre_decomposition(self, program):
            for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.erf.default):
                pomona.do_not_delegate(node)
            return super().transform_for_pre_decomposition(program)

    to_edge_transform_and_lower(two_methods(), partitioner=[chosen := Tagging()])
    assert [refusal.operator for refusal in chosen.refusals] == ["aten.erf.default"]


@every_entry_point
def test_a_program_with_a_size_from_the_data_can_be_lowered_again():
    x = torch.tensor([1.0, -2.0, 3.0])
    exported = export(lambda x: x[x > 0].sum(), [x], [{0: Dim("n", max=9)}])
    shape_env = next(iter(exported.graph.nodes)).meta["val"].fake_mode.shape_env

    def known():
        return repr([shape_env.guards, shape_env.var_to_range, shape_env.replacements, exported.range_constraints])

    before = known()
    for backend in ("mlx", "coreai"):
        assert lower(backend, exported).load()(x).item() == 4
    assert known() == before
    assert exported.run_decompositions({}).module()(x).item() == 4


def test_another_release_of_executorch_is_a_clear_error_and_lower_still_works(monkeypatch):
    exported = export(torch.sin, [randn(2)])
    monkeypatch.setattr(call_stack, "version", lambda package: "1.7.0")
    with pytest.raises(pomona.PomonaError, match=r"ExecuTorch 1\.6 .* of 1\.7\.0, differs.* pomona\.lower"):
        to_edge_transform_and_lower(exported, partitioner=[partitioner("mlx")])
    assert Lowered(pomona.lower(exported, partitioner("mlx")), []).calls == (1, 0)


def test_a_renamed_local_of_executorchs_is_a_clear_error(monkeypatch):
    function = inspect.getclosurevars(to_edge_transform_and_lower).nonlocals["func"]  # Under its logging decorator.
    code = function.__code__
    names = tuple("renamed" if name == "aten_programs" else name for name in code.co_varnames)
    monkeypatch.setattr(function, "__code__", code.replace(co_varnames=names))
    with pytest.raises(pomona.PomonaError, match="Install that release"):
        to_edge_transform_and_lower(export(torch.sin, [randn(2)]), partitioner=[partitioner("mlx")])
