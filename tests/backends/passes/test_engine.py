"""What the engine does for every rule."""

import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge, to_edge_transform_and_lower

from pomona.backends import passes
from pomona.errors import PomonaError

from .pass_checks import EXACT_PASSES, apply, aten, check, count, export, listing


def pass_of(function):
    return type("Pass", (passes.RulePass,), {"rules": (passes.rule({aten.sin.default})(function),)})


@pytest.mark.parametrize(
    "offer",
    [
        lambda rewriter, node: rewriter.cast(node.args[0], torch.float64),
        lambda rewriter, node: rewriter.emit(aten.sum.default, node.args[0]),
        lambda rewriter, node: rewriter.emit(aten.t.default, rewriter.emit(aten.cos.default, node.args[0])),
        lambda rewriter, node: rewriter.emit(aten.cos.default, node.args[0]) and None,
    ],
)
def test_an_offer_of_another_dtype_shape_or_layout_leaves_no_trace(offer):
    program = export(lambda x: x.sin() + 1, torch.randn(3, 3), form="predispatch")
    before = listing(program)
    assert listing(apply(program, pass_of(offer))) == before


def test_the_rules_of_a_group_open_the_way_for_each_other():
    def model(x):
        return x.t().view(3, 2, 1).view(3, 2).t().view(6).clone().view(2, 3).sin() + x.sin()

    x = torch.randn(2, 3)
    program = export(model, x)
    group = passes.PassGroup(
        [passes.CSEPass(), passes.CollapsePermutePass(), passes.FuseViewCopyTransform(), passes.RemoveNoOpsPass()]
    )
    assert group(program.graph_module).modified
    assert count(program) == {"sin": 1, "add": 1}
    check(program, model, x, exact=True)


@pytest.mark.parametrize("member", [passes.FoldConstantsPass(), passes.CSEPass, print])
def test_a_group_takes_only_instances_of_rule_passes(member):
    with pytest.raises(PomonaError, match="instance of RulePass"):
        passes.PassGroup([member])


def messy(x):
    y = x.half().float().double().view(-1).view(3, 2).t().t().clone()
    return y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6), y.sin() + y.sin()


def test_every_pass_fits_transform_passes():
    x, config = torch.randn(2, 3), EdgeCompileConfig(_core_aten_ops_exception_list=[aten.rms_norm.default])
    transforms = [each() for each in (passes.FuseRMSNormPass, *EXACT_PASSES)]
    edge = to_edge_transform_and_lower(export(messy, x), transform_passes=transforms, compile_config=config)
    found = count(edge.exported_program())
    assert (found["rms_norm"], found["sin"], found["permute"], found["clone"], found["view"]) == (1, 1, 0, 0, 1)
    check(edge.exported_program(), messy, x)


def test_an_edge_graph_without_dim_orders_stays_valid():
    x = torch.randn(2, 3)
    edge = to_edge(export(messy, x), compile_config=EdgeCompileConfig(_skip_dim_order=True))
    edge = edge.transform([each() for each in EXACT_PASSES])
    check(edge.exported_program(), messy, x)
    assert edge.to_executorch().buffer
