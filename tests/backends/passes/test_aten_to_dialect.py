"""The base class for moving operators into a backend's dialect."""

import pytest
import torch
from executorch.exir import to_edge
from executorch.exir.dialects._ops import ops

from pomona.backends.passes import AtenToDialectPass, DialectNodeSpec, RemoveNoOpsPass
from pomona.errors import PomonaError

from .pass_checks import FORMS, Fn, aten, check, count, export, find, parameter, tag


def dialect(base=AtenToDialectPass, **substitutions):
    cls = type("Dialect", (base,), {})
    for name, function in substitutions.items():
        cls.register_dialect_substitution(getattr(aten, name).default)(function)
    return cls


def becomes(op, *extra):
    return lambda node, _: DialectNodeSpec(op, (node.args[0], *extra))


def run(cls, program):
    result = cls(program)(program.graph_module)
    program.validate()
    return result.modified


@pytest.mark.parametrize("form", FORMS)
def test_a_substitution_replaces_its_target_in_the_graphs_own_dialect(form):
    x = torch.randn(3)
    program = export(torch.relu, x, form=form)
    line = find(program, "relu")[0].meta["stack_trace"]
    assert run(dialect(relu=becomes(aten.clamp.default, 0)), program)
    (new,) = find(program, "clamp")
    assert new.target is (ops.edge.aten if form == "edge" else aten).clamp.default
    assert new.meta["stack_trace"] == line
    check(program, torch.relu, x, exact=True)


def test_a_node_stays_when_its_function_declines_or_it_is_tagged():
    program = export(lambda x: x.relu().sin(), torch.randn(3))
    tag(program, "relu")
    assert not run(dialect(relu=becomes(aten.clamp.default, 0), sin=lambda node, _: None), program)


def test_a_replacement_is_not_substituted_again():
    program = export(torch.sin, torch.randn(3))
    assert run(dialect(sin=becomes(aten.sin.default)), program)
    assert count(program) == {"sin": 1}


def test_a_second_registration_in_one_class_is_an_error():
    with pytest.raises(PomonaError, match="already has a substitution"):
        dialect(relu=becomes(aten.abs.default)).register_dialect_substitution(aten.relu.default)(lambda node, _: None)


def test_the_base_class_takes_no_registration():
    with pytest.raises(PomonaError, match="on a subclass"):
        AtenToDialectPass.register_dialect_substitution(aten.relu.default)(lambda node, _: None)


def test_siblings_share_nothing_and_a_subclass_inherits_and_overrides():
    parent = dialect(relu=becomes(aten.abs.default))
    child, sibling = dialect(parent, relu=becomes(aten.neg.default)), dialect()
    parent.register_dialect_substitution(aten.sin.default)(becomes(aten.cos.default))
    for cls, expected in ((parent, {"abs", "cos"}), (child, {"neg", "cos"}), (sibling, {"relu", "sin"})):
        program = export(lambda x: x.relu().sin(), torch.randn(3))
        run(cls, program)
        assert set(count(program)) == expected


def repack(node, dialect_pass):
    x, weight = node.args
    packed = dialect_pass.add_constant("packed", dialect_pass.constant_value(weight) * 2)
    scratch = dialect_pass.add_scratch_buffer("scratch", (2, 4), torch.float32)
    return DialectNodeSpec(aten.addmm.default, (scratch, x, packed), {"alpha": 0.5})


def two_products():
    return Fn(
        lambda m, x: torch.mm(torch.mm(x.clone(), m.first), m.second), first=parameter(4, 4), second=parameter(4, 4)
    )


def test_a_substitution_adds_constants_and_scratch_buffers():
    model, x = two_products(), torch.randn(2, 4)
    program = export(model, x)
    assert run(dialect(mm=repack), program)
    assert (list(program.state_dict), len(program.constants)) == ([], 4)
    assert program.graph_signature.non_persistent_buffers == ("scratch", "scratch_1")
    check(program, model, x)
    check(program.run_decompositions({}), model, x)


def test_the_pass_runs_in_executorchs_pipeline_after_another():
    model, x = two_products(), torch.randn(2, 4)
    edge = to_edge(export(model, x))
    edge = edge.transform([RemoveNoOpsPass(), dialect(mm=repack)(edge.exported_program())])
    assert count(edge.exported_program()) == {"addmm": 2}
    check(edge.exported_program(), model, x)
    assert edge.to_executorch().buffer


def test_a_body_is_substituted_but_cannot_add_an_input():
    def model(x):
        return torch.cond(x.sum() > 0, torch.relu, torch.sin, (x,))

    program = export(model, torch.randn(3))
    assert run(dialect(relu=becomes(aten.clamp.default, 0)), program)
    assert [set(count(body)) for body in program.graph_module.children()] == [{"clamp"}, {"sin"}]
    with pytest.raises(PomonaError, match="top-level"):
        run(dialect(sin=lambda node, self: self.add_constant("one", torch.ones(1))), program)
