"""Each style of transformers' plans splits a model exactly. Importing compares the ranks together with transformers."""

import pytest
import small_families

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.frontends.hub.language import splitting

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def saved(folder, family, **settings):
    small_families.small_model(family, **settings).save_pretrained(folder)
    return folder


def weight_bytes(imported):
    return sum(each.nbytes for each in imported.program.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("phi", HEADS),  # Biases.
        ("phi3", HEADS),  # Joined projections, which are gathered.
        ("gemma3_text", HEADS),  # A scaled, tied embedding.
        ("gpt_neox", {}),
        ("qwen3_moe", HEADS),
        ("deepseek_v3", {}),
        ("granite_swa", HEADS),  # A sink for each head.
    ],
)
def test_each_rank_has_about_half(tmp_path, family, settings):
    imported = import_pretrained(saved(tmp_path, family, **settings), shards=2, max_context=16)
    assert [weight_bytes(each) < 0.6 * weight_bytes(imported) for each in imported.shards] == [True, True]


@pytest.mark.slow
def test_a_split_that_changes_the_result_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "_add_up", splitting._sum_results)  # Every rank adds the bias.
    with pytest.raises(pomona.PomonaError, match="in 2 shards would differ from transformers"):
        import_pretrained(saved(tmp_path, "phi", **HEADS), shards=2, max_context=16)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shards": 3}, r"has 4 heads of q_proj and 2 heads of k_proj.* The counts that do are 1, 2\."),
        ({"shards": 4}, r"has 2 heads of k_proj and 2 heads of v_proj\. The counts that do are 1, 2\."),
        ({"shards": 2, "quantize": "int4", "group_size": 64}, r"groups of 64 in a row of o_proj.* do are 1\."),
        ({"shards": 0}, "1 or more"),
    ],
)
def test_a_count_that_does_not_divide_lists_those_that_do(tmp_path, options, cause):
    with pytest.raises(pomona.PomonaError, match=cause):
        import_pretrained(saved(tmp_path, "llama", **HEADS), max_context=16, **options)


def test_a_model_with_no_plan_is_refused(tmp_path):
    with pytest.raises(pomona.PomonaError, match="transformers has no plan to split the layers"):
        import_pretrained(saved(tmp_path, "gpt2"), shards=2, max_context=16)
