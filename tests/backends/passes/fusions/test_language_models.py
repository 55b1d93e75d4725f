"""The fusions, on what transformers emits."""

import pytest
import torch
import transformers
from executorch.exir import EdgeCompileConfig, to_edge
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from pomona.backends import passes
from pomona.backends.passes import FUSIONS

from ..pass_checks import EXACT_PASSES, FORMS, Fn, apply, check, count, export, find, stored_bytes

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama": ("llama", {}),
    "llama_yarn": ("llama", {"rope_parameters": YARN}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "gemma": ("gemma", {"num_key_value_heads": 1}),
    "gemma2": ("gemma2", {"sliding_window": 4}),
    "gemma3": ("gemma3_text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
    "mistral": ("mistral", {"sliding_window": 4}),
    "phi": ("phi", {"partial_rotary_factor": 0.5}),
    "phi3": ("phi3", {}),
    "phi3_partial": ("phi3", {"partial_rotary_factor": 0.5}),
}
# transformers offers Gemma 2 only with written-out attention.
VARIANTS = [(family, kind) for family in FAMILIES for kind in ("sdpa", "eager") if (family, kind) != ("gemma2", "sdpa")]
LAYERS = 2
NORMS_A_LAYER = {"qwen3": 4, "gemma2": 4, "gemma3": 6}


def tiny(family, attention="sdpa", dtype=torch.float32, **overrides):
    kind, own = FAMILIES[family]
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "max_position_embeddings": 64}
    heads = {"num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **heads, **tokens, **own, **overrides})
    net = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    for weight in net.parameters():  # Fresh norms and biases are ones and zeros, which would hide a mix-up.
        torch.nn.init.normal_(weight, std=0.2 if weight.ndim > 1 else 0.7)
    return net.to(dtype)


def without_cache(net):
    return Fn(lambda m, ids: m.net(ids, use_cache=False).logits, net=net)


def ids(length, batch=1):
    return torch.randint(3, 64, (batch, length))


def assert_fully_fused(program, family, attention):
    found = count(program)
    assert (found["rope_at"], found["rope"], found["cos"], found["neg"], found["rsqrt"]) == (2 * LAYERS, 0, 0, 0, 0)
    assert found["rms_norm"] == (0 if family == "phi" else NORMS_A_LAYER.get(family, 2) * LAYERS + 1)
    assert all(norm.args[2].op == "placeholder" for norm in find(program, "rms_norm"))
    assert all(rope.args[0].meta["val"].shape[-1] == 8 for rope in find(program, "rope_at"))
    assert found["swiglu"] == (0 if family == "phi" or family.startswith("gemma") else LAYERS)
    # Phi's attention and feed-forward block read the same input, so four of its linears join.
    assert found["linear"] == (3 if family == "phi" else 4) * LAYERS + 1
    if family == "gemma2":  # It caps the scores with tanh, which no fused form does.
        assert found["softmax"] == LAYERS
    else:
        fused = find(program, "scaled_dot_product_attention") + find(program, "cached_attention")
        assert [node.args[1].meta["val"].shape[1] for node in fused] == [
            1 if family == "gemma" else 2
        ] * LAYERS  # No head of keys is repeated.
        assert found["softmax"] == found["masked_fill"] == 0


QUICK = {("llama", "eager", True)}


@pytest.mark.parametrize(
    ("family", "attention", "dynamic"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in ((*variant, dynamic) for variant in VARIANTS for dynamic in (False, True))
    ],
)
def test_every_block_fuses_and_the_logits_stay(family, attention, dynamic):
    model = without_cache(tiny(family, attention))
    program = export(model, ids(7, batch=2), dynamic=({1: Dim("s", min=2, max=32)},) if dynamic else None)
    before = stored_bytes(program)
    apply(program, *FUSIONS, *(EXACT_PASSES if dynamic else ()))
    assert_fully_fused(program, family, attention)
    assert stored_bytes(program) <= before + 4096
    for length in (2, 7, 19) if dynamic else (7,):
        check(program, model, ids(length, batch=2))


def with_cache(net):
    net.generation_config.use_cache, net.generation_config.cache_implementation = True, "static"
    cached = TorchExportableModuleWithStaticCache(net, batch_size=1, max_cache_len=16)
    return Fn(lambda m, tokens, at: m.net(input_ids=tokens, cache_position=at), net=cached)


@pytest.mark.parametrize(
    ("family", "attention"),
    [pytest.param(*case, marks=() if case == ("qwen2", "sdpa") else pytest.mark.slow) for case in VARIANTS],
)
def test_a_model_with_a_static_cache_fuses_and_decodes_alike(family, attention):
    # The wrapper needs every layer's cache to have the full length.
    net = tiny(family, attention, **({"sliding_window": 16} if "sliding_window" in FAMILIES[family][1] else {}))
    length = Dim("s", min=1, max=15)
    shapes = (({1: length}, {0: length}),)
    program = torch.export.export(with_cache(net), (ids(5), torch.arange(5)), dynamic_shapes=shapes, strict=True)
    program = apply(program.run_decompositions({}), *FUSIONS, *EXACT_PASSES)
    assert_fully_fused(program, family, attention)
    tokens, step = ids(8), program.module()
    with torch.no_grad():
        steps = [step(tokens[:, start:stop], torch.arange(start, stop)) for start, stop in ((0, 5), (5, 6), (6, 8))]
        torch.testing.assert_close(torch.cat(steps, 1), net(tokens, use_cache=False).logits)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_half_precision_is_as_close_to_float32_as_eager_is(family, dtype):
    model, tokens = without_cache(tiny(family, dtype=dtype)), ids(16)
    program = apply(export(model, tokens), *FUSIONS)
    assert_fully_fused(program, family, "sdpa")
    with torch.no_grad():
        fused, eager = program.module()(tokens), model(tokens)
        exact = model.float()(tokens)
    assert (fused - exact).norm() <= 1.5 * (eager - exact).norm()


@pytest.mark.slow
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("family", ["gemma3", "phi3_partial", "llama"])
def test_a_fused_model_goes_on_to_edge_dialect(family, keep):
    model = without_cache(tiny(family, "eager"))
    program = apply(export(model, ids(7), dynamic=({1: Dim("s", min=2, max=32)},)), *FUSIONS, *EXACT_PASSES)
    aten = torch.ops.aten
    kept = [aten.linear.default, aten.rms_norm.default, aten.scaled_dot_product_attention.default] if keep else []
    program = program if keep else program.run_decompositions(passes.PLAIN_FORMS)
    edge = to_edge(program, compile_config=EdgeCompileConfig(preserve_ops=kept)).exported_program()
    apply(edge, *EXACT_PASSES)
    assert count(edge)["rope_at"] == (2 * LAYERS if keep else 0)
    with torch.no_grad():
        tokens = ids(11)
        torch.testing.assert_close(edge.module()(tokens), model(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_all_61_norms_of_smollm2_fuse(form):
    net = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    model, tokens = without_cache(net), torch.randint(1000, 20000, (1, 8))
    program = export(model, tokens, form=form)
    assert passes.FuseRMSNormPass()(program.graph_module).modified
    assert (count(program)["rms_norm"], count(program)["rsqrt"]) == (61, 0)
    assert all(norm.args[2].op == "placeholder" for norm in find(program, "rms_norm"))
    with torch.no_grad():
        actual, expected = program.module()(tokens), model(tokens)
    assert (actual - expected).norm() <= 1e-5 * expected.norm()
