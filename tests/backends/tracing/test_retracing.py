"""Programs that torch.export gives, and that are hard to trace again."""

import pytest
import torch
from harness import Rejected, check, every_entry_point, export, lower, on_both
from torch import nn, randn
from torch.export import Dim

import pomona


@on_both
@every_entry_point
def test_a_size_of_one_is_taken_where_export_recorded_a_range_from_two(backend):
    model = nn.Sequential(nn.Conv1d(3, 4, 1), nn.Softmax(-1), nn.Flatten())
    sizes = {0: Dim.DYNAMIC(min=1, max=4), 2: Dim.AUTO(max=9)}
    check(backend, model, *[[randn(n, 3, length)] for n, length in ((2, 5), (1, 3), (4, 1), (1, 1))], dynamic=[sizes])


@pytest.mark.parametrize("model", [lambda x: x.squeeze(0) * 2, lambda x: x[1] * 2, lambda x: x[:2].mean(0)])
def test_a_size_of_one_is_refused_where_the_graph_does_not_hold_for_it(model):
    loaded = lower("mlx", export(model, [randn(3, 2)], [{0: Dim.AUTO(max=4)}])).load()
    with pytest.raises(pomona.PomonaError, match="is 1, outside the exported range"):
        loaded(randn(1, 2))


@on_both
def test_a_view_does_not_depend_on_the_strides_of_a_decomposition(backend):
    def forward(table, image):
        resized = nn.functional.interpolate(table.permute(0, 3, 1, 2), image.shape, mode="bicubic", antialias=True)
        return resized.permute(0, 2, 3, 1).reshape(1, -1, 3)

    sides = {0: Dim("rows", min=2, max=8), 1: Dim("columns", min=2, max=8)}
    check(backend, forward, *[(randn(1, 4, 4, 3), randn(size)) for size in ((3, 5), (6, 2))], dynamic=[None, sides])


@on_both
def test_a_check_that_several_layers_repeat(backend):
    def forward(x):
        for _ in range(3):
            torch._check_tensor_all(x > 0)
        return x.log()

    check(backend, forward, [torch.rand(3) + 1], Rejected([-torch.rand(3)]))


@on_both
def test_a_standard_deviation_over_a_dynamic_size(backend):
    check(
        backend,
        lambda x: x / x.std(-1, keepdim=True),
        [randn(2, 5)],
        [randn(2, 9)],
        dynamic=[{1: Dim("n", min=2, max=9)}],
    )


@on_both
def test_statistics_whose_decompositions_could_fix_a_dynamic_size(backend):
    def model(x):
        return *torch.std_mean(x, 1, True, True), nn.functional.pdist(x, p=1), nn.functional.pdist(x.T)

    sizes = dict.fromkeys((0, 1), Dim.AUTO(max=9))
    check(backend, model, [randn(5, 6)], [randn(3, 9)], [randn(7, 3)], dynamic=[sizes])


@on_both
def test_a_reshaped_operand_broadcasts_over_dynamic_sizes(backend):
    def model(x, slope):
        return nn.functional.prelu(x, slope), *nn.functional.adaptive_max_pool1d(x, 4, return_indices=True)

    sizes = dict.fromkeys((0, 1), Dim.AUTO(max=9))
    check(backend, model, [randn(2, 3, 7), randn(())], [randn(4, 5, 7), randn(())], dynamic=[sizes, None])


def test_a_transposed_convolution_with_a_kernel_of_dynamic_size_falls_back():
    calls = [(randn(1, 2, 4), randn(2, 3, size)) for size in (3, 4)]
    dynamic = [None, {2: Dim("size", min=2, max=5)}]
    lowered = check("mlx", lambda x, w: torch.conv_transpose1d(x, w, padding=1), *calls, dynamic=dynamic, whole=False)
    assert "the size of its kernel is dynamic" in str(*lowered.refusals)
