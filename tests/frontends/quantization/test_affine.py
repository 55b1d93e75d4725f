import pytest
import torch
from harness import export

from pomona.frontends.quantization.affine import pack, quantize_weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bits", [4, 8])
def test_each_weight_is_within_about_a_step_and_zeros_stay_zero(bits, dtype):
    weight = torch.randn(64, 64)
    weight[0], weight[1], weight[2], weight[3], weight[4, ::2] = 0, 3, weight[2].abs(), -weight[3].abs(), 0
    weight = weight.to(dtype)
    packed = pack(weight, bits, 32)
    assert -(2 ** (bits - 1)) <= packed.codes.min() and packed.codes.max() <= 2 ** (bits - 1) - 1
    groups, restored = weight.float().view(-1, 32), packed.unpack().float().view(-1, 32)
    step = 2 * groups.abs().amax(1, keepdim=True) / (2**bits - 1)
    assert ((restored - groups).abs() <= step + 2 * torch.finfo(dtype).eps * groups.abs()).all()
    assert not restored[groups == 0].any()


def test_only_weights_that_divide_into_groups_change_and_the_module_does_not():
    model = torch.nn.Sequential(torch.nn.Linear(64, 24), torch.nn.Linear(24, 4))
    x = torch.randn(2, 64)
    program, before = export(model, [x]), model(x)
    packed = quantize_weights(program, "int4")
    program.validate()
    assert list(packed) == ["0.weight"] and torch.equal(model(x), before)
    expected = torch.func.functional_call(model, {"0.weight": packed["0.weight"].unpack()}, x)
    assert torch.equal(program.module()(x), expected) and not torch.equal(expected, before)
