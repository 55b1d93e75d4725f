"""PyTorch's own samples for each operator that a table covers. No result may differ from eager's."""

import random

import opinfo
import pytest
import torch
from harness import on_both

SLICES = 40
BATCH = 50
MOST_REFUSED = 0.15  # Of a slice's samples.
MOST_UNEXPORTED = 0.25
# Nothing runs complex32 or a pseudo-inverse, and their many samples would use up that share.
NEVER_RUN = ("chalf", "linalg.pinv")


def names(part):
    everything = sorted(opinfo.operators())
    random.Random(0).shuffle(everything)
    return [name for name in everything[part::SLICES] if not name.startswith(NEVER_RUN)]


def sweep(backend, part, counts, **options):
    """Runs up to `counts[dtype]` samples of each operator in one slice."""
    found = [s for name in names(part) for t, count in counts.items() for s in opinfo.samples(backend, name, t, count)]
    return run(backend, found, BATCH, **options)


def dynamic_sweep(backend, part):
    return run(backend, [s for name in names(part) for s in opinfo.dynamic_samples(backend, name)], BATCH // 4)


def run(backend, found, batch, **options):
    batches = (found[start : start + batch] for start in range(0, len(found), batch))
    outcome = sum((opinfo.run(backend, each, **options) for each in batches), opinfo.Outcome())
    print(
        f"Samples: {outcome.whole} fully delegated, {outcome.partly} with a fallback, {outcome.refused} refused, "
        f"{outcome.unexported} that torch cannot export, {outcome.resized} also run at another size."
    )
    assert outcome.unexported <= MOST_UNEXPORTED * len(found), "So many would leave operators untested."
    assert not outcome.faults, "\n".join(outcome.faults)
    assert outcome.refused <= MOST_REFUSED * len(found), "So many refusals would hide a fault."
    return outcome


@on_both
def test_a_seeded_slice_of_the_samples_equals_eager(backend):
    assert sweep(backend, 0, {torch.float32: 2, torch.int32: 2}).whole >= 10


@on_both
def test_a_seeded_slice_equals_eager_at_dynamic_sizes(backend):
    assert dynamic_sweep(backend, 2).resized >= 5


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("part", range(SLICES))
def test_samples_equal_eager_at_dynamic_sizes(backend, part):
    assert dynamic_sweep(backend, part).whole


def test_a_seeded_slice_equals_eager_outside_the_delegate():
    assert sweep("mlx", 1, {torch.float64: 1, torch.int64: 1}, exclude="samples").partly >= 10


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("part", range(SLICES))
def test_samples_of_every_dtype_equal_eager(backend, part):
    assert sweep(backend, part, {**dict.fromkeys(opinfo.DTYPES, 2), torch.float32: 30}).whole


@pytest.mark.slow
@pytest.mark.parametrize("part", range(SLICES))
def test_samples_of_every_dtype_equal_eager_outside_the_delegate(part):
    assert sweep("mlx", part, {**dict.fromkeys(opinfo.DTYPES, 1), torch.float32: 4}, exclude="samples").partly
