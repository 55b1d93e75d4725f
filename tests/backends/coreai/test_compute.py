"""What each `compute` makes of a small Llama, read from the asset itself."""

import copy
import re
from collections import Counter

import pytest
import torch
import transformers
from coreai_samples import functions, manifests
from harness import assert_same, export, lower
from torch.export import Dim

from pomona import PomonaError
from pomona.frontends.hub.language.cached import CachedLanguageModel, CallConvention
from pomona.frontends.hub.language.state import State

LAYERS, HEADS, CONTEXT = 2, 4, 300


def tokens(*positions):
    return torch.tensor([positions]) % 50, torch.tensor(positions)


def llama(compute, **options):
    """The lowered model, and the operators of each of its functions. It is checked against eager in float32."""
    torch.manual_seed(0)
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": 2, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=96, **heads)
    source = transformers.LlamaForCausalLM(config).half().eval().requires_grad_(False)
    model = CachedLanguageModel(source, State(CONTEXT), CallConvention(takes_positions=True))
    length, eager = Dim("n", min=1, max=CONTEXT), copy.deepcopy(model).float()
    exported = export(model, tokens(0, 1, 2), [{1: length}, {0: length}])
    lowered = lower("coreai", exported, compute=compute, **options)
    assert lowered.calls == (1, 0)
    loaded = lowered.load()
    fours = [tokens(*range(start, start + 4)) for start in range(5, 297, 4)]
    for inputs in (tokens(0, 1, 2, 3), tokens(4), *fours, tokens(297), tokens(298), tokens(299), tokens(2)):
        assert_same(loaded(*inputs), eager(*inputs).half())
    return lowered, loaded


def operators(text):
    return Counter(re.findall(r"= coreai\.(?:decomposable\.broadcasting_)?(\w+)", text))


def matmuls(text):
    return [line for line in text.splitlines() if "batch_matmul" in line]


def test_the_gpu_gets_joined_half_matmuls_composites_and_a_slice_for_the_cache():
    lowered, loaded = llama("gpu")
    (text,) = functions(lowered).values()
    usual = operators(text)
    assert (usual["batch_matmul"], usual["conv2d"]) == (4 * LAYERS + 1, 0)
    assert not any("f32" in line for line in matmuls(text))
    assert (usual["slice_update"], usual["scatter_along_axis"]) == (2 * LAYERS, 0)
    called = Counter(re.findall(r"invoke @([a-z_]+)_\d", text))
    assert called == {"rms_norm": 2 * LAYERS + 1, "rope": 2 * LAYERS, "scaled_dot_product_attention": LAYERS}
    assert (usual["gather_along_axis"], manifests(lowered)[0].variants[0].failures) == (0, [])
    with pytest.raises(PomonaError, match="count up in ones"):
        loaded(*tokens(2, 0, 1))


def test_the_cpu_gets_one_function_with_wide_matmuls():
    lowered, _ = llama("cpu")
    assert [variant.function for variant in manifests(lowered)[0].variants] == ["main"]
    assert all("f16" not in line for line in matmuls(functions(lowered)["main"]))


def test_the_neural_engine_gets_static_channels_first_convolutions_and_finite_masks():
    lowered, loaded = llama("neural-engine", input_enumerations=[{1: [1, 4]}, None])
    found = functions(lowered)
    assert set(found) == {"main_1_1_upto256", "main_1_1", "main_4_4_upto256", "main_4_4"}
    for text in found.values():
        assert "?" not in text and not re.search(r"tensor<(\d+x){6}", text)
        assert "-4.000000e+04" in text and "0xFC00" not in text
        counted = operators(text)
        assert (counted["conv2d"], counted["softmax"]) == (7 * LAYERS + 1, HEADS * LAYERS)
        assert (counted["slice_update"], counted["scatter_along_axis"], counted["invoke"]) == (2 * LAYERS, 0, 0)
        # The lookup, the mask, RoPE's angles and the place in the cache are computed before the first layer.
        layers = text[text.index("conv2d") :]
        assert not re.search(r"f32|xi1>|gather|where|(->|to) tensor<[\dx]*si32>", layers)
    # A layer turns only its new keys and values, to store them, and the stored values. Some more serve all layers.
    assert operators(found["main_4_4"])["transpose"] <= 3 * LAYERS + 5
    with pytest.raises(PomonaError, match="count up in ones"):
        loaded(*tokens(7, 5, 6, 8))
