"""Lower a model to a file, and put the file in place only once it has been checked."""

import gc
import itertools
import shutil
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from executorch.exir.backend.partitioner import Partitioner
from rich.console import Group, RenderableType
from torch.export import ExportedProgram

from pomona.backends.partition.partitioner import DelegatePartitioner
from pomona.backends.partition.state import UnsharedStateError
from pomona.compile_specs import coreai_assets
from pomona.compile_specs.files import copy_access, destination, names_of, replacing, scratch_folder
from pomona.compile_specs.task import ANY_LENGTH, SCORE, UNROLLED, Task
from pomona.errors import PomonaError
from pomona.frontends.failures import offering_text_alone
from pomona.frontends.hub import Imported
from pomona.frontends.hub.load_report import HeadSummary, LoadReport
from pomona.frontends.progress import Progress, silent
from pomona.frontends.quantization.loss import Loss
from pomona.frontends.quantization.selection import Summary
from pomona.runtime_bridge.model import Model, load
from pomona.tools.contents import inspect_file
from pomona.tools.lowering import (
    COREAI,
    backend_id,
    backend_name,
    listed_sizes,
    lower_methods,
    lower_stages,
    off_neural_engine,
    why_not_here,
)
from pomona.tools.reports import Report, counted, facts, in_bytes, text
from pomona.tools.shards.files import on_local_ranks, shard_names, why_not_together, write_list
from pomona.tools.verify.check import Verification, check_in_turn, check_model
from pomona.tools.verify.unrolled import check_unrolled


@dataclass(frozen=True)
class Export(Report):
    ok: bool  # If not, the check found a mismatch and nothing was written.
    file: Path
    backend: str
    size: int
    sidecars: list[str]
    partitions: int
    operators_outside: int
    has_tokenizer: bool
    loss: Loss | None
    check: Verification | None
    not_checked: str | None  # Why there is no check.
    sizes: list[str]  # The only ones that the file takes, for each dimension that has such a list.
    task: Task | None
    quantized: Summary | None
    shards: list[list[str]]  # The files that each rank needs besides `file`.
    checkpoint: LoadReport
    off_neural_engine: list[str]  # What will run on another unit, if the Neural Engine was asked for.
    not_speculative: str | None  # Why a causal language model has no method for speculative decoding.
    draft_head: HeadSummary | None

    def __rich__(self) -> RenderableType:
        if self.check is not None and not self.ok:
            advice = (
                f"{self.file} was not written. `pomona verify` finds the operator, and --no-check writes it anyway."
            )
            return Group(self.check, text(advice))
        outside = (
            f"{counted(self.operators_outside, 'operator')} outside" if self.operators_outside else "nothing outside"
        )
        made = [each.call for each in self.check.checks if each.error is not None] if self.check else []
        left_out = ", ".join(self.task.left_out) if self.task else ""
        kept = "text and images are" if self.task and self.task.vision else "text half is"
        halves = left_out and f"{left_out}. Only the checkpoint's {kept} exported."
        return facts(
            {
                "Wrote": f"{self.file} ({in_bytes(self.size)}{', with its tokenizer' * self.has_tokenizer})",
                "Task": self.task,
                "Checkpoint": self.checkpoint.format,
                "Adapter": "\n".join(self.checkpoint.adapters),
                "Left out": "\n".join(filter(None, (halves, self.checkpoint.describe_left_out()))),
                "Beside it": "" if self.shards else ", ".join(self.sidecars),
                **{f"For rank {rank}": ", ".join(names) for rank, names in enumerate(self.shards)},
                "Delegated": f"{counted(self.partitions, 'partition')} on {self.backend}, {outside}",
                "Off the Neural Engine": "\n".join(self.off_neural_engine),
                "Sizes": "; ".join(self.sizes),
                "Quantized": self.quantized,
                "Not quantized": self.quantized and self.quantized.describe_left(),
                "Loss": self.loss,
                "Speculative decoding": self.not_speculative and f"left out: {self.not_speculative}",
                "Draft head": self.draft_head,
                "Checked": "; ".join(made),
                "Result": self.check.verdict if self.check else None,
                "Not checked": self.not_checked,
            }
        )


def export(
    model: Imported,
    partitioner: Partitioner,
    path: Path,
    *,
    check: bool = True,
    tolerance: float | None = None,
    speculate: bool = True,
    tokens_per_call: int = 1,
    progress: Progress = silent,
) -> Export:
    """The check leaves out the upper end of each dynamic range, which `verify` covers, and adds the model's trials."""
    if tokens_per_call != 1 and (why := _why_not_unrolled(partitioner, speculate)):
        raise PomonaError(f"Several tokens in a call {why}.")
    with scratch_folder(beside=path) as folder:
        staged = folder / "model.pte"
        files = [folder / name for name in shard_names(model, path)] or [staged]
        for rank, (part, file) in enumerate(zip(model.shards or [model], files, strict=True)):
            progress(f"Lowering {f'rank {rank} ' if model.shards else ''}to {backend_name(partitioner)}")
            gc.collect()  # Graphs have cycles, so the weights that the last stage made or replaced are still held.
            with offering_text_alone("The model", model.task and model.task.vision):
                methods, not_speculative = _lower(part, partitioner, file, speculate, tokens_per_call, progress)
        if model.shards:
            write_list(model, [file.name for file in files], staged)
        not_checked = _why_unchecked(model, partitioner, folder) if check else "as asked"
        result = None
        if not not_checked:
            progress("Comparing with eager")
            gc.collect()
            if model.shards and SCORE in methods:
                methods = model.methods()  # The ranks together have to equal the whole model.
            with on_local_ranks(staged, len(files)) if model.shards else nullcontext(load(staged)) as loaded:
                result = _check(loaded, model, methods, partitioner, tolerance)
        found = [inspect_file(file) for file in files]
        contents, size = found[0], staged.stat().st_size
        sidecars = sorted(each.name for each in folder.iterdir() if each != staged)
        ok = result is None or result.ok
        if ok:
            _publish(staged, sidecars, path)
    forward = next(method for method in contents.methods if method.name == "forward")
    needed = [method for method in contents.methods if method.name in model.stages]
    counts = sum(len(each.delegates) for each in needed), sum(sum(each.operators_outside.values()) for each in needed)
    name, has_tokenizer = backend_name(partitioner), model.tokenizer is not None
    listed = zip(forward.inputs, listed_sizes(partitioner), strict=False)
    sizes = [f"{slot.name}[{axis}] in {values}" for slot, dims in listed for axis, values in dims.items()]
    return Export(
        ok,
        path,
        name,
        size,
        sidecars,
        *counts,
        has_tokenizer,
        model.loss,
        result,
        not_checked,
        sizes,
        model.task,
        model.quantized,
        [[each.file.name, *(own.name for own in each.sidecars)] for each in found if model.shards],
        model.load_report,
        off_neural_engine(partitioner, model.program),
        not_speculative,
        None if not_speculative else model.draft_head,
    )


def _why_not_unrolled(partitioner: Partitioner, speculate: bool) -> str | None:
    if backend_id(partitioner) != COREAI:
        return "are for Core AI. MLX queues each token ahead by itself"
    if listed_sizes(partitioner):
        return "need dynamic sizes, and this export has a list of them"
    return None if speculate else "are draft tokens, which --no-speculate rules out"


def _why_unchecked(model: Imported, partitioner: Partitioner, folder: Path) -> str | None:
    return why_not_together(folder) if model.shards else why_not_here(partitioner, model.program)


def _check(
    loaded: Model,
    model: Imported,
    methods: dict[str, ExportedProgram],
    partitioner: Partitioner,
    tolerance: float | None,
) -> Verification:
    result = check_in_turn(loaded, model, partitioner, tolerance, largest=False)
    if result.ok and SCORE in methods:
        loaded.reset()
        scored, _ = check_model(loaded, methods[SCORE], partitioner, tolerance, largest=False, method=SCORE)
        if not scored.ok:
            return scored
    if result.ok and UNROLLED in methods:
        loaded.reset()
        checks = [*result.checks, *check_unrolled(loaded, model.program, tolerance)]
        return replace(result, ok=checks[-1].ok, checks=checks)
    return result


def _lower(
    model: Imported, partitioner: Partitioner, path: Path, speculate: bool, tokens_per_call: int, progress: Progress
) -> tuple[dict[str, ExportedProgram], str | None]:
    """The methods that were written, and why speculative decoding is left out, if it is."""
    if model.task and model.task.encoding and tokens_per_call == 1:
        return lower_stages(model, partitioner, path, progress), None
    constants, alone = model.constant_methods, {name: each.program for name, each in model.stages.items()}
    if listed_sizes(partitioner) and model.task and model.task.vision and model.task.vision.bidirectional:
        raise PomonaError("an image's tokens need one call of their own length, and this export has a list of sizes")
    if listed_sizes(partitioner) and constants and ANY_LENGTH in constants:
        constants[ANY_LENGTH] = False
    why_not = _why_not_speculative(partitioner, speculate)
    methods = alone if why_not else model.methods(tokens_per_call)
    try:
        lower_methods(methods, partitioner, path, constants, progress)
    except UnsharedStateError as error:
        if UNROLLED in methods or SCORE not in methods:
            raise
        methods, why_not = alone, str(error)
        lower_methods(methods, partitioner, path, constants, progress)
    if SCORE in methods or not (model.task and model.task.decoding):
        return methods, None
    return methods, why_not or "the model cannot give the logits of several positions in one forward pass"


def _why_not_speculative(partitioner: Partitioner, speculate: bool) -> str | None:
    if not speculate:
        return "as asked"
    if not isinstance(partitioner, DelegatePartitioner):
        return f"it needs a second method on the same KV cache, which {backend_name(partitioner)} cannot share"
    return "it needs dynamic sizes, and this export has a list of them" if listed_sizes(partitioner) else None


def _publish(staged: Path, sidecars: list[str], path: Path) -> None:
    """The .pte goes last. Sidecars are named by their content, so the old file's own stay as they are."""
    for home, name in itertools.product(names_of(path), sidecars):
        source, target = staged.with_name(name), home.with_name(name)
        if source.is_dir():
            asset = replace(coreai_assets.describe(source), name=name)
            copy_access(path, source)
            coreai_assets.publish_copy(asset, source, home.parent)
        elif not path.is_symlink():  # A shard may be too large to be on the disk twice.
            copy_access(target if target.exists() else path, source)
            source.replace(destination(target))
        else:
            with source.open("rb") as data, replacing(target, like=path) as file:
                shutil.copyfileobj(data, file)
    copy_access(path, staged)
    staged.replace(destination(path))
