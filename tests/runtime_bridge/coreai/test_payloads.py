"""Damaged and stored Core AI payloads."""

import random
import struct

import pytest
import torch
from coreai_samples import FORMATS, cache_calls, cache_model, lower_sample, mutate, sample_model
from harness import assert_same

import pomona
from pomona import PomonaError
from pomona.compile_specs.coreai_manifest import Manifest
from pomona.compile_specs.coreai_pte import extract_assets, read_manifests
from pomona.compile_specs.envelope import COREAI_PAYLOAD

IDS = torch.tensor([4, 0])


@pytest.fixture(scope="module")
def lowered():
    return lower_sample()


def padded(body, length):
    """The engine reads no key that it does not know."""
    spare = length - len(COREAI_PAYLOAD.seal({**body, "padding": bytes(256)}))
    return COREAI_PAYLOAD.seal({**body, "padding": bytes(256 + spare)})


@pytest.fixture(scope="module")
def load_with(tmp_path_factory):
    """Loads the sample with its payload edited or damaged. That keeps its length, and so the file its layout."""
    with pytest.MonkeyPatch.context() as patch:
        seal = Manifest.to_bytes
        patch.setattr(Manifest, "to_bytes", lambda manifest: padded(COREAI_PAYLOAD.open(seal(manifest)), 8000))
        roomy = lower_sample()
    (payload,), path = roomy.payloads, tmp_path_factory.mktemp("payloads") / "model.pte"

    def load(edit=lambda body: None, damage=lambda data: data):
        body = COREAI_PAYLOAD.open(payload)
        del body["padding"]
        edit(body)
        path.unlink(missing_ok=True)
        path.write_bytes(roomy.program.buffer.replace(payload, damage(padded(body, len(payload)))))
        return pomona.load(path)

    return load


@pytest.mark.parametrize("name", [f"coreai_v{n}{form}.pte" for n in (1, 2, 3, 4) for form in ("", "_sidecar")])
def test_a_stored_file_of_each_version_runs(name):
    loaded, model = pomona.load(FORMATS / name), sample_model()
    for ids in (IDS, torch.tensor([1, 6, -2])):
        assert_same(loaded(ids), model(ids))
    with pytest.raises(PomonaError, match="out of range"):
        loaded(torch.tensor([0, 7]))


def test_a_stored_file_with_an_extent_runs():
    loaded, model = pomona.load(FORMATS / "coreai_v2_cache.pte"), cache_model()
    for inputs in cache_calls([0, 1], [40], [2]):
        assert_same(loaded(*inputs), model(*inputs))


def test_the_current_version_has_a_stored_file():
    assert read_manifests(FORMATS / f"coreai_v{COREAI_PAYLOAD.version}.pte")["forward"][0].assets[0].kind == "portable"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:8] + struct.pack("<I", len(data)) + data[12:], "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data[:4] + struct.pack("<I", 5) + data[8:], "version 5, newer than 4"),
    ],
)
def test_a_damaged_frame_names_the_cause(load_with, damage, message):
    with pytest.raises(PomonaError, match=message):
        load_with(damage=damage)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda body: body["assets"][0].update(name="../outside.aimodel"), "may leave its own"),
        (
            lambda body: body["assets"][0]["files"].update({"../x": {"size": 0, "sha256": "0" * 64}}),
            "leaves the folder",
        ),
        (lambda body: body["assets"][0]["files"].update({"/x": {"size": 0, "sha256": "0" * 64}}), "leaves the folder"),
        (lambda body: body["assets"][0]["files"].pop("main.hash"), "does not come from its files"),
        (lambda body: body["variants"][0].update(function="other"), "'other' .* does not load"),
        (lambda body: body["state"][0].update(dtype="int32"), "does not describe the function"),
        (lambda body: body["variants"][0]["extents"].append({"source": 1, "offset": 1, "most": 2}), "an extent"),
        (lambda body: body["variants"][0]["extents"].append({"source": 0, "offset": 1, "most": 2**40}), "an extent"),
        (
            lambda body: body["variants"][0]["host_values"].append({"symbol": "", "source": 9, "kind": "last"}),
            "reads no",
        ),
        (lambda body: body.pop("state"), "wrong form"),
    ],
)
def test_an_altered_manifest_names_the_cause(load_with, edit, message):
    with pytest.raises(PomonaError, match=message):
        load_with(edit)(IDS)


def test_an_altered_asset_is_refused_though_an_intact_one_is_cached(lowered, tmp_path):
    intact, data = lowered.load(), bytearray(lowered.program.buffer)
    data[data.index(b"coreai-core")] ^= 1
    (tmp_path / "model.pte").write_bytes(data)
    for use in (pomona.load, lambda path: extract_assets(path, tmp_path / "out")):
        with pytest.raises(PomonaError, match=r"checksum of .* does not match"):
            use(tmp_path / "model.pte")
    assert_same(intact(IDS), sample_model()(IDS))


@pytest.mark.parametrize(("length", "message"), [(0, "not a .pte"), (200, "truncated"), (-50, "truncated")])
def test_reading_a_cut_file_names_the_cause(lowered, tmp_path, length, message):
    (tmp_path / "model.pte").write_bytes(lowered.program.buffer[:length])
    with pytest.raises(PomonaError, match=message):
        read_manifests(tmp_path / "model.pte")


@pytest.mark.parametrize("count", [1500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_mutated_payloads_run_or_raise(load_with, count):
    chance, outcomes = random.Random(0), {"ran": 0, "refused": 0}
    intact = load_with()  # Keeps the asset loaded.
    for _ in range(count):
        try:
            load_with(lambda body: mutate(body, chance))(IDS)
            outcomes["ran"] += 1
        except PomonaError:
            outcomes["refused"] += 1
    assert min(outcomes.values()) > count / 20
    assert_same(intact(IDS), sample_model()(IDS))
