"""Export a small random model of every image-text-to-text class in transformers, and write docs/image-families.md.

PYTHONPATH=tests python -m sweeps.image_families [MODEL_TYPE...]
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from small_vision import greedy, picture, question, saved
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import pomona
from pomona.frontends.failures import summary

from .verdicts import NOT_BUILT, REFUSED, WRONG, Sweep

RIGHT, SIZED = "Correct", "Correct with --image-size"
SIZE, TOKENS = (48, 96), 3


def asked(first, second):
    return [question("Look at", picture(*first), "and", picture(*second, seed=1), "What differs?")]


def fault_of(loaded, model, processor, messages, options, processor_kwargs):
    tokens, logprobs = greedy(model, processor, messages, TOKENS, **processor_kwargs)
    answer = pomona.generate(loaded, messages, max_tokens=TOKENS, logprobs=True, **options)
    error = max(abs(ours - theirs) for ours, theirs in zip(answer.logprobs, logprobs, strict=False))
    return None if answer.tokens == tokens and error < 1e-3 else f"Log probabilities are off by {error:.2g}."


def exported(folder, backend, **options):
    path = Path(folder, "model.pte")
    options |= {"task": "image-text-to-text", "check": False, "speculate": False}
    return pomona.export(folder, path, backend=backend, **options), pomona.load(path)


@torch.no_grad()
def judge(family, backend="mlx"):
    """The verdict, and the form of the encoder or what went wrong."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            model, processor = saved(folder, family)
            greedy(model, processor, messages := asked((50, 90), (100, 44)), 1)
        except Exception as error:
            return NOT_BUILT, summary(error)
        verdict = RIGHT
        try:
            report, loaded = exported(folder, backend)
        except pomona.PomonaError as refusal:
            try:
                if "--image-size" not in str(refusal):
                    raise refusal
                verdict, (report, loaded) = SIZED, exported(folder, backend, image_size=SIZE)
            except pomona.PomonaError as error:
                return REFUSED, str(error).replace(folder, "it").split("with its images: ")[-1].split(" --task")[0]
        vision = report.task.vision
        size = vision.resizing.height, vision.resizing.width
        trials = [(messages, {}, {})] if verdict == RIGHT else []
        trials.append((asked(size, size), {"use_processor": False}, vision.processor_kwargs))
        for trial in trials:
            try:
                if fault := fault_of(loaded, model, processor, *trial):
                    return WRONG, fault
            except pomona.PomonaError as error:
                return WRONG, f"It exports, and then fails: {error}"
    traits = ["tiles" if vision.has_tiles else "any resolution" if verdict == RIGHT else "one size"]
    traits += ["multimodal RoPE"] * bool(vision.axes) + ["bidirectional attention"] * bool(vision.bidirectional)
    return verdict, ", ".join(traits + ["not fully delegated"] * bool(report.operators_outside))


def introduction(counts):
    built = counts.total() - counts[NOT_BUILT]
    return [
        "Vision-language model families",
        f"This page lists which of the {counts.total()} image-text-to-text classes in transformers "
        f"{transformers.__version__} export with their images. Look for the `model_type` in your model's "
        "`config.json`.",
        f"Of the {built} classes that were tested, {counts[RIGHT]} ({counts[RIGHT] / built:.0%}) are correct, "
        f"{counts[SIZED]} more are correct with `--image-size`, {counts[REFUSED]} are refused with an error, and "
        f"{counts[WRONG]} are incorrect.",
        "`tests/sweeps/image_families.py` generates this page. It shrinks each class's default configuration and "
        "processor to a few layers with random weights, exports it for MLX in float32, and asks about two images. The "
        "tokens and their log probabilities have to equal those of transformers' `generate`, with the model's own "
        "processor and with [an app's setting](images.md#in-an-app).",
    ]


SWEEP = Sweep(
    "image-families", MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, judge, introduction, (RIGHT, SIZED), "Images"
)

if __name__ == "__main__":
    sys.exit(SWEEP.main(__doc__))
