"""Dynamic and enumerated shapes, sizes that empty a tensor, and numbers that cross a boundary."""

import re

import pytest
import torch
import torch.nn.functional as F
from coreai_samples import manifests, program_text
from harness import Function, Rejected, assert_same, check, export, lower
from torch import nn, randn
from torch.export import Dim

from pomona import PomonaError

LENGTH = Dim("length", min=2, max=300)


def test_each_combination_is_a_static_function_and_the_weights_are_stored_once():
    layer, batch = nn.Linear(256, 256), Dim("batch", min=1, max=4)
    calls = [[randn(b, n, 256)] for b, n in [(2, 16), (1, 64), (2, 64), (1, 16)]]
    sizes = [{0: [1, 2], -2: [64, 16]}]
    lowered = check("coreai", layer, *calls, dynamic=[{0: batch, 1: LENGTH}], input_enumerations=sizes)
    text = program_text(lowered)
    assert re.findall(r"graph @(\w+)", text) == ["main_1_16", "main_1_64", "main_2_16", "main_2_64"]
    assert "?" not in text
    assert len(lowered.program.buffer) < 1.05 * layer.weight.nbytes
    with pytest.raises(PomonaError, match=r"Dimension 1 of input .* is 20, .* sizes 16, 64"):
        lowered.load()(randn(1, 20, 256))


def test_sizes_follow_the_symbols_into_every_partition():
    def model(x, y):
        halves = torch.erf(torch.cat([x, y]).relu()[::2])
        return halves * halves.shape[0]

    half = Dim("half", min=2, max=50)
    calls = [[randn(2 * n), randn(n)] for n in (4, 7)]
    options = {"exclude": torch.ops.aten.erf, "input_enumerations": [{0: [8, 14]}, None]}
    lowered = check("coreai", model, *calls, dynamic=[{0: 2 * half}, {0: half}], whole=False, **options)
    sizes = [[variant.dims[-1][2] for variant in each.variants] for each in manifests(lowered)]
    assert sizes == [[4, 7], [6, 11]]


def test_a_dimension_that_is_not_listed_stays_dynamic():
    calls, dynamic = [[randn(b, 16)] for b in (2, 3)], [{0: Dim("batch", min=2, max=4), 1: LENGTH}]
    check("coreai", lambda x: x.flatten() * x.shape[1], *calls, dynamic=dynamic, input_enumerations=[{1: [16]}])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([{1: [3]}, None], r"static \(3\)"),
        ([{0: [16, 301]}, None], "lists 301 .* range 2 to 300"),
        ([{0: [16]}, {0: [16, 32]}], "tied the two"),
        ([{0: range(2, 200)}, None], "198 combinations, and the limit is 128"),
        ([{0: [16]}], "1 entries, for 2 inputs"),
        ([{2: [16]}, None], "which has 2 dimensions"),
    ],
)
def test_a_bad_enumeration_is_refused(sizes, message):
    exported = export(torch.add, [randn(5, 3), randn(5, 3)], [{0: LENGTH}, {0: LENGTH}])
    with pytest.raises(PomonaError, match=message):
        lower("coreai", exported, input_enumerations=sizes)


def test_a_size_that_empties_a_tensor_gets_a_function_of_its_own():
    def model(past, new):
        return torch.cat([past, new]).softmax(0), past.sum(0), past * 2

    check("coreai", model, *([randn(n, 3), randn(1, 3)] for n in (4, 0, 1)), dynamic=[{0: Dim("past", max=8)}])
    check("coreai", nn.Linear(3, 2), *([randn(n, 3)] for n in (4, 0, 1)), dynamic=[{0: Dim("rows", max=8)}])


def test_a_size_that_eager_rejects_is_an_error():
    def model(x):
        return x.max() + x[1] + torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    check(
        "coreai",
        model,
        [randn(4)],
        Rejected([randn(0)]),
        Rejected([randn(1)]),
        [randn(2)],
        dynamic=[{0: Dim("n", max=8)}],
    )


def test_an_empty_tensor_that_no_function_covers_is_an_error_and_not_an_abort():
    exported = export(lambda x: x.sum(0), [randn(3, 4)], [{0: Dim("a", max=8), 1: Dim("b", max=8)}])
    loaded = lower("coreai", exported).load()
    with pytest.raises(PomonaError, match="empty"):
        loaded(randn(0, 4))
    assert_same(loaded(torch.ones(2, 5)), torch.full([5], 2.0))


def test_a_number_that_follows_from_no_tensor_of_the_partition_is_refused():
    def model(x, y):
        return torch.erf(x).sum() + y.relu() * x.shape[0]

    calls, exclude = [[randn(n), randn(3)] for n in (5, 9)], [torch.ops.aten.erf, torch.ops.aten.sum]
    lowered = check("coreai", model, *calls, dynamic=[{0: LENGTH}], whole=False, exclude=exclude)
    assert lowered.calls[0] >= 1


def test_a_size_product_beyond_32_bits_is_an_error():
    exported = export(lambda x: x / x.shape[0] ** 3, [randn(5)], [{0: Dim("n", min=2, max=4096)}])
    loaded = lower("coreai", exported).load()
    assert_same(loaded(torch.ones(10)), torch.full([10], 1e-3))
    with pytest.raises(PomonaError, match="too large for 32 bits"):
        loaded(torch.ones(2000))


def test_images_of_any_size():
    def model(m, x):
        x = m.norm(m.up(F.max_pool2d(m.down(x), 3, 2, 1, ceil_mode=True)))
        resized = F.interpolate(x, scale_factor=1.5, mode="bilinear")
        return F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3), resized, F.pad(x, (1, -1, 0, 2))

    parts = {"down": nn.Conv2d(2, 4, 3, 2, 1), "up": nn.ConvTranspose2d(4, 4, 3, 2), "norm": nn.GroupNorm(2, 4)}
    dynamic = [{axis: Dim.DYNAMIC(min=24, max=64) for axis in (2, 3)}]
    check("coreai", Function(model, **parts), [randn(1, 2, 32, 40)], [randn(1, 2, 45, 27)], dynamic=dynamic)


def test_a_reshaped_static_operand_broadcasts_against_a_dynamic_one():
    def f(x, one, row):
        wide = x[:, None] * row
        return one[:, None] + x, one[:, None] <= x, wide + row.view(1, 1, 3), wide * row[None], wide - one.view(1, 1)

    calls = [(torch.randn(n), torch.randn(1), torch.randn(3)) for n in (5, 1, 2)]
    check("coreai", f, *calls, dynamic=[{0: Dim("n", min=1, max=8)}, None, None])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a.view(1, -1).exp() - b.view(-1, 1).sin(),
        lambda a, b: torch.where(a.view(1, 1, -1) <= a.view(1, -1, 1), b.view(1, 1, -1), b.view(1, -1, 1)),
    ],
)
def test_a_row_and_a_column_of_dynamic_length_broadcast(function):
    length = {0: torch.export.Dim("n", min=1, max=9)}
    check("coreai", function, *((torch.randn(n), torch.randn(n)) for n in (7, 1, 3)), dynamic=[length, length])
