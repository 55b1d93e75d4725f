import math

import pytest
import torch
from harness import Function, assert_same, export, lower, on_both, partitioner
from torch.export import Dim

import pomona
from pomona.frontends.hub import export_pretrained
from pomona.tools.verify.bisection import narrow
from pomona.tools.verify.comparison import compare
from pomona.tools.verify.eager import Eager
from pomona.tools.verify.oracle import Oracle
from pomona.tools.verify.pieces import Cutter

from ..models import Layer, line_of, plant

aten = torch.ops.aten
BATCH = [{0: Dim("batch", min=1, max=9)}]


def shapes(report):
    return [check.shapes for check in report.checks]


def test_it_covers_both_ends_of_a_range_and_random_values_for_a_flat_example():
    report = pomona.verify(export(Layer(), [torch.zeros(3, 32)], BATCH), pomona.MLXPartitioner())
    assert report and "MLX matches eager on 4 calls" in str(report)
    assert shapes(report) == [[[3, 32]], [[3, 32]], [[1, 32]], [[9, 32]]]


def test_only_the_listed_sizes_are_tried():
    chosen = pomona.CoreAIPartitioner(input_enumerations=[{0: [2, 6]}])
    report = pomona.verify(export(Layer(), [torch.randn(3, 32)], BATCH), chosen)
    assert report and shapes(report) == [[[2, 32]], [[6, 32]]]


def test_keywords_nested_outputs_and_mutated_inputs_are_compared():
    class Nested(torch.nn.Module):
        def forward(self, x, *, shift, scale):
            return {"sum": x.add_(shift) * scale, "rest": [shift * 2]}

    exported = torch.export.export(Nested(), (torch.randn(3),), {"scale": 2, "shift": torch.randn(3)})
    example = exported.example_inputs[0][0].clone()
    assert pomona.verify(exported, pomona.MLXPartitioner())
    assert torch.equal(exported.example_inputs[0][0], example)


def test_a_size_that_eager_rejects_is_skipped():
    exported = export(lambda x, at: x[at], [torch.randn(4), torch.tensor([3, 0])], [{0: Dim("n", min=2, max=6)}])
    report = pomona.verify(exported, pomona.MLXPartitioner())
    assert report and [check.error is None for check in report.checks] == [False, True, False]


def middle(m, x):
    x = m.before(x).reshape(-1)
    x = torch.sin(x)
    return m.after(x.reshape(-1, 32))


@pytest.mark.parametrize("backend", ["mlx", pytest.param("coreai", marks=pytest.mark.slow)])
def test_a_wrong_lowering_is_named_with_its_line_and_reproduced(monkeypatch, tmp_path, backend):
    model = Function(middle, before=torch.nn.Linear(32, 32), after=torch.nn.Linear(32, 32))
    exported, chosen = export(model, [torch.randn(3, 32)], BATCH), partitioner(backend)
    with monkeypatch.context() as patch:
        plant(patch, chosen, aten.sin.default, lambda g, y, x: y * 1.05)
        report = pomona.verify(exported, chosen, reproducer=tmp_path / "small.pt2")
        assert not report and report.culprit.operator == "aten.sin.default"
        small = torch.export.load(tmp_path / "small.pt2")
        assert not small.state_dict and not pomona.verify(small, chosen, reproducer=tmp_path / "again.pt2")
    assert pomona.verify(small, chosen)


def test_a_fault_that_shows_only_in_a_later_call_is_found(monkeypatch, tmp_path):
    model = Function(lambda m, x: m.total.add_(x + torch.sin(m.total)) * 2, total=torch.zeros(4))
    exported, chosen = export(model, [torch.randn(4)]), pomona.MLXPartitioner()
    plant(monkeypatch, chosen, aten.sin.default, lambda g, y, x: -y)
    report = pomona.verify(exported, chosen, reproducer=tmp_path / "small.pt2")
    assert [check.ok for check in report.checks] == [True, False]
    assert report.culprit.operator == "aten.sin.default"
    assert not exported.state_dict["total"].any()


@pytest.mark.slow
def test_a_fault_at_one_end_of_a_range_is_found(monkeypatch, tmp_path):
    chosen = pomona.MLXPartitioner()
    plant(monkeypatch, chosen, aten.tanh.default, lambda g, y, x: g.where(g.positions(x.shape, 0) < 8, y, 0))
    report = pomona.verify(export(Layer(), [torch.randn(3, 32)], BATCH), chosen, reproducer=tmp_path / "small.pt2")
    assert report.checks[-1].call == "x[0] = 9"
    assert report.culprit.source.line == line_of(Layer.forward, "tanh")


def test_the_command_exits_with_1_and_keeps_an_older_reproducer(cli, stack, monkeypatch, tmp_path):
    (tmp_path / "mismatch.pt2").write_text("older")
    plant(monkeypatch, pomona.MLXPartitioner(), aten.tanh.default, lambda g, y, x: x)
    culprit = cli("verify", stack[1], "--backend", "mlx", "--json", status=1).data["culprit"]
    assert (culprit["module"], culprit["source"]["line"]) == ("layers.0", line_of(Layer.forward, "tanh"))
    assert culprit["reproducer"] == "mismatch-2.pt2" and (tmp_path / "mismatch.pt2").read_text() == "older"


def test_a_piece_runs_when_its_inputs_share_dynamic_sizes(tmp_path):
    dims = {0: Dim("batch", max=4), 1: Dim("length", max=9)}
    inputs = [torch.randn(2, 5), torch.randn(2, 5)]
    exported = export(lambda x, y: (x.sin() + y[:1].expand(y.shape[0], y.shape[1])).cos(), inputs, [dims, dims])
    program = pomona.MLXPartitioner().prepare(exported)[0]
    cutter = Cutter(program, Eager(program).values(inputs))
    piece = cutter.cut(0, len(cutter.operators) - 2)
    assert_same(lower("mlx", piece.program).load()(*piece.inputs), piece.expected)


def test_a_piece_is_not_held_to_guards_on_inputs_that_it_lacks():
    dims = [{0: Dim.DYNAMIC(max=9)}] * 2
    inputs = [torch.randn(5), torch.randn(5)]
    program = pomona.MLXPartitioner().prepare(export(lambda x, y: (x + y).sin().cos(), inputs, dims))[0]
    piece = Cutter(program, Eager(program).values(inputs)).cut(1, 2)
    assert_same(lower("mlx", piece.program).load()(*piece.inputs), piece.expected)


class Odd(torch.nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


@pytest.mark.slow
@on_both
def test_a_wrong_lowering_in_the_middle_of_minilm_is_named(monkeypatch, tmp_path, backend):
    def change_one_layer(encoder):  # So that the model has one sigmoid, in the fourth of its six layers.
        encoder.model.encoder.layer[3].intermediate.intermediate_act_fn = Odd()

    exported = export_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", task="feature-extraction", compress=change_one_layer
    )
    chosen = partitioner(backend)
    plant(monkeypatch, chosen, aten.sigmoid.default, lambda g, y, x: y * 1.02)
    culprit = pomona.verify(exported, chosen, reproducer=tmp_path / "small.pt2").culprit
    assert culprit.operator == "aten.sigmoid.default" and "layer.3.intermediate" in culprit.module
    assert (culprit.source.file, culprit.source.line) == (__file__, line_of(Odd.forward, "sigmoid"))
    assert culprit.reproducer.stat().st_size < 300_000


@pytest.mark.parametrize("fault", [range(1), range(37, 38), range(99, 100), range(48, 53), range(24, 26)])
def test_the_search_finds_one_operator_or_several_that_are_wrong_together(fault):
    assert narrow(100, lambda start, stop: float(start <= fault.start and fault.stop <= stop), 1, 0.1) == fault


def test_the_search_follows_an_error_that_later_layers_amplify():
    assert narrow(64, lambda start, stop: 0.05 if start <= 20 < stop else 1e-6, 0.2, 0.1) == range(20, 21)


def test_the_search_blames_nothing_if_no_piece_is_wrong():
    assert narrow(64, lambda start, stop: 1e-6, 0.2, 0.1) is None


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (torch.tensor([math.nan]), torch.tensor([1.0])),
        (torch.tensor([1e30]), torch.tensor([math.inf])),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1])),
        (torch.ones(2).half(), torch.ones(2)),
        (torch.ones(1, 2), torch.ones(2)),
        (torch.tensor([-3.4e38, 1.0]), torch.tensor([-3.4e38, 0.0])),
    ],
)
def test_these_are_different(got, want):
    assert compare([got], [want]).error > 1
    assert compare([want.clone()], [want]).error == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_relu_does_not_pass_for_gelu_in_any_dtype_or_beside_a_coarse_one(monkeypatch, tmp_path, dtype):
    model = Function(
        lambda m, x: (torch.nn.functional.gelu(x) + m.b.to(dtype), m.b * 1.1), b=torch.randn(64).bfloat16()
    )
    exported, chosen = export(model, [(torch.randn(8, 64) * 2).to(dtype)]), pomona.MLXPartitioner()
    assert pomona.verify(exported, chosen)
    plant(monkeypatch, chosen, aten.gelu.default, lambda g, y, x: g.maximum(x, 0))
    assert pomona.verify(exported, chosen, reproducer=tmp_path / "small.pt2").culprit.operator == "aten.gelu.default"


def judged(function, x, result):
    oracle = Oracle(export(function, [x]))
    return oracle.judge([result(*oracle.expect([x]))]).ok


def test_an_output_is_allowed_what_eager_itself_loses():
    def cancelling(x):
        return torch.cond(x.sum() > -1e9, lambda x: (x + 3e4) - 3e4, lambda x: x * 2, (x,))

    x = torch.randn(500)
    assert judged(cancelling, x, lambda _: x) and not judged(cancelling, x, lambda _: x * 1.1)
    assert not judged(lambda x: x * 1, x, lambda _: (x + 3e4) - 3e4)
    assert judged(lambda x: x.view(torch.int32).view(torch.float32).half().float(), x, lambda _: x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.bfloat16().softmax(0),
        lambda x: x * 1e-12,
        lambda x: x.half().floor(),
    ],
    ids=["a long softmax", "tiny values", "a few jumps"],
)
def test_nothing_excuses_a_result_that_is_a_tenth_off(function):
    assert not judged(function, torch.randn(100_000), lambda y: y * 1.1)


def test_the_wide_computation_follows_the_state():
    oracle = Oracle(
        export(Function(lambda m, x: m.total.add_(x).float(), total=torch.zeros(64).half()), [torch.ones(64)])
    )
    x = torch.rand(64)
    for _ in range(200):
        oracle.expect([x])
    assert oracle.judge([x * 200]).ok and not oracle.judge([x * 50]).ok


def test_a_module_in_place_of_a_program_is_refused():
    with pytest.raises(pomona.PomonaError, match=r"torch\.export\.export"):
        pomona.verify(Layer(), pomona.MLXPartitioner())


def test_only_calls_that_the_export_covers_are_tried():
    def difference(a, b):
        return (a - b * 2) * (2 if a.shape[0] % 3 == 0 else 3)

    ones = torch.ones(6)
    exported = export(difference, [ones, ones], [{0: Dim.AUTO(max=11)}])
    report = pomona.verify(exported, pomona.MLXPartitioner())
    assert report.ok
    assert "Export assumed" in report.checks[-1].detail
