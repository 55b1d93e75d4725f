"""Export a Hugging Face model, by its id or from a folder: a language model, a text encoder or an image classifier."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from pomona.compile_specs.signature import OPTIONAL_KEY
from pomona.compile_specs.task import SCORE, Constant, Task
from pomona.compile_specs.tokenizer import METHOD, Tokenizer
from pomona.frontends.failures import reported_as, require_extra
from pomona.frontends.hub.scoring import scoring_program
from pomona.frontends.quantization import affine
from pomona.frontends.quantization.loss import SAMPLE, Loss


@dataclass(frozen=True)
class Imported:
    """A model that is ready to lower."""

    program: ExportedProgram
    tokenizer: Tokenizer | None = None
    loss: Loss | None = None  # Of compressed weights.
    # The inputs on which the program was found to equal the source model, in order, by what they are.
    trials: dict[str, list[Tensor]] = field(default_factory=dict)
    task: Task | None = None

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
    compress: Callable[[nn.Module], Any] | None = None,
) -> Imported:
    """Export a model with its natural dynamic dimensions. Its remote code is never run.

    The program is compared with the model in transformers, and one that differs is refused. `task` names another
    head than the model's own. `dtype` is by default the checkpoint's. `max_context` is the most tokens, by default
    1024, or more for a language model whose cache stays small. `quantize` is "int4" or "int8". `compress` changes
    the module in place before export, as `pomona.backends.coreai.palettize` does.
    """
    require_extra("hub", "transformers", f"Loading {name_or_folder} as a Hugging Face model")
    from pomona.frontends.hub import pretrained, traceable
    from pomona.frontends.hub.language import cached

    name = os.fspath(name_or_folder)
    if quantize:
        affine.check_options(quantize, group_size)
    loaded, described = pretrained.load(name, task, dtype, traceable.Limits(max_context, max_batch))
    module, example = loaded.module, loaded.example
    scored: nn.Module = module
    ids = None
    if isinstance(module, cached.CachedLanguageModel):
        ids = torch.tensor([loaded.tokenizer.encode(SAMPLE)[: module.state.context]]) if loaded.tokenizer else None
        scored, example = cached.EveryPosition(module), (example[0] if ids is None else ids,)

    def outputs(weights: dict[str, Tensor]) -> list[Tensor]:
        with torch.no_grad():
            return tree_leaves(torch.func.functional_call(scored, weights, example, tie_weights=False))

    before = outputs({}) if quantize or compress else None
    if compress:
        traceable.require_faithful(name, module, loaded.trials)
        compress(module)
    with reported_as(f"torch.export cannot trace {name}"), torch.no_grad():
        program = torch.export.export(module, loaded.example, dynamic_shapes=loaded.dynamic)
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in loaded.optional:
            node.meta["custom"] = {OPTIONAL_KEY: True}
    if not compress:
        traceable.require_faithful(name, program.module(), loaded.trials)
    packed = affine.quantize_weights(program, quantize, group_size) if quantize else {}
    loss = before and Loss.between(before, outputs({name: each.unpack() for name, each in packed.items()}), ids)
    trials = {each.label: [*each.inputs] for each in loaded.trials}
    return Imported(program, loaded.tokenizer, loss or None, trials, described)
