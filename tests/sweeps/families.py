"""Export a small random model of every causal language model class in transformers, and write docs/families.md.

PYTHONPATH=tests python -m sweeps.families [MODEL_TYPE...]
"""

import contextlib
import re
import sys
import tempfile

import torch
import transformers
from harness import lower
from small_families import VOCABULARY, small_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pomona import PomonaError
from pomona.frontends.failures import reported_as, summary
from pomona.frontends.hub import import_pretrained, pretrained, traceable

from .verdicts import NOT_BUILT, REFUSED, WRONG, Sweep

CONTEXT = 48
IDS = torch.randint(3, VOCABULARY, (1, CONTEXT), generator=torch.Generator().manual_seed(0))
# A prompt, tokens, a call that is longer than a ring, the last call anew, a fresh start, and two ways back.
CALLS = [(0, 5), (5, 6), (6, 30), (30, 31), (31, 34), (31, 33), (0, 22), (22, 23)]
BACK = [(20, 24), (2, 4)]
WHOLE, SPLIT = "Correct and fully delegated", "Correct, with CPU fallback"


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


def introduction(counts):
    built = counts.total() - counts[NOT_BUILT]
    return [
        "Language model families",
        f"This page lists which of the {counts.total()} causal language model classes in transformers "
        f"{transformers.__version__} export. Look for the `model_type` in your model's `config.json`.",
        f"Of the {built} classes that were tested, {counts[WHOLE]} ({counts[WHOLE] / built:.0%}) are correct and fully "
        f"delegated, {counts[SPLIT]} correct with some operators on ExecuTorch's CPU kernels, {counts[REFUSED]} "
        f"refused with an error, and {counts[WRONG]} incorrect. The first column of the first tables names the "
        "[state](language.md#state) that a model keeps: a full or a sliding-window KV cache, or that of convolution "
        "or recurrent layers.",
        "`tests/sweeps/families.py` generates this page. It shrinks each class's default configuration to a few layers "
        "with random weights. It then compares prefill, decoding, restarts and rollbacks with transformers' own "
        "uncached `forward`, in float32: in PyTorch with at least two layers, and on MLX with one layer of each kind.",
    ]


SWEEP = Sweep("families", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, judge, introduction, (WHOLE, SPLIT), "State")

if __name__ == "__main__":
    sys.exit(SWEEP.main(__doc__))
