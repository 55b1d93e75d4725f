"""Export a small random model of every image-text-to-text class in transformers, and write docs/image-families.md.

    python tests/sweeps/image_families.py [--seconds N] [FAMILY...]

It keeps its verdicts in build/image-families.json and goes on from there. A family that is named is judged again.
"""

import argparse
import itertools
import json
import sys
import tempfile
import textwrap
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import pomona
from pomona.frontends.failures import summary

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from small_vision import greedy, picture, question, saved  # noqa: E402

PAGE, KEPT = ROOT / "docs/image-families.md", ROOT / "build/image-families.json"
CLASSES = {}  # Some have several model types, and the first stands for them.
for _family, _name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items():
    CLASSES.setdefault(_name, _family)
RIGHT, SIZED, REFUSED, WRONG = "Right", "Right with --image-size", "Refused", "Wrong"
NOT_BUILT, WAITING = "Not built at that size", "Not judged yet"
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


def page(verdicts):
    counts = Counter(verdict for verdict, _ in verdicts.values())
    built = counts.total() - counts[NOT_BUILT] - counts[WAITING]
    paragraphs = [
        "`python tests/sweeps/image_families.py` writes this page. It shrinks the default configuration and processor "
        f"of each of the {counts.total()} image-text-to-text classes in transformers {transformers.__version__} to a "
        "few random layers, exports it for MLX in float32, and asks about two images. The tokens and their log "
        "probabilities have to equal those of transformers' `generate`, with the model's own processor and with "
        "[an app's setting](images.md#in-an-app).",
        f"Of the {built} that build, {counts[RIGHT]} ({counts[RIGHT] / built:.0%}) are right, {counts[SIZED]} more are "
        f"right with `--image-size`, {counts[REFUSED]} are refused with an error, and {counts[WRONG]} are wrong.",
    ]
    parts = ["# Families of models that take images", *(textwrap.fill(each, 120) for each in paragraphs)]
    for verdict in (RIGHT, SIZED, REFUSED, WRONG, NOT_BUILT, WAITING):
        found = sorted((_brief(verdict, detail), name) for name, (each, detail) in verdicts.items() if each == verdict)
        rows = [
            f"| {detail} | {', '.join(f'`{name}`' for _, name in group)} |"
            for detail, group in itertools.groupby(found, lambda row: row[0])
        ]
        head = f"| {'Images' if verdict in (RIGHT, SIZED) else 'Why'} | Model types |\n| --- | --- |"
        parts += [f"## {verdict}", "\n".join([head, *rows])] if rows else []
    return "\n\n".join(parts) + "\n"


def _brief(verdict, detail):
    """A library's own message goes on for long, and can hold a path."""
    if verdict == NOT_BUILT:
        return "Its shrunk configuration and default processor do not answer in transformers, or stay large."
    brief = detail.split(": ")[0].split(". ")[0].rstrip(".")
    return f"{brief[0].upper()}{brief[1:]}." if verdict in (REFUSED, WRONG) else brief


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="Stop after so long.")
    options, start = parser.parse_args(), time.monotonic()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    KEPT.parent.mkdir(exist_ok=True)
    kept = json.loads(KEPT.read_text()) if KEPT.exists() else {}
    for family in options.families or CLASSES.values():
        if (options.families or family not in kept) and time.monotonic() - start < options.seconds:
            kept[family] = verdict, detail = judge(family)
            KEPT.write_text(json.dumps(kept, indent=0))
            print(f"{family:28}{verdict:25}{detail}", flush=True)
    PAGE.write_text(page(dict.fromkeys(CLASSES.values(), (WAITING, "The sweep has not reached it.")) | kept))
    return any(verdict == WRONG for verdict, _ in kept.values())


if __name__ == "__main__":
    sys.exit(main())
