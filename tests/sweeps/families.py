"""Export a small random model of every causal language model class in transformers, and write docs/families.md.

    python tests/sweeps/families.py [--seconds N] [FAMILY...]

It keeps its verdicts in build/families.json and goes on from there. A family that is named is judged again.
"""

import argparse
import contextlib
import itertools
import json
import re
import sys
import tempfile
import textwrap
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pomona import PomonaError
from pomona.frontends.failures import reported_as, summary
from pomona.frontends.hub import import_pretrained, pretrained, traceable

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from harness import lower  # noqa: E402
from small_families import VOCABULARY, small_model  # noqa: E402

PAGE, KEPT = ROOT / "docs/families.md", ROOT / "build/families.json"
CLASSES = {}  # Some have several model types, and the first stands for them.
for _family, _name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
    CLASSES.setdefault(_name, _family)
CONTEXT = 48
IDS = torch.randint(3, VOCABULARY, (1, CONTEXT), generator=torch.Generator().manual_seed(0))
# A prompt, tokens, a call that is longer than a ring, the last call anew, a fresh start, and two ways back.
CALLS = [(0, 5), (5, 6), (6, 30), (30, 31), (31, 34), (31, 33), (0, 22), (22, 23)]
BACK = [(20, 24), (2, 4)]
WHOLE, SPLIT, REFUSED, WRONG, NOT_BUILT = "right and whole", "right, in parts", "refused", "wrong", "not built"
WAITING = "waiting"
TITLES = {WHOLE: "Correct and fully delegated", SPLIT: "Correct, with CPU fallback", REFUSED: "Refused"}
TITLES |= {WRONG: "Incorrect", NOT_BUILT: "Not testable at a small size", WAITING: "Not tested yet"}


def state_of(program):
    shapes = {name: buffer.shape for name, buffer in program.named_buffers() if name.startswith("state.layers.")}
    kinds = {
        "full": any(name.endswith("_cache") and shape[-2] == CONTEXT for name, shape in shapes.items()),
        "sliding": any(name.endswith("_cache") and shape[-2] < CONTEXT for name, shape in shapes.items()),
        "convolution": any("convolution" in name for name in shapes),
        "recurrent": any("recurrence" in name for name in shapes),
    }
    return ", ".join(kind for kind, is_there in kinds.items() if is_there)


def reference(model):
    """transformers' own logits, with no cache, by the end of each call."""
    return {stop: model(input_ids=IDS[:, :stop], use_cache=False).logits[0, -1] for _, stop in CALLS + BACK}


def fault_of(run, expected):
    for call in CALLS + BACK:
        try:
            actual, wanted = run(IDS[:, slice(*call)], torch.arange(*call))[0, -1], expected[call[1]]
        except (PomonaError, RuntimeError) as error:
            return None if call in BACK and "cache_position" in str(error) else (REFUSED, summary(error))
        if not (error := (actual - wanted).abs().max() / wanted.std()) < 1e-3:
            return WRONG, f"Tokens {call} are off by {error:.2g} standard deviations."
    return None


def shallowest(family, model):
    """Lowering takes nearly all the time, so it gets a single layer where that has all the parts that two have."""

    def parts(each):
        return {re.sub(r"\d+", "", name) for name, _ in each.named_parameters()}

    with contextlib.suppress(Exception):
        if parts(single := small_model(family, least_layers=1)) == parts(model):
            return single, reference(single)
    return model, reference(model)


@torch.no_grad()
def judge(family, backend="mlx"):
    """The verdict, and the kinds of state or what went wrong."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            expected = reference(model := small_model(family))
            model.save_pretrained(folder)
        except Exception as error:
            return NOT_BUILT, summary(error)
        try:
            # Only a second layer shows what the first one gives for the tokens before the last.
            deep, *_ = pretrained.load(folder, None, None, traceable.Limits(CONTEXT, 1))
            if fault_of(deep.module, expected):
                import_pretrained(folder, max_context=CONTEXT)  # It has to refuse this one.
                return fault_of(deep.module, expected)
            model, expected = shallowest(family, model)
            model.save_pretrained(folder)
            program = import_pretrained(folder, max_context=CONTEXT).program
            with reported_as("It cannot be lowered"):
                lowered = lower(backend, program)
        except PomonaError as error:
            return REFUSED, summary(error).replace(folder, "the model")
    return fault_of(lowered.load(), expected) or (WHOLE if lowered.calls == (1, 0) else SPLIT, state_of(program))


def page(verdicts):
    counts = Counter(verdict for verdict, _ in verdicts.values())
    built = counts.total() - counts[NOT_BUILT] - counts[WAITING]
    paragraphs = [
        f"This page lists which of the {counts.total()} causal language model classes in transformers "
        f"{transformers.__version__} export. Look for the `model_type` in your model's `config.json`.",
        f"Of the {built} classes that were tested, {counts[WHOLE]} ({counts[WHOLE] / built:.0%}) are correct and fully "
        f"delegated, {counts[SPLIT]} correct with some operators on ExecuTorch's CPU kernels, {counts[REFUSED]} "
        f"refused with an error, and {counts[WRONG]} incorrect. The first column of the first tables names the "
        "[state](language.md#state) that a model keeps: a full or a sliding-window KV cache, or that of convolution "
        "or recurrent layers.",
        "`python tests/sweeps/families.py` generates this page. It shrinks each class's default configuration to a few "
        "layers with random weights. It then compares prefill, decoding, restarts and rollbacks with transformers' "
        "own uncached `forward`, in float32: in PyTorch with at least two layers, and on MLX with one layer of each "
        "kind.",
    ]
    parts = ["# Language model families", *(textwrap.fill(each, 120) for each in paragraphs)]
    for verdict, title in TITLES.items():
        found = sorted((_brief(verdict, detail), name) for name, (each, detail) in verdicts.items() if each == verdict)
        rows = [
            f"| {detail} | {', '.join(f'`{name}`' for _, name in group)} |"
            for detail, group in itertools.groupby(found, lambda row: row[0])
        ]
        head = f"| {'State' if verdict in (WHOLE, SPLIT) else 'Reason'} | Model types |\n| --- | --- |"
        parts += [f"## {title}", "\n".join([head, *rows])] if rows else []
    return "\n\n".join(parts) + "\n"


def _brief(verdict, detail):
    """A library's own message goes on for long, and can hold a path."""
    if verdict == NOT_BUILT:
        return "The shrunken model does not run on text alone, or is still too large."
    brief = re.sub(r"^\w+(?= keeps no state)", "the model", detail.split(": ")[0].rstrip("."))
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

    def kept():
        return json.loads(KEPT.read_text()) if KEPT.exists() else {}

    for family in options.families or CLASSES.values():
        if (options.families or family not in kept()) and time.monotonic() - start < options.seconds:
            verdict = judge(family)
            KEPT.write_text(json.dumps(kept() | {family: verdict}, indent=0))
            print(f"{family:28}{verdict[0]:17}{verdict[1]}", flush=True)
    waiting = dict.fromkeys(CLASSES.values(), (WAITING, "The sweep has not reached it."))
    PAGE.write_text(page(waiting | kept()))
    return any(verdict == WRONG for verdict, _ in kept().values())


if __name__ == "__main__":
    sys.exit(main())
