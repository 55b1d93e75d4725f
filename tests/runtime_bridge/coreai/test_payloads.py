"""Damaged and stored Core AI payloads."""

import copy
import random
import struct

import pytest
import torch
from coreai_samples import FORMATS, cache_calls, cache_model, fetcher, lower_sample, sample_model
from harness import assert_same

import pomona
from pomona import PomonaError
from pomona.compile_specs.coreai_pte import extract_assets, read_manifests
from pomona.compile_specs.envelope import COREAI_PAYLOAD
from pomona.runtime_bridge.coreai import open_engine
from pomona.runtime_bridge.registry import native

IDS = torch.tensor([4, 0])
ODD_VALUES = [None, True, 0, 1, -1, 2, 7, 2**31, 2**63 - 1, -(2**63), 0.5, float("nan"), "", "main", "int8", "float32"]
ODD_VALUES += ["../x", "input_0", "state_total", b"x", [], {}, [[]], [0, 0, 2], ["pow", 9, 2**60], ["floordiv", 1, 0]]


@pytest.fixture(scope="module")
def lowered():
    return lower_sample()


def edited(lowered, edit):
    body = COREAI_PAYLOAD.open(lowered.payloads[0])
    edit(body)
    return COREAI_PAYLOAD.seal(body)


@pytest.mark.parametrize("name", [f"coreai_v{n}{form}.pte" for n in (1, 2, 3) for form in ("", "_sidecar")])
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
        (lambda data: data[:-5], "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data[:4] + struct.pack("<I", 4) + data[8:], "version 4, newer than 3"),
    ],
)
def test_a_damaged_frame_names_the_cause(lowered, damage, message):
    with pytest.raises(PomonaError, match=message):
        open_engine(damage(lowered.payloads[0]), fetcher(lowered), native().Session())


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
        (lambda body: body.pop("state"), "wrong form"),
    ],
)
def test_an_altered_manifest_names_the_cause(lowered, edit, message):
    with pytest.raises(PomonaError, match=message):
        open_engine(edited(lowered, edit), fetcher(lowered), native().Session())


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


def places(node):
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [place for key in keys for place in [(node, key), *places(node[key])]]


def mutated(payload, chance):
    """Most mutations get a correct checksum again, so that they reach what lies behind it."""
    if chance.random() < 0.1:
        start = chance.randrange(len(payload))
        return payload[:start] + chance.randbytes(chance.randrange(4)) + payload[start + chance.randrange(4) :]
    body = COREAI_PAYLOAD.open(payload)
    for _ in range(chance.choice([1, 1, 2])):
        (node, key), (other, other_key) = chance.choices(places(body), k=2)
        if chance.random() < 0.15:
            del node[key]
        else:
            node[key] = copy.deepcopy(other[other_key] if chance.random() < 0.2 else chance.choice(ODD_VALUES))
    return COREAI_PAYLOAD.seal(body)


def test_ten_thousand_mutated_payloads_run_or_raise(lowered):
    chance, fetch, outcomes = random.Random(0), fetcher(lowered), {"ran": 0, "refused": 0}
    session = native().Session()
    intact = open_engine(lowered.payloads[0], fetch, session)  # Keeps the asset loaded.
    for _ in range(10_000):
        try:
            open_engine(mutated(lowered.payloads[0], chance), fetch, session)([IDS], session)
            outcomes["ran"] += 1
        except PomonaError:
            outcomes["refused"] += 1
    assert min(outcomes.values()) > 500
    assert_same(intact([IDS], native().Session()), sample_model()(IDS))
