"""Export a Hugging Face model, by its id or from a folder: a language model, a text encoder or an image classifier."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from pomona.compile_specs.signature import OPTIONAL_KEY
from pomona.compile_specs.task import SCORE, Constant, Task
from pomona.compile_specs.tokenizer import METHOD, Tokenizer
from pomona.frontends.failures import reported_as, require_extra
from pomona.frontends.hub.scoring import scoring_program
from pomona.frontends.quantization.corpus import read_text
from pomona.frontends.quantization.loss import Loss
from pomona.frontends.quantization.recipe import Calibration, Recipe
from pomona.frontends.quantization.selection import Summary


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

    def methods(self) -> dict[str, ExportedProgram]:
        """For `to_edge_transform_and_lower`. A language model gets a second one, which checks drafts."""
        decoding = self.task and self.task.decoding
        scoring = decoding and scoring_program(self.program, decoding)
        return {"forward": self.program, **({SCORE: scoring} if scoring else {})}

    @property
    def constant_methods(self) -> dict[str, Constant] | None:
        """For `to_edge_transform_and_lower`. With them, the .pte is all that `generate` needs."""
        words = {METHOD: self.tokenizer.to_tensor()} if self.tokenizer else {}
        return {**words, **(self.task.constant_methods() if self.task else {})} or None


def export_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> ExportedProgram:
    """The program alone, with the options of `import_pretrained`: dtype, max_context, quantize and the rest."""
    return import_pretrained(name_or_folder, **options).program


def import_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    task: str | None = None,
    dtype: torch.dtype | None = None,
    max_context: int | None = None,
    max_batch: int = 8,
    quantize: str | None = None,
    group_size: int = 32,
    bits: Mapping[str, int | str] | None = None,
    calibration: Calibration = True,
    compress: Callable[[nn.Module], Any] | None = None,
    progress: Callable[[str], object] = len,
) -> Imported:
    """Export a model with its natural dynamic dimensions. Its remote code is never run.

    The program is compared with the model in transformers, and one that differs is refused. `task` names another
    head than the model's own. `dtype` is by default the checkpoint's. `max_context` is the most tokens, by default
    1024, or more for a language model whose cache stays small. `quantize` is "int3" to "int6", or "int8", and `bits`
    has other widths, or "float", by module. `calibration` is a text file, or False to round to nearest. `compress`
    changes the module in place before export, as `pomona.backends.coreai.palettize` does.
    """
    require_extra("hub", "transformers", f"Loading {name_or_folder} as a Hugging Face model")
    from pomona.frontends.hub import compression, pretrained, traceable

    name = os.fspath(name_or_folder)
    recipe = Recipe.of(quantize, group_size, bits, calibration)
    source = None if isinstance(calibration, bool) else (Path(calibration), read_text(Path(calibration)))
    loaded, described = pretrained.load(name, task, dtype, traceable.Limits(max_context, max_batch))
    module, loss, summary = loaded.module, None, None
    text = compression.UserText.of(*source, name, loaded) if source else bool(calibration)
    if compress:
        traceable.require_faithful(name, module, loaded.trials)
        loss = compression.compress(loaded, compress)
    with reported_as(f"torch.export cannot trace {name}"), torch.no_grad():
        program = torch.export.export(module, loaded.example, dynamic_shapes=loaded.dynamic)
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in loaded.optional:
            node.meta["custom"] = {OPTIONAL_KEY: True}
    if not compress:
        traceable.require_faithful(name, program.module(), loaded.trials)
    if recipe:
        summary, loss = compression.quantize(program, loaded, recipe, text, progress)
    trials = {each.label: [*each.inputs] for each in loaded.trials}
    return Imported(program, loaded.tokenizer, loss, trials, described, summary)
