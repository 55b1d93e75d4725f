"""Weights that are large enough to wait on disk, and to be stored in pieces."""

import copy
import pickle
import tempfile
import tracemalloc

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from harness import assert_same, export, lower, on_both, partitioner

import pomona
from pomona.backends.private.spool import CHUNK, Spool
from pomona.tools.contents import inspect_file

IDS = torch.tensor([0, 4096, 8999])  # In each piece.


@pytest.fixture
def table():
    return torch.nn.Embedding(9000, 1024)


@on_both
def test_the_file_has_the_weights_as_they_were_at_lowering_and_python_holds_no_copy(backend, table, tmp_path):
    expected, path = table(IDS).detach(), tmp_path / "model.pte"
    edge = to_edge_transform_and_lower(export(table, [IDS]), partitioner=[partitioner(backend)])
    table.weight.data.zero_()
    program = edge.to_executorch()
    tracemalloc.start()
    pomona.save(program, path)
    size, (_, peak) = inspect_file(path).size, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size / 4 and size < 1.01 * table.weight.nbytes
    assert_same(pomona.load(path)(IDS), expected, 0)


@pytest.mark.parametrize("sidecar", [False, True])
def test_damage_in_a_later_piece_is_found(table, tmp_path, sidecar):
    pomona.save(lower("mlx", export(table, [IDS]), uses_sidecar=sidecar).program, path := tmp_path / "model.pte")
    assert_same((kept := pomona.load(path))(IDS), table(IDS), 0)
    file = next(tmp_path.glob("*.ptd")) if sidecar else path
    data = bytearray(file.read_bytes())
    data[data.index(table.weight[-1].detach().numpy().tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(pomona.PomonaError, match="does not match its checksum"):
        pomona.load(path)(IDS)
    assert_same(kept(IDS), table(IDS), 0)


def test_spooled_data_outlives_its_spool_and_can_be_copied():
    spool, first, second = Spool(), b"a" * CHUNK, b"bc" * CHUNK + b"d"
    held = [spool.add([each], len(each)) for each in (first, second)]
    copies = copy.deepcopy(held)
    del spool, held
    assert [each.to_bytes() for each in copies] == pickle.loads(pickle.dumps(copies)) == [first, second]


def test_a_temporary_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(pomona.PomonaError, match="TMPDIR"):
        Spool().add([bytes(CHUNK)], CHUNK)
