"""Assets beside the .pte: where they go, how they are found, and what damage to them gives."""

import shutil

import pytest
import torch
from coreai_samples import lower_sample, sample_model
from executorch.runtime import Runtime
from harness import assert_same

import pomona
from pomona import PomonaError

IDS = torch.tensor([4, 0])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    with pomona.coreai_sidecar_dir(folder):
        pomona.save(lower_sample(uses_sidecar=True).program, folder / "model.pte")
    assert str(folder).encode() not in (folder / "model.pte").read_bytes()
    return folder


@pytest.fixture
def moved(built, tmp_path):
    return shutil.copytree(built, tmp_path / "a folder; with $odd 'names'")


def test_files_that_move_together_still_load(moved):
    assert_same(pomona.load(moved / "model.pte")(IDS), sample_model()(IDS))


def test_sidecars_elsewhere_are_found_by_option_or_by_variable(moved, tmp_path, monkeypatch):
    alone = (moved / "model.pte").rename(tmp_path / "model.pte")
    with pytest.raises(PomonaError, match=r'sidecar "\w+\.aimodel" is not in .* sidecar_dir='):
        pomona.load(alone)
    assert_same(pomona.load(alone, sidecar_dir=moved)(IDS), sample_model()(IDS))
    monkeypatch.setenv("COREAI_SIDECAR_DIR", str(moved))
    program = Runtime.get().load_program(alone)
    assert_same(program.load_method("forward").execute([IDS]), sample_model()(IDS))


def test_with_no_folder_the_error_names_both_ways(monkeypatch):
    monkeypatch.delenv("COREAI_SIDECAR_DIR", raising=False)
    with pytest.raises(PomonaError, match=r"coreai_sidecar_dir.*COREAI_SIDECAR_DIR"):
        lower_sample(uses_sidecar=True)


def test_builds_share_a_folder_and_touch_nothing_in_it(moved, monkeypatch):
    def files():
        return {path: path.stat().st_mtime_ns for path in moved.rglob("*") if path.is_file()}

    before = files()
    monkeypatch.setenv("COREAI_SIDECAR_DIR", str(moved))
    lower_sample(uses_sidecar=True)
    assert files() == before
    lower_sample(uses_sidecar=True, input_enumerations=[{0: [2]}])
    assert files().items() > before.items()
    assert len(list(moved.iterdir())) == 3


def test_a_foreign_folder_of_the_same_name_is_not_overwritten(moved):
    (program,) = moved.glob("*/main.mlirb")
    program.write_text("mine")
    with pytest.raises(PomonaError, match="is already there"), pomona.coreai_sidecar_dir(moved):
        lower_sample(uses_sidecar=True)
    assert program.read_text() == "mine"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "main.mlirb is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "bytes in place of"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "checksum of main.mlirb"),
    ],
)
def test_a_changed_sidecar_is_refused_even_while_an_intact_one_is_loaded(built, moved, damage, message):
    intact = pomona.load(built / "model.pte")
    damage(next(moved.glob("*/main.mlirb")))
    with pytest.raises(PomonaError, match=f"has been changed, or belongs to another model: .*{message}"):
        pomona.load(moved / "model.pte")
    assert_same(intact(IDS), sample_model()(IDS))
