import copy
import logging

import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from harness import Function, Lowered, assert_same, check, every_entry_point, export, lower, on_both, partitioner
from torch import nn, randn
from torch.fx.passes.infra.pass_base import PassResult

import pomona

aten = torch.ops.aten


def two_blocks():
    return Function(
        lambda m, x: m.second(torch.tanh(m.first(x))),
        first=nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)),
        second=nn.Sequential(nn.Linear(8, 8), nn.SiLU()),
    )


def snapshot(exported):
    metas = [(node.name, sorted(node.meta), copy.copy(node.meta.get("custom"))) for node in exported.graph.nodes]
    weights = {name: tensor.tolist() for name, tensor in exported.state_dict.items()}
    return str(exported.graph), str(exported.graph_signature), metas, weights


@on_both
def test_the_bare_call_takes_the_whole_model_silently_and_leaves_the_program_alone(backend, caplog):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU()).eval(), randn(1, 2, 4, 4)
    exported = export(model, [x])
    before = snapshot(exported)
    lowered = lower(backend, exported)
    assert lowered.calls == (1, 0)
    assert snapshot(exported) == before
    assert not [record for record in caplog.records if record.name == "pomona"]
    assert_same(lowered.load()(x), model(x))


@on_both
def test_the_default_passes_and_config_may_be_passed(backend):
    package = __import__(f"pomona.backends.{backend}", fromlist=["get_default_passes"])
    model, x = two_blocks(), randn(2, 3, 8)
    edge = to_edge_transform_and_lower(
        export(model, [x]),
        transform_passes=package.get_default_passes(),
        partitioner=[partitioner(backend)],
        compile_config=package.get_default_compile_config(),
    )
    lowered = Lowered(edge.to_executorch(), [])
    assert lowered.calls == (1, 0)
    assert_same(lowered.load()(x), model(x))


@on_both
def test_to_edge_then_to_backend_is_refused_even_with_a_partitioner_that_was_used_before(backend):
    exported, chosen = export(nn.Linear(4, 4), [randn(2, 4)]), partitioner(backend)
    to_edge_transform_and_lower(exported, partitioner=[chosen])
    with pytest.raises(pomona.PomonaError, match=r"to_edge_transform_and_lower\(exported, partitioner="):
        to_edge(exported).to_backend(chosen)


@on_both
@pytest.mark.parametrize("by_key", [False, True])
def test_a_tag_keeps_all_that_a_node_decomposes_into_outside(backend, by_key, caplog):
    model = Function(lambda q: torch.nn.functional.scaled_dot_product_attention(q.sin(), q, q).cos())
    x = randn(1, 2, 3, 8)
    exported = export(model, [x])
    (node,) = exported.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    node.meta.update({pomona.DO_NOT_DELEGATE_TAG: True}) if by_key else pomona.do_not_delegate(node)
    with caplog.at_level(logging.WARNING, "pomona"):
        lowered = lower(backend, exported)
    assert lowered.calls[0] == 2
    assert {"aten.bmm.default", "aten._softmax.default"} <= {refusal.operator for refusal in lowered.refusals}
    assert {refusal.reason for refusal in lowered.refusals} == {"it is tagged do_not_delegate"}
    assert len([record for record in caplog.records if record.name == "pomona"]) == 1
    assert_same(lowered.load()(x), model(x))


@on_both
@pytest.mark.parametrize(
    ("exclude", "outside", "partitions"),
    [
        (["first.1"], "aten.native_layer_norm.default", 2),
        ([aten.tanh], "aten.tanh.default", 2),
        ("second", "aten.addmm.default", 1),
    ],
)
def test_excluded_modules_and_operators_stay_outside(backend, exclude, outside, partitions):
    lowered = check(backend, two_blocks(), [randn(2, 8)], whole=False, exclude=exclude)
    assert outside in {refusal.operator for refusal in lowered.refusals}
    assert lowered.calls[0] == partitions


def test_an_exclusion_that_matches_nothing_is_reported(caplog):
    chosen = partitioner("mlx", exclude=["frist", "aten::tanh"])
    chosen.transform_for_pre_decomposition(export(two_blocks(), [randn(2, 8)]))
    assert [record.args for record in caplog.records if record.name == "pomona"] == [("frist",)]


@on_both
@pytest.mark.parametrize("options", [{"exclude": [3]}, {"uses_sidecar": "yes"}, {"take_over_constant_data": None}])
def test_a_bad_option_is_refused_in_the_constructor(backend, options):
    with pytest.raises(pomona.PomonaError, match=next(iter(options))):
        partitioner(backend, **options)


@on_both
def test_weights_can_stay_with_executorch(backend):
    lowered = check(backend, two_blocks(), [randn(2, 8)], take_over_constant_data=False)
    (plan,) = lowered.program.executorch_program.execution_plan
    assert len(plan.chains[0].instructions[0].instr_args.args) == 6 + 1 + 1


@on_both
def test_parallel_refusals_cost_one_split_and_a_refusal_names_its_line(backend):
    class Branches(nn.Module):
        def forward(self, x):
            return sum([torch.erf(x * scale) + scale for scale in (1.5, 2.5, 3.5)])

    lowered = check(backend, Branches(), [randn(4)], whole=False, exclude=[aten.erf])
    assert lowered.calls == (2, 3)
    assert {refusal.source.file for refusal in lowered.refusals} == {__file__}
    assert "torch.erf" in lowered.refusals[0].source.code


@on_both
def test_sizes_cross_between_partitions(backend):
    def model(x):
        y = torch.erf(x.reshape(-1) * 2)
        return y.reshape(x.shape[0], 3) / x.shape[0] + torch.arange(x.shape[0])[:, None]

    calls = [[randn(n, 3)] for n in (4, 2, 9)]
    lowered = check(
        backend, model, *calls, dynamic=[{0: torch.export.Dim("n", min=2, max=9)}], whole=False, exclude=[aten.erf]
    )
    assert lowered.calls[0] >= 2


@on_both
def test_a_dimension_with_no_maximum_is_refused(backend):
    with pytest.raises(pomona.PomonaError, match=r"Dimension 0 of input .* max="):
        lower(backend, export(torch.sin, [randn(3)], [{0: torch.export.Dim("n")}]))


def test_a_dynamic_dimension_that_a_pass_freezes_is_refused():
    def freeze(module):
        for node in module.graph.find_nodes(op="placeholder"):
            int(node.meta["val"].shape[0])
        return PassResult(module, False)

    exported = export(nn.Tanh(), [randn(3)], [{0: torch.export.Dim("n", max=9)}])
    with pytest.raises(pomona.PomonaError, match=r"Dimension 0 of input 'input' is dynamic, but .* fixes it at 3"):
        to_edge_transform_and_lower(exported, transform_passes=[freeze], partitioner=[partitioner("mlx")])


def test_one_delegate_takes_what_the_other_leaves():
    model, x = Function(lambda x: (x.sin().double() + 0.1).cumprod(0)), randn(5)
    edge = to_edge_transform_and_lower(export(model, [x]), partitioner=[partitioner("coreai"), partitioner("mlx")])
    lowered = Lowered(edge.to_executorch(), [])
    assert lowered.calls == (2, 0)
    assert_same(lowered.load()(x), model(x), tolerance=1e-6)


def test_a_partitioner_remembers_nothing_of_the_last_model():
    def scaled(factor):
        return export(
            Function(lambda m, x: m.table * 3 + x.long().clamp(0, 9), table=torch.tensor([factor, 1])), [randn(2)]
        )

    chosen = partitioner("coreai")
    to_edge_transform_and_lower(scaled(2**40), partitioner=[chosen])
    wide = len(chosen.refusals)
    used, fresh = (
        to_edge_transform_and_lower(scaled(2), partitioner=[each]) for each in (chosen, partitioner("coreai"))
    )
    assert len(chosen.refusals) < wide
    assert used.to_executorch().buffer == fresh.to_executorch().buffer


def test_an_error_of_torchs_comes_in_our_words(monkeypatch):
    def fail(*_):
        raise AssertionError("deep inside")

    exported = export(torch.square, [randn(2)])
    monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", fail)
    with pytest.raises(pomona.PomonaError, match="Preparing the model failed with AssertionError: deep inside"):
        lower("mlx", exported)


def test_a_transposed_result_does_not_tie_two_sizes_that_are_equal_in_the_example():
    def both_ways(x, y):
        return (scores := x @ y.T), scores.t()

    dynamic = [{0: torch.export.Dim(name, min=1, max=8)} for name in ("rows", "columns")]
    calls = [(torch.randn(rows, 4), torch.randn(columns, 4)) for rows, columns in ((2, 2), (3, 5))]
    check("mlx", both_ways, *calls, dynamic=dynamic)


@every_entry_point
def test_a_delegate_takes_a_number_that_is_computed_outside():
    def model(x):
        return x.sin() * torch.erf(x).argmax().item()

    check("mlx", model, [randn(4)], [randn(4)], whole=False, exclude=[aten.erf, aten.argmax, aten.item])
