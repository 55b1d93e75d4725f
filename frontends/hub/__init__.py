"""Export a Hugging Face model, by its id or from a folder, for the task that it was made for."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from pomona.compile_specs.task import SCORE, UNROLLED, Constant, Task
from pomona.compile_specs.tokenizer import METHOD, Tokenizer
from pomona.errors import PomonaError
from pomona.frontends.failures import require_extra
from pomona.frontends.hub.scoring import scoring_program
from pomona.frontends.hub.unrolling import unrolled_program
from pomona.frontends.quantization.corpus import read_text
from pomona.frontends.quantization.loss import Loss
from pomona.frontends.quantization.recipe import Calibration, Recipe
from pomona.frontends.quantization.selection import Summary
from pomona.frontends.quantization.tables import Tables


@dataclass(frozen=True)
class Imported:
    """A model that is ready to lower."""

    program: ExportedProgram
    tokenizer: Tokenizer | None = None
    loss: Loss | None = None  # Of compressed weights.
    # The inputs on which the program was found to equal the source model, in order, by what they are.
    trials: dict[str, list[Tensor]] = field(default_factory=dict)
    task: Task | None = None
    quantized: Summary | None = None
    # An encoder-decoder's methods that come before `program`, in order. They share their state with it.
    earlier: "dict[str, Imported]" = field(default_factory=dict)
    shards: "list[Imported]" = field(default_factory=list)  # What to lower for each rank, if the model is split.

    @property
    def stages(self) -> "dict[str, Imported]":
        """The methods that the file cannot do without, in the order of their use."""
        return {**self.earlier, "forward": self}

    def methods(self, tokens_per_call: int = 1) -> dict[str, ExportedProgram]:
        """For `to_edge_transform_and_lower`.

        A causal language model gets one more, which checks drafts, and on request one that makes several tokens.
        """
        decoding = self.task.decoding if self.task and not self.earlier else None
        methods = {name: each.program for name, each in self.stages.items()}
        if tokens_per_call != 1:
            methods[UNROLLED] = unrolled_program(self.program, decoding, tokens_per_call)
        if decoding and (scoring := scoring_program(self.program, decoding)):
            methods[SCORE] = scoring
        return methods

    @property
    def constant_methods(self) -> dict[str, Constant] | None:
        """For `to_edge_transform_and_lower`. With them, the .pte is all that `generate` needs."""
        words = {METHOD: self.tokenizer.to_tensor()} if self.tokenizer else {}
        return {**words, **(self.task.constant_methods() if self.task else {})} or None


def export_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> ExportedProgram:
    """The program alone, with the options of `import_pretrained`: dtype, max_context, quantize and the rest."""
    imported = import_pretrained(name_or_folder, **options)
    if imported.shards:
        raise PomonaError("Shards are several programs. Lower each of import_pretrained(...).shards.")
    if imported.earlier:
        raise PomonaError(f"{name_or_folder} takes several methods. Lower those of import_pretrained(...).methods().")
    return imported.program


def import_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    task: str | None = None,
    dtype: torch.dtype | None = None,
    max_context: int | None = None,
    max_batch: int = 8,
    image_size: tuple[int, int] | None = None,
    max_seconds: float | None = None,
    quantize: str | None = None,
    group_size: int = 32,
    bits: Mapping[str, int | str] | None = None,
    calibration: Calibration = True,
    compress: Callable[[nn.Module], Any] | None = None,
    tables: Tables | None = None,
    shards: int = 1,
    progress: Callable[[str], object] = len,
) -> Imported:
    """Export a model with its natural dynamic dimensions. Its remote code is never run.

    The program is compared with the model in transformers, and one that differs is refused. `task` names another
    head than the model's own. `dtype` is by default the checkpoint's. `max_context` is the most tokens, by default
    1024, or more for a language model whose cache stays small. `image_size` fixes a picture's height and width,
    and `max_seconds` is the longest sound, by default 60. `quantize` is "int3" to "int6", or "int8", and `bits` has
    other widths, or "float", by module. `calibration` is a text file, or False to round to nearest. `compress` changes
    the module in place before export, as `pomona.backends.coreai.palettize` does, and `calibration` also serves the
    `tables` that it makes. `shards` splits a language model between so many ranks.
    """
    require_extra("hub", "transformers", f"Loading {name_or_folder} as a Hugging Face model")
    from pomona.frontends.hub import compression, pretrained, traceable
    from pomona.frontends.hub.language import shards as sharding

    name = os.fspath(name_or_folder)
    recipe = Recipe.of(quantize, group_size, bits, True if tables else calibration)
    if not isinstance(shards, int) or shards < 1 or (shards > 1 and compress):
        raise PomonaError(f"shards must be a whole number of 1 or more, and 1 with compress, not {shards!r}.")
    source = None if isinstance(calibration, bool) else (Path(calibration), read_text(Path(calibration)))
    limits = traceable.Limits(max_context, max_batch, image_size, max_seconds)
    loaded, described = pretrained.load(name, task, dtype, limits)
    loss, summary, state = None, None, dict[str, Tensor]()
    text = compression.UserText.of(*source, name, loaded) if source else bool(calibration)
    if compress:
        for each in loaded.methods.values():
            traceable.require_faithful(name, each.module, each.trials, state)
        loss = compression.compress(loaded, compress, described, tables, text, progress)
    parts = sharding.trace(name, loaded, shards, recipe) if shards > 1 else []
    programs = {
        method: traceable.traced(name, each, None if compress else state) for method, each in loaded.methods.items()
    }
    if recipe:
        summary, loss = compression.quantize([*programs.values()], loaded, described, recipe, text, progress, parts)
    trials = {method: {each.label: [*each.inputs] for each in own.trials} for method, own in loaded.methods.items()}
    earlier = {method: Imported(programs[method], trials=trials[method]) for method in loaded.earlier}
    by_rank = [Imported(each, loaded.tokenizer, task=described) for each in sharding.signed(parts, described)]
    return Imported(
        programs["forward"], loaded.tokenizer, loss, trials["forward"], described, summary, earlier, by_rank
    )
