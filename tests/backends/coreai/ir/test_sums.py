"""Long sums stay accurate, and short ones stay one operation."""

import pytest
import torch
import torch.nn.functional as F
from coreai_samples import program_text
from harness import Function, export, lower
from torch.export import Dim

# Each takes an image [1, 2, height, width]. Sums are scaled to what a half can hold.
STATISTICS = {
    "mean": lambda x: x.mean(),
    "mean of a leading axis": lambda x: x.reshape(-1, 2).mean(0),
    "sum of axes apart": lambda x: (x / 1024).transpose(1, 2).sum((1, 3)),
    "var": lambda x: x.var(),
    "norm": lambda x: torch.linalg.vector_norm(x),
    "logsumexp": lambda x: x.logsumexp((2, 3)),
    "softmax": lambda x: (x * 16).reshape(-1, 2).softmax(0, dtype=torch.promote_types(x.dtype, torch.float32))[-1],
    "log_softmax": lambda x: (x * 4).flatten(2).log_softmax(-1)[..., 0],
    "cumsum": lambda x: (x / 1024).reshape(-1, 2).cumsum(0)[-3:],
    "instance norm": lambda x: F.instance_norm(x)[..., -1, -1],
    "group norm": lambda x: F.group_norm(x, 1)[..., -1, -1],
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True)[..., -1, -1],
    "adaptive pooling": lambda x: F.adaptive_avg_pool2d(x, (2, 1)),
    "dot": lambda x: (x / 1024).flatten() @ x.flatten(),
    "gram": lambda x: (x / 1024).flatten(2) @ x.flatten(2).mT,
    "linear": lambda x: F.linear((x / 1024).flatten(2), x.flatten(2)[0]),
}
OF_STATIC_IMAGES = {
    "layer norm": lambda x: F.layer_norm(x, x.shape[1:])[..., -1, -1],
    "rms norm": lambda x: F.rms_norm(x.flatten(1), [x.numel()])[..., -1],
    "pooling": lambda x: F.avg_pool2d(x, x.shape[2:]),
}
TOLERANCES = {torch.float32: 5e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def page(height, width, dtype):
    """Equal terms all round the same way, which is the worst case."""
    x = torch.full((1, 2, height, width), 0.9)
    x[..., : height // 4 + 1, : width // 3] = 0.1
    return x.to(dtype)


def assert_accurate(functions, dtype, sizes, dynamic=None):
    def every(x):
        return {name: function(x) for name, function in functions.items()}

    lowered = lower("coreai", export(every, [page(*sizes[0], dtype)], dynamic))
    assert lowered.calls == (1, 0)
    model = lowered.load()
    for x in (page(*size, dtype) for size in sizes):
        actual = {name: value.double() for name, value in model(x).items()}
        torch.testing.assert_close(actual, every(x.double()), rtol=TOLERANCES[dtype], atol=0)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_statistics_of_a_large_image_are_accurate(dtype):
    assert_accurate(STATISTICS | OF_STATIC_IMAGES, dtype, [(701, 523)])


def test_dynamic_sizes_are_accurate_from_the_smallest_to_the_largest():
    dims = {2: Dim("height", min=4, max=2160), 3: Dim("width", min=4, max=3840)}
    assert_accurate(STATISTICS, torch.float32, [(6, 8), (129, 5), (701, 523)], [dims])


@pytest.mark.slow
def test_statistics_of_a_4k_frame_are_accurate():
    assert_accurate(STATISTICS | OF_STATIC_IMAGES, torch.float32, [(2160, 3840)])


def test_a_short_sum_is_one_operation():
    exported = export(lambda x: x.sum(1), [torch.ones(2, 8, 3)], [{1: Dim("n", max=4096)}])
    text = program_text(lower("coreai", exported))
    assert text.count("coreai.reduce_sum") == 1 and "coreai.pad" not in text


@pytest.mark.parametrize("compute", ["gpu", "cpu"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_layers_sum_in_float32(dtype, compute):
    def model(m, x):
        return m.linear(x), m.spread(x.mT[..., None])

    layers = {"linear": torch.nn.Linear(2048, 16), "spread": torch.nn.ConvTranspose2d(2048, 4, 3)}
    model, x = Function(model, **layers).to(dtype), torch.randn(2, 5, 2048).to(dtype)
    actual = lower("coreai", export(model, [x], [{1: Dim("n", max=9)}]), compute=compute).load()(x)
    for found, exact in zip(actual, model.double()(x.double()), strict=True):
        assert (found - exact).norm() < torch.finfo(dtype).eps * exact.norm()
