import numpy as np
import pytest
from harness import partitioner

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tools.export import export

from ..frontends.hub.encoders.test_sentences import embedder
from ..tools.conftest import cli  # noqa: F401

TEXTS = ["a b", "", "the b of Ä. " * 30, *(" ".join(["b", "the", "a"] * count) for count in range(1, 12))]


@pytest.fixture(scope="module", params=["mlx", pytest.param("coreai", marks=pytest.mark.slow)])
def models(request, tmp_path_factory):
    theirs = embedder(folder := tmp_path_factory.mktemp("embedder"))
    theirs.prompts, theirs.default_prompt_name, theirs.max_seq_length = {"query": "of ", "note": "the "}, "note", 24
    theirs.save(str(folder))
    report = export(import_pretrained(folder, max_batch=4), partitioner(request.param), folder / "m.pte", check=False)
    assert (report.partitions, report.operators_outside) == (1, 0)
    return pomona.load(report.file), theirs


@pytest.mark.parametrize("options", [{}, {"prompt_name": "query"}, {"prompt": "a a "}, {"prompt": ""}], ids=str)
def test_texts_of_any_length_and_number_get_their_librarys_embeddings(models, options):
    ours, theirs = models
    found = pomona.embed(ours, TEXTS, **options)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, theirs.encode(TEXTS, **options), atol=1e-5)


def test_one_text_gives_one_vector_and_none_gives_no_rows(models):
    ours, theirs = models
    np.testing.assert_allclose(pomona.embed(ours, "a b"), theirs.encode("a b"), atol=1e-5)
    assert pomona.embed(ours, []).shape == (0, 8)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([3], {}, "must be a text"),
        (["a"], {"prompt_name": "title"}, "no prompt 'title'. It has note, query"),
        (["a"], {"batch": 2}, "no option 'batch'"),
    ],
)
def test_bad_input_says_why(models, texts, options, message):
    with pytest.raises(pomona.PomonaError, match=message):
        pomona.embed(models[0], texts, **options)


def test_a_language_model_is_not_an_embedder(exported):
    with pytest.raises(pomona.PomonaError, match="it is for text-generation"):
        pomona.embed(pomona.load(exported().path), ["a"])


def test_the_command_takes_arguments_or_the_lines_of_a_file(models, cli, tmp_path):  # noqa: F811
    ours, theirs = models
    data = cli("embed", ours.path, "a b", "the", "--prompt-name", "query", "--json", status=0).data
    np.testing.assert_allclose(data["embeddings"], theirs.encode(["a b", "the"], prompt_name="query"), atol=1e-5)
    (lines := tmp_path / "my notes.txt").write_bytes("\ufeffa b\r\n\r\nthe\r\n".encode())
    cli("embed", ours.path, "--file", lines, "-o", tmp_path / "out.npy", status=0)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), theirs.encode(["a b", "the"]), atol=1e-5)
