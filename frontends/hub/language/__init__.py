"""A causal language model: how to call it, how large a context it gets, and the texts that it is checked on."""

import contextlib
import inspect
import itertools

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.pytorch_utils import Conv1D

from pomona.compile_specs.task import Decoding
from pomona.errors import PomonaError
from pomona.frontends.hub import rotary
from pomona.frontends.hub.checkpoint import Pretrained, Processor, read_tokenizer
from pomona.frontends.hub.generation.settings import Settings
from pomona.frontends.hub.generation.tool_calls import chat_tokenizer
from pomona.frontends.hub.language.cached import CachedLanguageModel, CallConvention
from pomona.frontends.hub.language.interfaces import NeedsOwnAttentionError
from pomona.frontends.hub.language.state import ROLLBACK, State
from pomona.frontends.hub.language.window import ImageUse, ImageWindow
from pomona.frontends.hub.traceable import DEFAULT_CONTEXT, Limits, Traceable, Trial, random_ids
from pomona.frontends.quantization.loss import SAMPLE

_EXAMPLE_TOKENS = 8
_TOKENS_FOR_EXPERTS = 16  # The backends read experts where they lie, but PyTorch copies them for each token.
_CONTEXTS = (DEFAULT_CONTEXT, 2048, 4096, 8192, 16384, 32768)
# A cache takes all its memory with the first token. So by default it gets a share of the weights', within these ends.
_CACHE_SHARE, _LEAST_CACHE, _MOST_CACHE = 0.2, 2**25, 2**29
_CONTEXT_FOR_IMAGES = 4096  # A photo often takes more than a thousand tokens.
_IMAGE_WINDOW = 512  # The engine's longest call.


def prepare(
    name: str, model: Pretrained, limits: Limits, theirs: Processor | None = None, images: ImageUse | None = None
) -> Traceable:
    """`theirs` is the tokenizer, if it is not the checkpoint's own."""
    limits.require_use(name, text=True)
    settings, model = Settings(name, model), _text_half(model)
    limit = max(getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", 0) or 0, 0) or None
    chunk = limits.context(limit)
    convention, state = _call_convention(model, chunk, limits.ring_buffers)
    if not state.layers:
        raise PomonaError(f"{type(model).__name__} keeps no state in transformers' cache, so it cannot read on.")
    context = limits.max_context or _default_context(model, state, convention, limit)
    if images and not limits.max_context:
        context = max(context, min(_CONTEXT_FOR_IMAGES, limit or _CONTEXT_FOR_IMAGES))
    if images and images.bidirectional and convention.own_attention:
        raise PomonaError("it attends within an image in both directions, and with attention code of its own")
    theirs = theirs or read_tokenizer(name)
    ids = random_ids(model, 1, context)
    if theirs:
        ids = torch.tensor([list(itertools.islice(itertools.cycle(theirs(SAMPLE).input_ids), context))])
    count, length = min(_EXAMPLE_TOKENS, context), Dim("tokens", min=1, max=chunk)
    # A context that grew by default ends before frequencies change, so it needs no such trial of thousands of tokens.
    thresholds = {each for each in rotary.thresholds(model) if each <= chunk}
    trials = _trials(model, ids, {count, *_windows(model), *thresholds}, chunk)

    rotary.fix_frequencies(model, context)
    if not (images and images.axes):
        rotary.use_one_grid(model)
    _use_linears(model)
    model.set_experts_implementation("batched_mm")
    state = State(context, limits.ring_buffers)
    module = CachedLanguageModel(model, state, convention, rotary.rotate_both_ways(model)).eval()
    if images:
        module.images = ImageWindow(images, min(_IMAGE_WINDOW, chunk), model.get_input_embeddings().weight)
    ring, is_recurrent = module.state.ring, module.state.is_recurrent
    sizes = Decoding(context, chunk, ring=ring, rollback=ROLLBACK if ring else 0, is_recurrent=is_recurrent)
    decoding, example = settings.decoding(sizes, theirs), (ids[:, :count].clone(), torch.arange(count))
    tokenizer = theirs and chat_tokenizer(theirs, decoding.stop_ids)
    return Traceable(module, example, ({1: length}, {0: length}), trials, tokenizer, decoding=decoding)


def _text_half(model: Pretrained) -> Pretrained:
    """A multimodal model's language model in its own class, whose masks know nothing of images, if that is equal."""
    config = model.config.get_text_config(decoder=True)
    kind: Pretrained = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if config is model.config or kind is None:
        return model
    with torch.device("meta"):
        half = kind(config).eval()
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    if type(decoder) is not type(half.base_model) or head is None:
        return model
    setattr(half, half.base_model_prefix, decoder)
    half.set_output_embeddings(head)
    half.generation_config, ids = model.generation_config, random_ids(model, 1, 2)
    is_equal = torch.equal(*(each(input_ids=ids, use_cache=False).logits for each in (half, model)))
    return half if is_equal else model


def _call_convention(model: Pretrained, context: int, ring_buffers: bool) -> tuple[CallConvention, State]:
    """Try the model out, and leave it as it was. Also return the state that it made."""
    ids, own = random_ids(model, 1, 2), model.config._attn_implementation
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters and torch.equal(
        model(input_ids=ids, use_cache=False).logits,
        model(input_ids=ids, use_cache=False, position_ids=torch.arange(2)[None]).logits,
    )

    def tried(convention: CallConvention) -> tuple[CallConvention, State]:
        return convention, CachedLanguageModel(model, State(context, ring_buffers), convention).state

    try:
        # Our stand-in for a mask is no tensor, so a model that computes with it fails in several ways.
        with contextlib.suppress(NeedsOwnAttentionError, AttributeError, TypeError):
            return tried(CallConvention(takes_positions))
        return tried(CallConvention(takes_positions, own))
    finally:
        model.set_attn_implementation(own)


def _default_context(model: Pretrained, state: State, convention: CallConvention, limit: int | None) -> int:
    """The most tokens that cost little memory, and no time. `state` is for the least that the model would get."""
    if convention.own_attention:  # It may compute with the whole cache, however little is filled.
        return state.context
    rings = {span: span.size + ROLLBACK for span in state.token_bytes if span.size and state.ring_buffers}

    def cache_bytes(context: int) -> int:
        return sum(size * min(rings.get(span, context), context) for span, size in state.token_bytes.items())

    budget = min(max(_CACHE_SHARE * sum(each.nbytes for each in model.parameters()), _LEAST_CACHE), _MOST_CACHE)
    ends = [end for end in (limit, rotary.doubles_from(model)) if end]
    fitting = [n for n in _CONTEXTS if cache_bytes(n) <= budget]
    return max(state.context, min([max(fitting, default=0), *ends]))


def trial_length(model: Pretrained, chunk: int) -> int:
    has_experts = any(hasattr(each, "has_gate") for each in model.modules())  # transformers marks its experts so.
    return min(chunk, _TOKENS_FOR_EXPERTS) if has_experts else chunk


def _trials(model: Pretrained, ids: Tensor, lengths: set[int], chunk: int) -> list[Trial]:
    """Read up to each of the lengths, and then one token past it. The model itself reads all anew, with no cache."""
    ends = {stop for length in lengths for stop in (length, length + 1) if stop <= ids.shape[1]}
    chunk, trials = trial_length(model, chunk), []
    for first, end in itertools.pairwise(sorted({0, 1, *ends})):
        cuts = [*range(first, end, chunk), end]
        lasts = torch.tensor(cuts[1:]) - 1
        logits = model(input_ids=ids[:, :end], use_cache=False, logits_to_keep=lasts).logits
        logits = logits[:, lasts] if logits.shape[1] == end else logits  # Some models always give all.
        for (start, stop), expected in zip(itertools.pairwise(cuts), logits.split(1, 1), strict=True):
            trials.append(Trial(f"token {stop} of a text", (ids[:, start:stop], torch.arange(start, stop)), expected))
    return trials


def _windows(model: Pretrained) -> set[int]:
    _, layers = get_layer_types_and_kwargs(model.config.get_text_config(decoder=True))
    return {size for layer in layers if (size := layer.get("sliding_window"))}


def _use_linears(model: nn.Module) -> None:
    """GPT-2 keeps its weights transposed, where neither the quantizer nor the fusions would find them."""
    for name, old in list(model.named_modules()):
        if isinstance(old, Conv1D):
            new = nn.Linear(old.nx, old.nf, device="meta")
            new.weight, new.bias = nn.Parameter(old.weight.T.contiguous()), old.bias
            model.set_submodule(name, new)
