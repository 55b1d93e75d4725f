"""PyTorch's own samples for each operator that a table covers. No result may differ from eager's."""

import random

import opinfo
import pytest
import torch
from harness import on_both

SLICES = 40


def names(part):
    everything = sorted(opinfo.operators())
    random.Random(0).shuffle(everything)
    return everything[part::SLICES]


@on_both
def test_a_seeded_slice_of_the_samples_equals_eager(backend):
    batches = [
        [s for t in (torch.float32, torch.int32) for s in opinfo.samples(backend, name, t, 2)] for name in names(0)
    ]
    lowered, _ = opinfo.run(backend, [sample for batch in batches for sample in batch])
    assert lowered >= 10


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("part", range(SLICES))
def test_samples_of_every_dtype_equal_eager(backend, part):
    lowered = 0
    for name in names(part):
        counts = {dtype: 10 if dtype == torch.float32 else 2 for dtype in opinfo.DTYPES}
        batch = [sample for dtype, count in counts.items() for sample in opinfo.samples(backend, name, dtype, count)]
        lowered += opinfo.run(backend, batch)[0] if batch else 0
    assert lowered
