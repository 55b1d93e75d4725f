"""Weights that are large enough to wait on disk, and to be stored in pieces."""

import copy
import gc
import hashlib
import json
import pickle
import tempfile
import tracemalloc

import pytest
import torch
from coreai import authoring
from executorch.exir import to_edge_transform_and_lower
from harness import Function, assert_same, export, lower, on_both, partitioner

import pomona
from pomona.backends.private.spool import CHUNK, PIECE, Spool
from pomona.compile_specs.coreai_pte import SavedProgram, extract_assets
from pomona.tools.contents import inspect_file
from pomona.tools.lowering import lower_to_file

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


@on_both
def test_a_file_has_large_data_in_pieces_and_its_lowering_leaves_no_weight_behind(backend, tmp_path):
    layers = {name: torch.nn.Linear(1031, 2100) for name in ("first", "second")}
    model, x = Function(lambda m, x: m.first(x) * m.second(x), **layers), torch.randn(2, 1031)
    program = export(model, [x], [{0: torch.export.Dim("n", max=4)}])
    lower_to_file(program, partitioner(backend), path := tmp_path / "model.pte")
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is torch.Tensor and 4200 in each.shape]
    assert max(map(len, SavedProgram(path).file.named_data.buffers)) == PIECE
    for _ in range(2):  # Core AI's second load finds the asset in its cache.
        assert_same(pomona.load(path)(x), model(x))


def test_an_asset_in_pieces_is_extracted_as_apples_own_writer_saves_it(table, tmp_path):
    pomona.save(lower("coreai", export(table, [IDS])).program, tmp_path / "model.pte")
    (ours,), theirs = extract_assets(tmp_path / "model.pte", tmp_path), tmp_path / "theirs.aimodel"
    with authoring.Context():
        authoring.AIModelAsset.load(ours).program.save_asset(theirs)
    for folder in (ours, theirs):
        assert {each.name for each in folder.iterdir()} == {"main.hash", "main.mlirb", "metadata.json"}
        assert (folder / "main.hash").read_bytes() == hashlib.sha256((folder / "main.mlirb").read_bytes()).digest()
    own, dated = (json.loads((folder / "metadata.json").read_text()) for folder in (ours, theirs))
    assert dated == {**own, "creationDate": dated["creationDate"]}


@pytest.mark.parametrize(("backend", "sidecar"), [("mlx", False), ("mlx", True), ("coreai", False)])
def test_damage_in_a_later_piece_is_found(table, tmp_path, backend, sidecar):
    pomona.save(lower(backend, export(table, [IDS]), uses_sidecar=sidecar).program, path := tmp_path / "model.pte")
    assert_same((kept := pomona.load(path))(IDS), table(IDS), 0)
    file = next(tmp_path.glob("*.ptd")) if sidecar else path
    data = bytearray(file.read_bytes())
    data[data.index(table.weight[-1].detach().numpy().tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(pomona.PomonaError, match="does not match"):
        pomona.load(path)(IDS)
    assert_same(kept(IDS), table(IDS), 0)


def test_spooled_data_outlives_its_spool_and_can_be_copied():
    spool, first, second = Spool(), b"a" * CHUNK, b"bc" * CHUNK + b"d"
    held = [*spool.entries("key", (first, second)).values()]
    copies = copy.deepcopy(held)
    del spool, held
    assert [each.to_bytes() for each in copies] == pickle.loads(pickle.dumps(copies)) == [first, second]


def test_a_temporary_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(pomona.PomonaError, match="TMPDIR"):
        Spool().entries("key", [bytes(CHUNK)])
