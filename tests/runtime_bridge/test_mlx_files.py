"""Sidecars, damage and stored formats of the MLX backend."""

import functools
import itertools
import random
import shutil
import struct
from pathlib import Path

import mlx_samples
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from executorch.runtime import Runtime
from harness import assert_same, export, lower, partitioner
from mlx_samples import CALLS, sealed

import pomona
from pomona.compile_specs.envelope import MLX_PAYLOAD

X = torch.ones(2, 16)


@functools.cache
def sample():
    return lower("mlx", mlx_samples.exported())


@functools.cache
def with_sidecar(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(16, 32)
    return model, lower("mlx", export(model, [X]), uses_sidecar=True).program


def saved(folder, seed=0):
    folder.mkdir(exist_ok=True)
    before = set(folder.glob("*.ptd"))
    pomona.save(with_sidecar(seed)[1], folder / f"{seed}.pte")
    (sidecar,) = set(folder.glob("*.ptd")) - before
    return folder / f"{seed}.pte", sidecar


def load_with_payload(folder, payload):
    file = deserialize_pte_binary(sample().program.buffer)
    file.program.backend_delegate_data[0].data = payload
    (folder / "changed.pte").write_bytes(bytes(serialize_pte_binary(file)))
    return pomona.load(folder / "changed.pte")


def test_two_models_share_a_folder_and_can_be_moved(tmp_path):
    paths = [saved(tmp_path / "build", seed)[0] for seed in (0, 1)]
    assert str(tmp_path).encode() not in paths[0].read_bytes()
    moved = (tmp_path / "build").rename(tmp_path / ("my módels " + "x" * 240))
    for seed in (0, 1):
        assert_same(pomona.load(moved / f"{seed}.pte")(X), with_sidecar(seed)[0](X))


def test_a_sidecar_elsewhere_is_found_by_sidecar_dir_and_by_the_stock_runtime(tmp_path):
    path, sidecar = saved(tmp_path / "weights")
    path, expected = path.rename(tmp_path / "model.pte"), with_sidecar(0)[0](X)
    with pytest.raises(pomona.PomonaError, match=f'model.pte: The sidecar "{sidecar.name}" is not in .*sidecar_dir='):
        pomona.load(path)
    assert_same(pomona.load(path, sidecar_dir=sidecar.parent)(X), expected)
    program = Runtime.get().load_program(path, data_path=sidecar)
    assert_same(program.load_method("forward").execute([X]), expected)


def test_a_changed_truncated_or_foreign_sidecar_is_refused_even_while_the_right_one_is_loaded(tmp_path):
    (path, sidecar), (_, foreign) = saved(tmp_path), saved(tmp_path, 1)
    good, loaded = sidecar.read_bytes(), pomona.load(path)
    spoiled = {
        "was changed": good[:-200] + bytes([good[-200] ^ 1]) + good[-199:],
        "truncated": good[:-200],
        "no .ptd file": b"",
        "another model": foreign.read_bytes(),
    }
    for cause, content in spoiled.items():
        sidecar.write_bytes(content)
        with pytest.raises(pomona.PomonaError, match=cause):
            pomona.load(path)
    assert_same(loaded(X), with_sidecar(0)[0](X))


def test_a_scrambled_sidecar_is_refused_or_harmless(tmp_path):
    path, sidecar = saved(tmp_path)
    good, rng, refused = sidecar.read_bytes(), random.Random(0), 0
    for _ in range(1000):
        data = bytearray(good)
        data[rng.randrange(400)] = rng.randrange(256)
        sidecar.write_bytes(data)
        try:
            assert_same(pomona.load(path)(X), with_sidecar(0)[0](X))
        except pomona.PomonaError:
            refused += 1
    assert refused > 300


def changed(payload, **fields):
    return MLX_PAYLOAD.seal({**MLX_PAYLOAD.open(payload), **fields})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda p: p[:-9], "truncated"),
        (lambda p: p[:7], "truncated"),
        (lambda p: p[:99] + bytes([p[99] ^ 4]) + p[100:], "checksum"),
        (lambda p: b"ABCD" + p[4:], "does not start with PMLX"),
        (lambda p: p[:4] + struct.pack("<I", 4) + p[8:], "version 4, newer than 3. Upgrade"),
        (lambda p: sealed(p, b"\x91" * 100_000), "nests too deeply"),
        (lambda p: sealed(p, b"\xdd\xff\xff\xff\xf0"), "longer than the payload"),
        (lambda p: changed(p, sidecar="../weights.ptd"), "leaves the folder"),
        (lambda p: changed(p, outputs=[9999]), "register that does not exist"),
        (lambda p: changed(p, steps=[["launch", [], [], False, []]]), "unknown primitive launch"),
    ],
)
def test_a_damaged_or_newer_payload_is_refused_with_the_cause(tmp_path, spoil, cause):
    with pytest.raises(pomona.PomonaError, match=cause):
        load_with_payload(tmp_path, spoil(sample().payloads[0]))


def test_an_exception_inside_mlx_becomes_an_error(tmp_path):
    (payload,) = sample().payloads
    steps = [["reshape", [0], [0, [5, 7]], False, []]]
    with pytest.raises(pomona.PomonaError, match="reshape"):
        load_with_payload(tmp_path, changed(payload, steps=steps))(*CALLS[0])


def test_a_file_with_a_flipped_bit_in_its_payload_or_weights_or_cut_short_never_answers_wrongly(tmp_path):
    good, rng, path = sample().program.buffer, random.Random(0), tmp_path / "model.pte"
    expected, start = mlx_samples.every_kind_of_step()(*CALLS[0]), good.index(b"PMLX")
    refused = 0
    for number in range(10_000):
        data, place = bytearray(good), rng.randrange(start, len(good))
        data[place] ^= 1 << rng.randrange(8)
        path.write_bytes(data if number % 10 else good[: rng.randrange(len(good))])
        try:
            assert_same(pomona.load(path)(*CALLS[0]), expected)
        except pomona.PomonaError:
            refused += 1
    assert refused > 9000


def test_a_file_of_version_2_still_runs():
    loaded, call = pomona.load(Path(__file__).parents[1] / "formats/mlx_v2.pte"), mlx_samples.CALL_OF_VERSION_2
    assert_same(loaded(*call), mlx_samples.steps_of_version_2(*call))


def test_a_file_of_version_3_still_runs():
    loaded, model = pomona.load(Path(__file__).parents[1] / "formats/mlx_v3.pte"), mlx_samples.growing_state()
    for call in mlx_samples.CALLS_OF_VERSION_3:
        assert_same(loaded(*call), model(*call))


@pytest.mark.parametrize("name", ["mlx_v1.pte", "mlx_v1_sidecar.pte"])
def test_files_of_each_format_version_still_run(tmp_path, name):
    shutil.copytree(Path(__file__).parents[1] / "formats", tmp_path / "formats")
    loaded, model = pomona.load(tmp_path / "formats" / name), mlx_samples.every_kind_of_step()
    for call in CALLS:
        assert_same(loaded(*call), model(*call))


@pytest.mark.parametrize("in_delegate", [True, False])
def test_any_damage_to_the_index_of_a_ptd_from_executorchs_own_writer_is_survived(tmp_path, in_delegate):
    options = {"uses_sidecar": True} if in_delegate else {"take_over_constant_data": False}
    edge = to_edge_transform_and_lower(export(with_sidecar(0)[0], [X]), partitioner=[partitioner("mlx", **options)])
    program, path = edge.to_executorch(ExecutorchBackendConfig(external_constants=True)), tmp_path / "model.pte"
    pomona.save(program, path)
    (sidecar,) = tmp_path.glob("*.ptd")
    good, refused = sidecar.read_bytes().rpartition(b"PSUM")[0].rpartition(b"PSUM")[0], 0  # Without `save`'s checksum.
    for place, bit in itertools.product(range(400), (1, 0x80)):
        sidecar.write_bytes(good[:place] + bytes([good[place] ^ bit]) + good[place + 1 :])
        try:
            pomona.load(path)(X)
        except pomona.PomonaError:
            refused += 1
    assert refused > 200
    sidecar.write_bytes(good)
    assert_same(pomona.load(path)(X), with_sidecar(0)[0](X))
