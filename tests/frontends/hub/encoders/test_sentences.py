import json

import pytest
import torch
import transformers
from harness import assert_same, lower

from pomona import PomonaError
from pomona.frontends.hub import export_pretrained, import_pretrained

from ....tools import tiny_models

TEXTS = ["a b b a b", "b", "a a"]


def embedder(folder, pooling="mean"):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    settings = {**tiny_models.SIZES, "num_hidden_layers": 1, "max_position_embeddings": 32, "initializer_range": 0.2}
    tiny_models.save(folder / "bert", transformers.AutoModel, "bert", **settings)
    words = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "the", "of", "."])}
    transformers.BertTokenizer(words).save_pretrained(folder / "bert")
    pool = modules.Pooling(32, pooling)
    parts = [modules.Transformer(str(folder / "bert")), pool, modules.Dense(pool.get_embedding_dimension(), 8)]
    (model := SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu")).save(str(folder))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mlx", "coreai"])
def test_each_kind_of_pooling_is_in_the_one_delegate(tmp_path, backend):
    model = embedder(tmp_path, ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
    lowered = lower(backend, export_pretrained(tmp_path))
    assert lowered.calls == (1, 0), lowered.refusals
    inputs = model.tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert_same(lowered.load()(**inputs), model.encode(TEXTS, convert_to_tensor=True))


def test_an_embedder_has_its_pooling_dense_layer_and_norm_and_its_loss_is_a_cosine(tmp_path):
    model, imported = embedder(tmp_path), import_pretrained(tmp_path, quantize="int4")
    inputs = model.tokenizer(TEXTS, padding=True, return_tensors="pt")
    vectors = imported.program.module()(inputs.input_ids, inputs.attention_mask, inputs.token_type_ids)
    cosines = (vectors.detach() * model.encode(TEXTS, convert_to_tensor=True)).sum(1)
    assert 0.9 < imported.loss.least_cosine < imported.loss.cosine < 0.9999 and "cosine of 0.9" in str(imported.loss)
    assert float(cosines.mean()) == pytest.approx(imported.loss.cosine, abs=0.03)
    assert imported.tokenizer.encode("a b") == [2, 4, 5, 3] and imported.task.preprocessing["max_seq_length"] == 32


def test_the_hidden_states_are_there_on_request_and_foreign_modules_are_refused(tmp_path):
    embedder(tmp_path)
    parts = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([*parts[:-1], {**parts[-1], "type": "own.Normalize"}]))
    with pytest.raises(PomonaError, match="remote code"):
        export_pretrained(tmp_path)
    ids = torch.ones(2, 3, dtype=torch.int64)
    assert export_pretrained(tmp_path, task="feature-extraction").module()(ids, ids, ids).shape == (2, 3, 32)
