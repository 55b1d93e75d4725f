"""Where a model runs, what its load prints, and how many shapes the runtime sees."""

import os

import numpy as np
import pytest
import torch
from coreai.runtime import SpecializationOptions
from coreai_samples import FORMATS

import pomona
from pomona.compile_specs.coreai_manifest import Extent
from pomona.runtime_bridge.coreai import logs
from pomona.runtime_bridge.coreai.calls import extent_length


def test_a_model_says_where_it_runs():
    is_system = SpecializationOptions.is_supported()
    for asked, wanted in ((None, "gpu"), ("CPU", "cpu"), ("neural_engine", "neural-engine")):
        (found,) = pomona.load(FORMATS / "coreai_v1.pte", compute=asked).placements
        assert (found.is_system, found.compute) == (is_system, wanted if is_system else "cpu")
    assert pomona.load(FORMATS / "mlx_v1.pte").placements == []


@pytest.mark.parametrize(
    ("name", "compute", "message"), [("coreai", "tpu", "one of gpu"), ("mlx", "gpu", "no Core AI")]
)
def test_a_compute_unit_that_cannot_apply_is_refused(name, compute, message):
    with pytest.raises(pomona.PomonaError, match=message):
        pomona.load(FORMATS / f"{name}_v1.pte", compute=compute)


def test_the_runtime_prints_nothing_and_other_output_is_kept(capfd):
    pomona.load(FORMATS / "coreai_v2.pte")(torch.tensor([4, 0]))
    with logs.diverted():
        os.write(2, b"from another thread\n")
    assert capfd.readouterr() == ("", "from another thread\n")


def test_the_lengths_of_a_cache_double():
    lengths = {end: extent_length(Extent(0, 1, 3000), np.array([end - 1])) for end in range(1, 3001)}
    assert set(lengths.values()) == {32, 64, 128, 256, 512, 1024, 2048, 3000}
    assert all(end <= length for end, length in lengths.items())
