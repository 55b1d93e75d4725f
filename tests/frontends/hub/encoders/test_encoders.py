import numpy as np
import pytest
import torch
import transformers
from harness import BACKENDS, assert_same, lower
from PIL import Image
from torch.utils._pytree import tree_leaves

from pomona import PomonaError
from pomona.frontends.hub import import_pretrained

from ....tools import tiny_models

LAYER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {**LAYER, "image_size": 96, "patch_size": 16, "initializer_range": 0.2}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
DETR |= {"num_queries": 5, "backbone_config": {"model_type": "resnet", **RESNET}}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16]}
SEGFORMER = {**STAGES, "num_encoder_blocks": 2, "num_attention_heads": [1, 2], "decoder_hidden_size": 8}
DEPTH = {"reassemble_hidden_size": 32, "neck_hidden_sizes": [8, 8], "reassemble_factors": [2, 1], "patch_size": 16}
DEPTH |= {"fusion_hidden_size": 8, "head_hidden_size": 8, "initializer_range": 0.2}
DEPTH["backbone_config"] = {"model_type": "dinov2", **PATCHES, "out_indices": [0, 1], "reshape_hidden_states": False}
SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4, "image_size": 64}
WAVE = {**LAYER, "conv_dim": [8, 8], "conv_stride": [20, 16], "conv_kernel": [40, 16], "num_conv_pos_embeddings": 8}
CLIP = {"text_config": {**LAYER, "vocab_size": 288, "eos_token_id": 1}, "vision_config": PATCHES}
SQUARE = ("ViTImageProcessor", {"size": {"height": 96, "width": 96}})
WHOLE = ("DetrImageProcessor", {"size": {"shortest_edge": 96, "longest_edge": 160}})
BY_PATCH = ("DPTImageProcessor", {"size": 96, "keep_aspect_ratio": True, "ensure_multiple_of": 16})
SOUND, MASKED = (("Wav2Vec2FeatureExtractor", {"return_attention_mask": each}) for each in (False, True))
# The head, the settings, the processor, the task, and whether an image's size varies.
FAMILIES = {
    "detr": ("ForObjectDetection", DETR, WHOLE, "object-detection", True),
    "dinov2": ("", PATCHES, SQUARE, "feature-extraction", True),
    "vit": ("ForImageClassification", PATCHES, SQUARE, "image-classification", False),
    "resnet": ("ForImageClassification", RESNET, SQUARE, "image-classification", True),
    "swin": ("ForImageClassification", SWIN, SQUARE, "image-classification", False),
    "mobilenet_v2": ("ForImageClassification", {"depth_multiplier": 0.1}, SQUARE, "image-classification", True),
    "convnext": ("Backbone", {**STAGES, "num_stages": 2, "out_indices": [1, 2]}, SQUARE, "backbone", True),
    "yolos": (
        "ForObjectDetection",
        {**PATCHES, "image_size": [96, 96]},
        ("YolosImageProcessor", WHOLE[1]),
        "object-detection",
        True,
    ),
    "segformer": ("ForSemanticSegmentation", SEGFORMER, SQUARE, "image-segmentation", True),
    "depth_anything": ("ForDepthEstimation", DEPTH, BY_PATCH, "depth-estimation", True),
    "clip": ("", CLIP, SQUARE, "zero-shot-image-classification", False),
    "wav2vec2": ("ForCTC", WAVE, SOUND, "automatic-speech-recognition", False),
    "hubert": ("ForCTC", WAVE, MASKED, "automatic-speech-recognition", False),
    "unispeech": ("ForAudioClassification", WAVE, MASKED, "audio-classification", False),
    "audio-spectrogram-transformer": (
        "ForAudioClassification",
        {**LAYER, "max_length": 64},
        ("ASTFeatureExtractor", {"max_length": 64}),
        "audio-classification",
        False,
    ),
}
QUICK = {("dinov2", "mlx"), ("wav2vec2", "coreai")}


def saved(folder, family):
    head, settings, (kind, options), *_ = FAMILIES[family]
    auto = getattr(transformers, "AutoBackbone" if head == "Backbone" else f"AutoModel{head}")
    (processor := getattr(transformers, kind)(**options)).save_pretrained(folder)
    return tiny_models.save(folder, auto, family, **settings), processor


def pictures(*sizes):
    return [Image.fromarray(np.random.default_rng(0).integers(256, size=(*each, 3), dtype=np.uint8)) for each in sizes]


def calls(family, processor):
    if hasattr(processor, "sampling_rate"):
        batches = [
            [np.random.default_rng(n).standard_normal(n) for n in each] for each in ([5000], [30011, 9000, 7000])
        ]
        return [processor(each, sampling_rate=16000, padding=True, return_tensors="pt") for each in batches]
    last = (50, 70) if family == "detr" else (90, 60)  # Only its processor pads.
    found = [processor(pictures(*each), return_tensors="pt") for each in ([(60, 90)], [(90, 60), (90, 60), last])]
    if family == "clip":
        ids = torch.randint(2, 288, (5, 7)).index_fill(1, torch.tensor(4), 1)
        return [{**each, "input_ids": ids, "attention_mask": torch.ones_like(ids)} for each in found]
    if FAMILIES[family][4] and "height" in dict(FAMILIES[family][2][1]["size"] if family != "depth_anything" else {}):
        found.append(processor(pictures((60, 90)), size={"height": 128, "width": 192}, return_tensors="pt"))
    return found


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        pytest.param(family, backend, marks=() if (family, backend) in QUICK else pytest.mark.slow)
        for family in FAMILIES
        for backend in BACKENDS
    ],
)
def test_a_model_takes_what_its_processor_gives_and_returns_what_it_returns(tmp_path, family, backend):
    (model, processor), imported = saved(tmp_path, family), import_pretrained(tmp_path)
    lowered = lower(backend, imported.program)
    assert lowered.calls == (1, 0), {str(each) for each in lowered.refusals}
    assert imported.task.name == FAMILIES[family][3] and imported.task.preprocessing
    run = lowered.load()
    for inputs in calls(family, processor):
        ours, theirs = run(**inputs), model(**inputs)
        if len(tree_leaves(theirs)) > 1:
            assert list(ours) == list(theirs)
            ours = [dict(each) if isinstance(each, dict) else each for each in ours.values()]
        assert_same(ours, theirs)


def test_a_size_is_fixed_by_the_model_or_on_request(tmp_path):
    def shape(family, **options):
        saved(tmp_path / family, family)
        (node,) = import_pretrained(tmp_path / family, **options).program.graph.find_nodes(op="placeholder")[-1:]
        return tuple(node.meta["val"].shape[2:])

    assert shape("vit") == (96, 96) and shape("resnet", image_size=(40, 56)) == (40, 56)
    with pytest.raises(PomonaError, match="takes no text for max_context"):
        shape("vit", max_context=8)
    with pytest.raises(PomonaError, match=r"fails on a sample input.*doesn't match"):
        shape("vit", image_size=(64, 64))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_encoder_decoder_with_a_classifiers_head_is_called_once(tmp_path, backend):
    settings = {**tiny_models.BART, "decoder_layers": 1}
    model = tiny_models.save(tmp_path, transformers.AutoModelForSequenceClassification, "bart", **settings)
    words = {word: at for at, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", "e", "a", "<mask>"])}
    (tokenizer := transformers.BartTokenizer(words, [])).save_pretrained(tmp_path)
    lowered = lower(backend, import_pretrained(tmp_path).program)
    inputs = tokenizer(["eae", "a", "ee"], ["a", "e", "aaa"], padding=True, return_tensors="pt")
    assert_same(lowered.load()(**inputs).logits, model(**inputs).logits, 1e-3)
    # Core AI leaves the choice of each text's last end mark outside.
    assert lowered.calls == (1, 0) if backend == "mlx" else lowered.calls[0] == 2, {
        str(each) for each in lowered.refusals
    }
