"""Where a model runs, what its load prints, and how many shapes the runtime sees."""

import gc
import os
import shutil

import coreai_samples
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

    monkeypatch.setattr(coreai_samples, "CACHE_LENGTH", 700)
    lengths, model = [], coreai_samples.lower_cache_model(coreai_samples.cache_model()).load()
    monkeypatch.setattr(driver.Function, "__call__", watched)
    for inputs in cache_calls([0], [255], [256], [511], [512], [699], [2, 300]):
        model(*inputs)
    assert lengths == [256, 256, 512, 512, 700, 700, 512]


def test_a_function_is_loaded_by_the_first_call_that_needs_it(monkeypatch):
    def watched(function, model, name, load=driver.Function.__init__):
        names.append(name)
        load(function, model, name)

    names = []
    monkeypatch.setattr(driver.Function, "__init__", watched)
    model = pomona.load(FORMATS / "coreai_v3_sidecar.pte")
    assert names == []
    for ids in ([1, 2, 3], [0, 1, 2]):
        model(torch.tensor(ids))
    assert names == ["main_3"]
