import pytest
import torch
from harness import Function, assert_same, export, lower, on_both
from torch import nn

from pomona.errors import PomonaError
from pomona.frontends.quantization.affine import replace_weights
from pomona.frontends.quantization.calibration import quantized
from pomona.frontends.quantization.recipe import WIDTHS, Recipe
from pomona.frontends.quantization.selection import select


def quantize(program, *recipe):
    selection = select(program, Recipe(*recipe))
    replace_weights(program, packed := quantized(selection.weights))
    program.validate()
    return {weight.names[0]: each for weight, each in packed.items()}, selection.summary(None)


def test_only_weights_that_divide_into_groups_change_and_the_module_does_not():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(64, 24), nn.Linear(24, 4))
    x = torch.randn(2, 64)
    program, before = export(model, [x]), model(x)
    packed, summary = quantize(program, 4)
    assert list(packed) == ["1.weight"] and torch.equal(model(x), before)
    expected = torch.func.functional_call(model, {"1.weight": packed["1.weight"].unpack()}, x)
    assert torch.equal(program.module()(x), expected) and not torch.equal(expected, before)
    assert summary.describe_left().splitlines() == [
        "0.weight (16 bytes): no linear, embedding or expert",
        "2.weight (384 bytes): rows of 24 do not divide into groups of 32",
    ]


def test_a_pattern_names_whole_parts_of_a_path_and_the_last_one_decides():
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12))), torch.randn(1, 32)
    packed, summary = quantize(export(model, [x]), 4, 32, {"1?": 6, "1": 8, "11": "float"})
    assert [each.bits for each in packed.values()] == [4, 8, *[4] * 8, 6]
    assert [(each.name, each.reason) for each in summary.left] == [("11.weight", "as asked")]
    with pytest.raises(PomonaError, match="'head', which matches no weight"):
        quantize(export(model, [x]), 4, 32, {"head": 8})


@on_both
def test_every_width_equals_eager_and_stays_packed(backend):
    def run(m, ids):
        return [layer(table(ids)) for table, layer in zip(m.tables, m.layers, strict=True)]

    tables, layers = (nn.ModuleList(kind(256, 256) for _ in WIDTHS) for kind in (nn.Embedding, nn.Linear))
    ids = torch.tensor([3, 255, 0])
    program = export(Function(run, tables=tables, layers=layers), [ids])
    quantize(program, 4, 64, {str(place): bits for place, bits in enumerate(WIDTHS)})
    lowered = lower(backend, program)
    assert lowered.calls == (1, 0)
    assert_same(lowered.load()(ids), program.module()(ids))
    stored = WIDTHS if backend == "mlx" else (4, 4, 8, 8, 8)
    assert len(lowered.program.buffer) < sum(2 * 256 * 256 * (bits + 1) / 8 for bits in stored) + 24_000
