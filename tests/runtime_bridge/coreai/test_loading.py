"""Where a model runs, what its load prints, and how many shapes the runtime sees."""

import gc
import os
import shutil

import pytest
import torch
from coreai.runtime import SpecializationOptions
from coreai_samples import FORMATS, cache_calls

import pomona
from pomona.runtime_bridge.coreai import driver, logs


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


@pytest.mark.skipif(SpecializationOptions.is_supported(), reason="The system's runtime writes no temporary copy.")
def test_a_full_disk_is_named_before_the_runtime_crashes_on_it(monkeypatch, tmp_path):
    gc.collect()  # So that no earlier test's model is still loaded.
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: full)
    with pytest.raises(pomona.PomonaError, match=r"pte: Cannot write .* TMPDIR names: No space left on device"):
        pomona.load(FORMATS / "coreai_v3_sidecar.pte")


def test_the_runtime_prints_nothing_and_other_output_is_kept(capfd):
    pomona.load(FORMATS / "coreai_v2.pte")(torch.tensor([4, 0]))
    with logs.diverted():
        os.write(2, b"from another thread\n")
    assert capfd.readouterr() == ("", "from another thread\n")


def test_the_lengths_of_a_cache_double(monkeypatch):
    def watched(function, inputs, states, run=driver.Function.__call__):
        lengths.append(len(inputs["extent_0"]))
        return run(function, inputs, states)

    lengths, model = [], pomona.load(FORMATS / "coreai_v3_cache.pte")
    monkeypatch.setattr(driver.Function, "__call__", watched)
    for inputs in cache_calls([0], [31], [32], [63], [64], [99], [2, 40]):
        model(*inputs)
    assert lengths == [32, 32, 64, 64, 100, 100, 64]
