"""Give a language model a draft head: the checkpoint's own, a published drafter, or one that is distilled here."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub.checkpoint import read_tokenizer
from pomona.frontends.hub.drafting import mtp, published, training
from pomona.frontends.hub.drafting.sampling import Template
from pomona.frontends.hub.language.cached import CachedLanguageModel
from pomona.frontends.hub.language.head import STATE, DraftHead
from pomona.frontends.hub.language.state import Call
from pomona.frontends.hub.load_report import HeadSummary
from pomona.frontends.hub.traceable import Traceable
from pomona.frontends.hub.weights import Checkpoint
from pomona.frontends.locations import Source
from pomona.frontends.options import AUTO, DEFAULT_MINUTES, DISTILL, NONE, ImportOptions
from pomona.frontends.progress import Progress


class _Draft(nn.Module):
    """The method, on the same weights and state as `forward`."""

    def __init__(self, module: CachedLanguageModel) -> None:
        super().__init__()
        assert module.draft_head
        self.model, self.state, self.draft_head = module.model, module.state, module.draft_head

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> tuple[Tensor, Tensor]:
        return self.draft_head.draft(self.model, Call(self.state, cache_position, is_checked=False), input_ids)


def _example() -> tuple[Tensor, Tensor]:
    return torch.ones(1, 1, dtype=torch.int64), torch.ones(1, dtype=torch.int64)


def attach(
    name: str, loaded: Traceable, checkpoint: Checkpoint, options: ImportOptions, text: str | None, progress: Progress
) -> HeadSummary | None:
    """`text` is the user's. The checkpoint's own head is left out if it cannot run, and the summary says why."""
    module, asked = loaded.module, options.draft_head
    own = mtp.stored_names(checkpoint.config, checkpoint.unread) if isinstance(module, CachedLanguageModel) else []
    if asked == NONE or (asked == AUTO and not own):
        return None
    if not isinstance(module, CachedLanguageModel):
        raise PomonaError(f"Only a causal language model takes a draft head, and {name} is none.")
    try:
        if module.long_from is not None:
            raise PomonaError(f"A draft head needs a --max-context of at most {module.long_from} with this model.")
        if asked == DISTILL:
            return _distilled(loaded, module, name, options, text, progress)
        if asked != AUTO:
            progress(f"Loading {asked}")
            return _install(module, published.load(asked, module.model), asked)
        with reported_as("The multi-token prediction layers cannot be loaded"):
            head = mtp.load(module.model, {key: checkpoint.unread[key] for key in own})
        summary = _install(module, head, "the checkpoint's multi-token prediction layers")
    except PomonaError as error:
        if asked != AUTO:
            raise
        module.draft_head = None
        if STATE in module.state.layers:
            del module.state.layers[STATE]
        module.state.reset()
        return HeadSummary(left_out=str(error))
    checkpoint.load_report.left_out = [key for key in checkpoint.load_report.left_out if key not in own]
    return summary


def drafting_program(module: nn.Module) -> ExportedProgram:
    assert isinstance(module, CachedLanguageModel)
    with reported_as("torch.export cannot trace the draft head, which --draft-head none leaves out"), torch.no_grad():
        return torch.export.export(_Draft(module).eval(), _example())


def _install(module: CachedLanguageModel, head: DraftHead, source: str) -> HeadSummary:
    if head.length + 2 > module.state.context:
        raise PomonaError(f"The context is too short for drafts of {head.length} tokens.")
    module.draft_head = head.eval()
    with reported_as(f"The draft head ({source}) fails on a sample input"), torch.no_grad():
        module.make_buffers()
        _Draft(module)(*_example())
    module.state.reset()
    return HeadSummary(source, head.length, sum(each.numel() for each in head.parameters()))


def _distilled(
    loaded: Traceable,
    module: CachedLanguageModel,
    name: str,
    options: ImportOptions,
    text: str | None,
    progress: Progress,
) -> HeadSummary:
    assert loaded.decoding
    minutes = options.distill_minutes or DEFAULT_MINUTES
    with Source.of(name, options.adapter).for_libraries() as folder:
        template = Template.of(read_tokenizer(folder), loaded.decoding.stop_ids)
    ids = loaded.tokenizer.backend.encode(text, add_special_tokens=False).ids if text and loaded.tokenizer else []
    model = training.on_fastest_device(module.model)
    model.set_attn_implementation(module.convention.own_attention or ("sdpa" if model._supports_sdpa else "eager"))
    model.set_experts_implementation("eager")
    with reported_as("Distilling a draft head failed"):
        made = training.distill(model, template, ids, loaded.decoding.context, minutes, progress)
    source = f"distilled on {made.tokens:,} tokens{', cut short by --distill-minutes' if made.is_cut_short else ''}"
    summary = _install(module, made.head.to(module.model.dtype), source)
    return replace(summary, tokens_per_pass=made.tokens_per_pass)
