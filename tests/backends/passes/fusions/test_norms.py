"""Written-out RMS norm and layer norm."""

import pytest
import torch
from torch.export import Dim

from pomona.backends.passes import FuseLayerNormPass, FuseRMSNormPass

from ..pass_checks import FORMS, Fn, apply, check, count, export, find, parameter, rewritten, tag

EPS = 1e-3


def mean(x):
    return x.mean(-1, keepdim=True)


def normed(x):
    return x * torch.rsqrt(mean(x.pow(2)) + EPS)


RMS_FORMS = {
    "plain": lambda m, x: m.w * normed(x),
    "swapped": lambda m, x: torch.rsqrt(EPS + x.square().mean(2, True)) * x * m.w,
    "self_product": lambda m, x: x / (mean(x * x) + EPS).sqrt() * m.w,
    "one_over_root": lambda m, x: x * (1 / (mean(x**2) + EPS).sqrt()) * m.w,
    "power": lambda m, x: x * (mean(x**2) + EPS).pow(-0.5) * m.w,
    "one_plus_weight": lambda m, x: normed(x) * (1 + m.w),
}
CAST_FORMS = {
    "llama": lambda m, x: m.w * normed(x.float()).to(x.dtype),
    "weight_inside": lambda m, x: (m.w * normed(x.float())).to(x.dtype),
    "t5": lambda m, x: m.w * (x * torch.rsqrt(mean(x.float().pow(2)) + EPS)).to(x.dtype),
}


@pytest.mark.parametrize("form", ["predispatch", "edge"])
@pytest.mark.parametrize("name", RMS_FORMS)
def test_each_spelling_becomes_one_rms_norm_with_its_weight(name, form):
    program = rewritten(Fn(RMS_FORMS[name], w=parameter(8)), torch.randn(2, 3, 8), by=FuseRMSNormPass, form=form)
    (norm,) = find(program, "rms_norm")
    assert program.graph.output_node().all_input_nodes == [norm]
    assert norm.args[0].op == "placeholder"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(CAST_FORMS, [torch.half, torch.bfloat16, torch.half], strict=True))
)
def test_the_casts_around_a_half_precision_norm_go(name, dtype, form):
    model, x = Fn(CAST_FORMS[name], w=parameter(8, dtype=dtype)), (torch.randn(2, 3, 8) * 300).to(dtype)
    assert count(rewritten(model, x, by=FuseRMSNormPass, form=form)) == {"rms_norm": 1}


def test_a_norm_without_weight_fuses_for_every_length():
    program = rewritten(normed, torch.randn(3, 8), by=FuseRMSNormPass, dynamic=({0: Dim("n", max=9)},))
    assert count(program) == {"rms_norm": 1}
    check(program, normed, torch.randn(9, 8))


def test_a_later_view_still_finds_the_strides_that_it_needs():
    model = Fn(lambda m, x: (m.w * normed(x.transpose(0, 1))).transpose(0, 1).view(-1), w=parameter(8))
    (norm,) = find(rewritten(model, torch.randn(2, 3, 8), by=FuseRMSNormPass), "rms_norm")
    assert norm.args[2].name == "p_w"


RMS_NEAR_MISSES = {
    "other_axis": lambda x, y: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + EPS),
    "two_axes": lambda x, y: x * torch.rsqrt(x.pow(2).mean((0, 1), keepdim=True) + EPS),
    "no_keepdim": lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1) + EPS),
    "two_inputs": lambda x, y: y * torch.rsqrt(mean(x.pow(2)) + EPS),
    "mixed_square": lambda x, y: x * torch.rsqrt(mean(x * y).abs() + EPS),
    "fourth_power": lambda x, y: x * torch.rsqrt(mean(x.pow(4)) + EPS),
    "scaled_epsilon": lambda x, y: x * torch.rsqrt(torch.add(mean(x.pow(2)), EPS, alpha=100)),
    "epsilon_is_an_input": lambda x, y: x * torch.rsqrt(mean(x.pow(2)) + y[0, 0].abs()),
    "statistic_is_returned": lambda x, y: (x * torch.rsqrt((power := mean(x.pow(2))) + EPS), power),
    "rounded_statistic": lambda x, y: x * torch.rsqrt(mean(x.half().float().pow(2)) + EPS),
    "float16_overflows": lambda x, y: normed((x * 300).half()),
    "written_between": lambda x, y: torch.rsqrt(mean(x.pow(2)) + EPS) * x.add_(1),
}


@pytest.mark.parametrize("name", RMS_NEAR_MISSES)
def test_a_near_miss_is_not_an_rms_norm(name):
    program = export(RMS_NEAR_MISSES[name], torch.randn(8, 8), torch.randn(8, 8), form="predispatch")
    assert not FuseRMSNormPass()(program.graph_module).modified


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, g: normed(x) * g,
        lambda m, x, g: normed(x) * (m.w + g),
        lambda m, x, g: normed(x) * m.w[:, None],
        lambda m, x, g: normed(x) * m.w.double(),
        lambda m, x, g: (y := normed(x)) * m.w + y,
    ],
)
def test_a_factor_that_is_no_weight_stays_outside(function):
    program = rewritten(Fn(function, w=parameter(8)), torch.randn(8, 8), torch.randn(8), by=FuseRMSNormPass)
    assert [norm.args[2] for norm in find(program, "rms_norm")] == [None]


@pytest.mark.parametrize("name", ["pow", "mean", "add", "rsqrt", "mul"])
def test_a_fusion_never_swallows_a_tagged_node(name):
    program = export(normed, torch.randn(2, 8))
    tag(program, name)
    assert count(apply(program, FuseRMSNormPass))["rms_norm"] == 0


def test_a_body_under_autocast_is_left_alone():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return normed(x)

    assert not FuseRMSNormPass()(export(model, torch.randn(2, 8), form="predispatch").graph_module).modified


LAYER_FORMS = {
    "shared_difference": lambda m, x: m.w * ((d := x - mean(x)) / torch.sqrt(mean(d * d) + EPS)) + m.b,
    "repeated_difference": lambda m, x: m.b + (x - (u := mean(x))) / (mean((x - u).pow(2)) + EPS).sqrt() * m.w,
    "variance": lambda m, x: (x - mean(x)) * torch.rsqrt(x.var(-1, unbiased=False, keepdim=True) + EPS) * m.w + m.b,
    "correction": lambda m, x: (x - mean(x)) * torch.rsqrt(x.var(-1, correction=0, keepdim=True) + EPS) * m.w + m.b,
}


@pytest.mark.parametrize("by", [(FuseLayerNormPass,), (FuseRMSNormPass, FuseLayerNormPass)])
@pytest.mark.parametrize("name", LAYER_FORMS)
def test_each_spelling_becomes_one_layer_norm(name, by):
    model = Fn(LAYER_FORMS[name], w=parameter(8), b=parameter(8))
    assert count(rewritten(model, torch.randn(2, 3, 8) + 2, by=by)) == {"layer_norm": 1}


def test_a_half_precision_layer_norm_loses_its_casts():
    def function(m, x):
        return LAYER_FORMS["variance"](m, x.float()).half()

    model = Fn(function, w=parameter(8, dtype=torch.half), b=parameter(8, dtype=torch.half))
    assert count(rewritten(model, torch.randn(2, 8).half(), by=FuseLayerNormPass)) == {"layer_norm": 1}


def test_a_scale_after_the_bias_stays_outside():
    model = Fn(lambda m, x: (normed(x - mean(x)) + m.b) * m.w, w=parameter(8), b=parameter(8))
    assert count(rewritten(model, torch.randn(2, 8), by=FuseLayerNormPass)) == {"layer_norm": 1, "mul": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x - mean(x)) / (x.var(-1, keepdim=True) + EPS).sqrt(),
        lambda x, y: (x - mean(x)) / (x.var(-1, correction=0, keepdim=True).sqrt() + EPS),
        lambda x, y: (x - mean(x)) / (y.var(-1, correction=0, keepdim=True) + EPS).sqrt(),
        lambda x, y: normed(x - mean(y)),
        lambda x, y: normed(mean(x) - x),
        lambda x, y: normed(x - x.mean(0, keepdim=True)),
    ],
)
def test_a_near_miss_is_not_a_layer_norm(function):
    assert not FuseLayerNormPass()(export(function, torch.randn(8, 8), torch.randn(8, 8)).graph_module).modified
