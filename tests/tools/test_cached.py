import gc

import pytest

from pomona.tools.flags.options import LoweringOptions
from pomona.tools.models import cached

from . import tiny_models


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POMONA_CACHE_DIR", str(tmp_path / "cache"))
    tiny_models.language_model(tmp_path / "my model", num_hidden_layers=1)
    tiny_models.byte_tokenizer(tmp_path / "my model")
    return tmp_path / "my model"


def test_a_model_is_exported_once_and_again_if_its_file_is_damaged(cli, folder, tmp_path):
    line = "generate", folder, "-p", "the fox", "--temperature", 0, "--max-tokens", 4
    first, second = cli(*line, status=0), cli(*line, status=0)
    assert "MLX matches eager" in first.err and "Lowering" not in second.err and first.out == second.out
    (file,) = (tmp_path / "cache").rglob("model.pte")
    assert cli("generate", file, *line[2:], status=0).out == first.out
    cli("generate", file, *line[2:], "--quantize", "int4").assert_refused("already lowered, so --quantize does not")
    file.write_bytes(file.read_bytes()[:100])
    again = cli(*line, status=0)
    assert "MLX matches eager" in again.err and again.out == first.out


def test_the_key_follows_the_checkpoint_the_options_and_pomona(folder, monkeypatch):
    def key(name=str(folder), **options):
        return cached._key(name, LoweringOptions(backend="mlx", **options))

    monkeypatch.chdir(folder.parent)
    (folder / "earlier.pte").touch()
    (text := folder.parent / "text.txt").write_text("one")
    keys = [key(), key(max_context=8), key(quantize="int4", calibration=text)]
    assert key("./my model") == keys[0]
    text.write_text("two")
    keys.append(key(quantize="int4", calibration=text))
    tiny_models.byte_tokenizer(folder, "another template")
    keys.append(key())
    (drafter := folder.parent / "drafter").mkdir()
    keys.append(key(draft_head=drafter))
    (drafter / "config.json").touch()
    keys.append(key(draft_head=drafter))
    monkeypatch.setattr(cached.pomona, "__version__", "99.0")
    assert len({*keys, key()}) == 8


@pytest.mark.slow
def test_the_size_limit_covers_exports(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("POMONA_CACHE_SIZE", "1")
    for context in (16, 24):
        cli("generate", folder, "-p", "a", "--no-chat", "--max-context", context, status=0)
        gc.collect()
    assert len(list((tmp_path / "cache").rglob("model.pte"))) == 1
