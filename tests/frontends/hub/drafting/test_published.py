"""A checkpoint's own head and a published drafter propose the tokens that they do in transformers."""

import copy

import pytest
import safetensors.torch
import small_vision
import torch
import transformers
from harness import partitioner
from small_families import VOCABULARY, WIDTH, small_config, small_model
from transformers.cache_utils import MtpCache
from transformers.generation import candidate_generator
from transformers.modeling_layers import MtpModel

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.tools.export import export

TEXT = torch.randint(3, VOCABULARY, (1, 40), generator=torch.Generator().manual_seed(0))
slow = pytest.mark.slow
QWEN_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}


def randomized(module):
    for weight in module.parameters():
        weight.data = 0.15 * torch.randn_like(weight) + (weight.ndim == 1)
    return module.eval()


def stored_name(family, name, first):
    """As the family's checkpoints name a weight of transformers' MTP layers."""
    _, layer, part, rest = name.split(".", 3)
    if family == "qwen3_5_text":
        return f"mtp.layers.0.{rest}" if part == "mtp_block" else f"mtp.{QWEN_NAMES[part]}.{rest}"
    inner = {"mtp_block": rest, "post_norm": f"shared_head.norm.{rest}"}.get(part, f"{part}.{rest}")
    return f"model.layers.{first + int(layer)}.{inner}"


def add_mtp(folder, model, family, count):
    """To the saved model. It returns transformers' own form of the layers."""
    owner = copy.deepcopy(model)
    config = owner.config.get_text_config()
    if family == "qwen3_5_text":
        config.num_mtp_layers, config.mtp_layer_types = count, ["full_attention"] * count
    theirs = MtpModel(owner, count).eval()
    weights = randomized(theirs.layers).state_dict(prefix="layers.")
    stored = {stored_name(family, name, config.num_hidden_layers): each for name, each in weights.items()}
    path = folder / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()) | stored, path, {"format": "pt"})
    return theirs


def with_mtp(folder, family, count):
    """The model, what to ask for, and what transformers drafts after a text."""
    setting = "mtp_num_hidden_layers" if family == "qwen3_5_text" else "num_nextn_predict_layers"
    model = small_model(family, eos_token_id=None, **{setting: count})
    model.save_pretrained(folder)
    theirs = add_mtp(folder, model, family, count)

    def drafted(text):
        hidden = model(text[:, :-1], output_hidden_states=True).hidden_states[-1]
        positions, cache = torch.arange(1, text.shape[1])[None], MtpCache(config=theirs.config)
        return theirs(text[:, 1:], hidden, None, positions, cache)[:2]

    return model, "auto", drafted


def first_candidates(generator, model, text):
    outputs = model(text[:, :-1], use_cache=True, **generator.model_kwargs_overrides)
    given = {"position_ids": torch.arange(text.shape[1])[None], "attention_mask": None}
    ids, logits = generator.get_candidates(text, given, outputs, False, 0)
    return ids[:, text.shape[1] :], logits


def with_assistant(folder, shared_layers, has_clusters):
    kinds = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "eos_token_id": None}
    kinds["per_layer_config"] = {1: {"head_dim": 32}, 3: {"head_dim": 32}}
    model = small_model("gemma4_text", **kinds, num_kv_shared_layers=shared_layers)
    model.save_pretrained(folder)
    text = small_config("gemma4_text", **kinds, hidden_size_per_layer_input=0, vocab_size_per_layer_input=0)
    clusters = {"use_ordered_embeddings": has_clusters, "num_centroids": 8, "centroid_intermediate_top_k": 2}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=WIDTH, **clusters)
    assistant = randomized(transformers.Gemma4AssistantForCausalLM(config))
    if has_clusters:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
    assistant.save_pretrained(folder / "drafter")
    assistant.generation_config.num_assistant_tokens = 4

    def drafted(text):
        kind, settings = candidate_generator.SinglePositionMultiTokenCandidateGenerator, {"max_length": 99}
        generator = kind(assistant, model.get_input_embeddings(), transformers.GenerationConfig(**settings))
        return first_candidates(generator, model, text)

    return model, folder / "drafter", drafted


def with_dflash(folder):
    model = small_model("llama", least_layers=3, eos_token_id=None)
    model.save_pretrained(folder)
    settings = {"block_size": 6, "target_layer_ids": [0, 1], "layer_types": ["sliding_attention", "full_attention"]}
    drafter = randomized(transformers.AutoModel.from_config(small_config("muse_glimmer_assistant", **settings)))
    drafter.save_pretrained(folder / "drafter")

    def drafted(text):
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        kind = candidate_generator.DFlashTokenCandidateGenerator
        return first_candidates(kind(drafter, *ends, transformers.GenerationConfig(max_length=99)), model, text)

    return model, folder / "drafter", drafted


SOURCES = {
    "deepseek_v3": lambda folder: with_mtp(folder, "deepseek_v3", 1),
    "glm4_moe": lambda folder: with_mtp(folder, "glm4_moe", 3),
    "qwen3_5": lambda folder: with_mtp(folder, "qwen3_5_text", 1),
    "gemma4": lambda folder: with_assistant(folder, 0, False),
    "small gemma4": lambda folder: with_assistant(folder, 2, True),
    "dflash": with_dflash,
}
QUICK = [("qwen3_5", "mlx"), ("dflash", "coreai")]
CASES = [(source, backend) for source in SOURCES for backend in ("mlx", "coreai")]


@pytest.mark.parametrize(("source", "backend"), [pytest.param(*x, marks=() if x in QUICK else slow) for x in CASES])
def test_the_file_drafts_as_transformers_does(tmp_path, source, backend):
    model, asked, drafted = SOURCES[source](tmp_path)
    imported = import_pretrained(tmp_path, draft_head=asked)
    assert not imported.draft_head.left_out and not imported.load_report.left_out
    report = export(imported, partitioner(backend), tmp_path / "m.pte", check=False)
    assert (report.partitions, report.operators_outside, report.not_speculative) == (1, 0, None)
    loaded = pomona.load(tmp_path / "m.pte")

    def require_same_draft(length):
        tokens, probabilities = loaded.run("draft", TEXT[:, length : length + 1], torch.tensor([length]))
        with torch.no_grad():
            expected, logits = drafted(TEXT[:, : length + 1])
        assert tokens[:, : expected.shape[1]].tolist() == expected.tolist()
        if source != "small gemma4":  # transformers gives the tokens of the other clusters a share too.
            torch.testing.assert_close(
                probabilities[:, : expected.shape[1]], logits.softmax(-1).amax(-1), atol=1e-3, rtol=0
            )

    for start, stop in ((0, 7), (7, 8), (8, 26)):
        loaded(TEXT[:, start:stop], torch.arange(start, stop))
        require_same_draft(stop)
    loaded.run("score", torch.cat([TEXT[:, 26:29], TEXT[:, :2]], 1), torch.arange(26, 31))  # Two tokens are rejected.
    require_same_draft(29)

    prompt = TEXT[:, :9]
    greedy = model.generate(prompt, max_new_tokens=30, do_sample=False)[0, 9:].tolist()
    for options in ({}, {"num_draft_tokens": 2}):
        assert pomona.generate(loaded, prompt[0].tolist(), max_tokens=30, temperature=0, **options).tokens == greedy


@slow
@pytest.mark.parametrize(
    ("family", "options"), [("qwen3_5", {}), ("idefics3", {"draft_head": "distill", "distill_minutes": 0.02})]
)
def test_a_model_that_takes_images_drafts_too(tmp_path, family, options):
    model, processor = small_vision.saved(tmp_path, family)
    if not options:
        model.config.text_config.mtp_num_hidden_layers = 1
        model.config.save_pretrained(tmp_path)
        add_mtp(tmp_path, model, "qwen3_5_text", 1)
    report = pomona.export(tmp_path, tmp_path / "m.pte", "mlx", check=False, **options)
    assert report.draft_head.length and report.task.vision
    messages = [small_vision.question(small_vision.picture(40, 40), "What is this?")]
    answer = pomona.generate(pomona.load(tmp_path / "m.pte"), messages, max_tokens=12, num_draft_tokens=2)
    assert answer.tokens == small_vision.greedy(model, processor, messages, 12)[0]


def test_a_head_that_is_incomplete_or_not_wanted_is_left_out_by_name(tmp_path):
    with_mtp(tmp_path, "glm4_moe", 1)
    imported = import_pretrained(tmp_path, draft_head="none")
    assert "draft" not in imported.methods() and "model.layers.2.enorm.weight" in imported.load_report.left_out
    path = tmp_path / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    del tensors["model.layers.2.hnorm.weight"], imported
    path.unlink()
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    imported = import_pretrained(tmp_path)
    assert "draft" not in imported.methods() and "hnorm" in str(imported.draft_head)


def test_a_drafter_for_another_model_is_refused(tmp_path):
    _, drafter, _ = with_dflash(tmp_path)
    small_model("llama", hidden_size=2 * WIDTH).save_pretrained(tmp_path / "wide")
    with pytest.raises(pomona.PomonaError, match="hidden size of 32, and this one has 64"):
        import_pretrained(tmp_path / "wide", draft_head=drafter)
    with pytest.raises(pomona.PomonaError, match=r"is a llama, and a draft head has to be .* --draft"):
        import_pretrained(tmp_path, draft_head=tmp_path / "wide")
