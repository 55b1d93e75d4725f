"""Export a Hugging Face model, by its id or from a folder, for the task that it was made for."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from pomona.compile_specs.task import DRAFT, REWIND, SCORE, UNROLLED, Constant, Task
from pomona.compile_specs.tokenizer import METHOD, Tokenizer
from pomona.errors import PomonaError
from pomona.frontends.failures import offering_text_alone, require_extra
from pomona.frontends.hub.load_report import HeadSummary, LoadReport
from pomona.frontends.hub.scoring import scoring_program
from pomona.frontends.hub.unrolling import unrolled_program
from pomona.frontends.options import DEFAULT_BATCH, DISTILL, ImportOptions
from pomona.frontends.progress import Progress, silent
from pomona.frontends.quantization import affine
from pomona.frontends.quantization.corpus import read_text
from pomona.frontends.quantization.loss import Loss
from pomona.frontends.quantization.packed_tensor import PackedTensor
from pomona.frontends.quantization.recipe import Recipe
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
    # The methods that bring a source or an image to `program`, in order. They share their state with it.
    earlier: "dict[str, Imported]" = field(default_factory=dict)
    shards: "list[Imported]" = field(default_factory=list)  # What to lower for each rank, if the model is split.
    load_report: LoadReport = field(default_factory=LoadReport)
    speculative: dict[str, ExportedProgram] = field(default_factory=dict)  # Methods that `program` does not imply.
    draft_head: HeadSummary | None = None

    @property
    def stages(self) -> "dict[str, Imported]":
        """The methods that the file cannot do without, in the order of their use."""
        return {**self.earlier, "forward": self}

    def methods(self, tokens_per_call: int = 1) -> dict[str, ExportedProgram]:
        """For `to_edge_transform_and_lower`.

        A causal language model also gets those of speculative decoding, and on request one that makes several tokens.
        """
        decoding = self.task.decoding if self.task and not self.task.encoding else None
        methods = {name: each.program for name, each in self.stages.items()}
        if tokens_per_call != 1:
            methods[UNROLLED] = unrolled_program(self.program, decoding, tokens_per_call)
        if decoding and (scoring := self.speculative.get(SCORE) or scoring_program(self.program, decoding)):
            methods |= {SCORE: scoring, **self.speculative}
        return methods

    @property
    def constant_methods(self) -> dict[str, Constant] | None:
        """For `to_edge_transform_and_lower`. With them, the .pte is all that `generate` needs."""
        words = {METHOD: self.tokenizer.to_tensor()} if self.tokenizer else {}
        return {**words, **(self.task.constant_methods() if self.task else {})} or None


def export_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> ExportedProgram:
    """The program alone, with the options of `import_pretrained`: dtype, max_context, quantize and the rest."""
    imported = import_pretrained(name_or_folder, **{"draft_head": "none", **options})
    if imported.shards:
        raise PomonaError("Shards are several programs. Lower each of import_pretrained(...).shards.")
    if imported.earlier:
        raise PomonaError(f"{name_or_folder} takes several methods. Lower those of import_pretrained(...).methods().")
    return imported.program


def import_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    compress: Callable[[nn.Module], Any] | None = None,
    tables: Tables | None = None,
    shards: int = 1,
    progress: Progress = silent,
    **options: Any,
) -> Imported:
    """Export a model with its natural dynamic dimensions. Its remote code is never run.

    The program is compared with the model in transformers, and one that differs is refused. The options are the fields
    of `ImportOptions`, which are the model's flags of `pomona export`: task, dtype, max_context, quantize and the rest.
    `compress` changes the module in place before export, as `pomona.backends.coreai.palettize` does, and `calibration`
    also serves the `tables` that it makes. `shards` splits a language model between so many ranks.
    """
    name, given = os.fspath(name_or_folder), ImportOptions.of(options)
    imported = import_with(name, given, progress, compress=compress, tables=tables, shards=shards)
    if left_out := imported.load_report.describe_left_out():
        logging.getLogger("pomona").warning("Left out of %s: %s.", name, left_out)
    return imported


def import_with(
    name: str,
    options: ImportOptions,
    progress: Progress,
    *,
    compress: Callable[[nn.Module], Any] | None,
    tables: Tables | None,
    shards: int,
    ring_buffers: bool = True,
) -> Imported:
    require_extra("hub", "transformers", f"Loading {name} as a Hugging Face model")
    progress(f"Loading {name}")
    from pomona.frontends.hub import compression, drafting, pretrained, traceable
    from pomona.frontends.hub.language import rewinding
    from pomona.frontends.hub.language import shards as sharding

    recipe = Recipe.of(options)
    if not isinstance(shards, int) or shards < 1 or (shards > 1 and compress):
        raise PomonaError(f"shards must be a whole number of 1 or more, and 1 with compress, not {shards!r}.")
    if shards > 1:
        options.rule_out_draft_head("--shards")
    if options.calibration and not (recipe or tables or options.draft_head == DISTILL):
        raise PomonaError("--calibration needs --quantize, --palettize or --draft-head distill.")
    source = (options.calibration, read_text(options.calibration)) if options.calibration else None
    batch, dtype = options.max_batch or DEFAULT_BATCH, getattr(torch, options.dtype) if options.dtype else None
    limits = traceable.Limits(options.max_context, batch, options.image_size, options.max_seconds, ring_buffers)
    is_lossy = bool(recipe or compress)
    loaded, described, checkpoint = pretrained.load(name, options.task, dtype, limits, options.adapter, is_lossy)
    is_packed = any(
        isinstance(each, PackedTensor) for own in loaded.methods.values() for each in own.module.parameters()
    )
    if compress and is_packed:
        raise PomonaError(f"{name} is quantized already. Make palettes from the original checkpoint.")
    loss, summary, state = None, None, dict[str, Tensor]()
    text = compression.UserText.of(*source, name, loaded) if source else options.calibrate
    head = drafting.attach(name, loaded, checkpoint, options, source[1] if source else None, progress)
    if compress:
        for each in loaded.methods.values():
            traceable.require_faithful(name, each.module, each.trials, state)
        loss = compression.compress(loaded, compress, described, tables, text, progress)
    programs, speculative = {}, rewinding.start_recording(loaded.module) if shards == 1 else {}
    with offering_text_alone(name, described.vision):
        if shards > 1 and described.vision:
            raise PomonaError("shards take only text")
        parts = sharding.trace(name, loaded, shards, recipe) if shards > 1 else []
        for method, each in loaded.methods.items():
            progress(f"Tracing {method}")
            programs[method] = traceable.traced(name, each, None if compress else state)
    if head and not head.left_out:
        progress(f"Tracing {DRAFT}")
        speculative[DRAFT] = drafting.drafting_program(loaded.module)
    every = [*speculative.values(), *programs.values()]
    load_report = checkpoint.close(every)
    if recipe:
        summary, loss = compression.quantize(every, loaded, described, recipe, text, progress, parts)
    if is_packed:
        for program in (*every, *(each.program for each in parts)):
            affine.keep_packed(program)
    if REWIND in speculative and described.decoding:
        if scoring := scoring_program(programs["forward"], described.decoding):
            speculative[SCORE] = scoring
        rewinding.stop_recording(programs["forward"])
    trials = {method: {each.label: [*each.inputs] for each in own.trials} for method, own in loaded.methods.items()}
    earlier = {method: Imported(programs[method], trials=trials[method]) for method in loaded.earlier}
    by_rank = [Imported(each, loaded.tokenizer, task=described) for each in sharding.signed(parts, described)]
    return Imported(
        programs["forward"],
        loaded.tokenizer,
        loss,
        trials["forward"],
        described,
        summary,
        earlier,
        by_rank,
        load_report,
        speculative,
        head,
    )
