"""The fused operators and their plain forms, and the SwiGLU fusion."""

import pytest
import torch
from torch.nn.functional import silu

from pomona.backends.passes import PLAIN_FORMS, FuseSwiGLUPass

from ..pass_checks import FORMS, check, count, export, rewritten

pomona = torch.ops.pomona
SAMPLES = {
    pomona.rope.default: lambda: (torch.randn(2, 5, 3, 8).transpose(1, 2), torch.randn(5, 8), torch.randn(5, 8)),
    pomona.rope_at.default: lambda: (torch.randn(2, 3, 5, 8), torch.randint(0, 9, (1, 5)), torch.rand(3), 1.5),
    pomona.swiglu.default: lambda: torch.randn(3, 8).chunk(2, -1),
}


@pytest.mark.parametrize("op", SAMPLES, ids=str)
def test_an_operator_agrees_with_its_fake_and_its_plain_form(op):
    inputs = SAMPLES[op]()
    torch.library.opcheck(op, inputs, test_utils=("test_schema", "test_faketensor"))
    program = export(op, *inputs, form="predispatch").run_decompositions({op: PLAIN_FORMS[op]})
    assert op._opname not in count(program)
    check(program, op, *inputs)


def test_rope_at_turns_each_pair_of_features_by_its_angle():
    x, positions, inv_freq, scale = SAMPLES[pomona.rope_at.default]()
    turned = torch.complex(x[..., :3], x[..., 3:6]) * scale * torch.exp(1j * torch.outer(positions[0], inv_freq))
    expected = torch.cat([turned.real, turned.imag, x[..., 6:]], -1)
    torch.testing.assert_close(pomona.rope_at(x, positions, inv_freq, scale), expected)


@pytest.mark.parametrize("form", FORMS)
def test_a_gated_silu_becomes_swiglu(form):
    program = rewritten(lambda gate, up: up * silu(gate), *torch.randn(2, 3, 8), by=FuseSwiGLUPass, form=form)
    assert count(program) == {"swiglu": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda gate, up: silu(gate) * up[0],
        lambda gate, up: silu(gate) * up.double(),
        lambda gate, up: gate * up.sigmoid() * gate.sin(),
        lambda gate, up: (active := silu(gate)) * up + active,
    ],
)
def test_a_near_miss_is_not_swiglu(function):
    assert not FuseSwiGLUPass()(export(function, *torch.randn(2, 3, 8), form="predispatch").graph_module).modified
