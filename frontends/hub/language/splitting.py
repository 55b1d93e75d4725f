"""Split a language model's modules between ranks, by transformers' own plans for tensor and expert parallelism."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.distributed.parallel_utils import replace_layer_number_by_wildcard

from pomona.compile_specs.group import DEFAULT_NAME
from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.quantization.recipe import Recipe

c10d = torch.ops._c10d_functional

_MOST_RANKS = 64
# These leave a module whole. They are about gradients, or about transformers' own kind of tensor.
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params")


@dataclass(frozen=True)
class Extent:
    """What is divided: `count` things of `width` elements each."""

    what: str
    count: int
    width: int = 1
    may_be_uneven: bool = False  # Then the last rank has fewer.
    may_repeat: bool = False  # Then several ranks can have the same one.

    def span(self, rank: int, ranks: int) -> range:
        """A rank's elements. It is empty if they do not divide."""
        each = math.ceil(self.count / ranks)
        if self.may_repeat and ranks % self.count == 0:
            first = rank * self.count // ranks
        elif self.may_be_uneven or self.count % ranks == 0:
            first = rank * each
        else:
            return range(0)
        return range(first * self.width, min(first + each, self.count) * self.width)


class Cut(NamedTuple):
    """A rank's part of a weight."""

    axis: int
    span: range

    def of(self, tensor: Tensor, unit: int = 1) -> Tensor:
        """`tensor` has one element for `unit` of the weight's."""
        return tensor.narrow(self.axis, self.span.start // unit, len(self.span) // unit)


@dataclass(frozen=True)
class Share:
    """A rank's part of a module."""

    span: range
    whole: int  # The elements of all ranks.
    ranks: int


@dataclass(frozen=True)
class Piece:
    """How one module is split."""

    module: str
    extent: Extent
    axes: dict[str, int]  # By the names of its weights.
    adapt: Callable[[nn.Module, Share], None] | None = None


class Split:
    def __init__(self, name: str, model: Pretrained, ranks: int, recipe: Recipe | None) -> None:
        self._model, self.ranks, self._pieces = model, ranks, _pieces(name, model, recipe)
        if misfits := self._misfits(ranks):
            counts = [str(count) for count in range(1, _MOST_RANKS + 1) if not self._misfits(count)]
            raise PomonaError(
                f"{name} does not divide into {ranks} shards: it has {' and '.join(misfits)}. "
                f"The counts that do are {', '.join(counts)}."
            )

    def _misfits(self, ranks: int) -> list[str]:
        extents = dict.fromkeys(piece.extent for piece in self._pieces)
        return [f"{each.count} {each.what}" for each in extents if not each.span(ranks - 1, ranks)]

    def cuts(self, rank: int) -> dict[str, Cut]:
        """By the names of the weights."""
        return {
            f"{piece.module}.{name}": Cut(axis, piece.extent.span(rank, self.ranks))
            for piece in self._pieces
            for name, axis in piece.axes.items()
        }

    def model_of(self, rank: int) -> Pretrained:
        """Its weights are views of the whole model's, and tied ones stay tied."""
        tensors = (*self._model.parameters(), *self._model.buffers())
        copied = copy.deepcopy(self._model, {id(each): each for each in tensors})
        part_of = functools.cache(lambda weight, cut: nn.Parameter(cut.of(weight.detach()), requires_grad=False))
        for name, cut in self.cuts(rank).items():
            owner, _, attribute = name.rpartition(".")
            setattr(copied.get_submodule(owner), attribute, part_of(self._model.get_parameter(name), cut))
        for piece in self._pieces:
            if piece.adapt:
                share = Share(piece.extent.span(rank, self.ranks), piece.extent.count * piece.extent.width, self.ranks)
                piece.adapt(copied.get_submodule(piece.module), share)
        return copied


def _pieces(name: str, model: Pretrained, recipe: Recipe | None) -> list[Piece]:
    plan = {**(model.tp_plan or {}), **(model.ep_plan or {})}
    if not any(".*." in key for key in plan):
        raise PomonaError(f"transformers has no plan to split the layers of {name}, a {type(model).__name__}.")
    pieces = []
    for path, module in model.named_modules():
        style = plan.get(replace_layer_number_by_wildcard(path), _WHOLE[0])
        if style not in _WHOLE:
            pieces.append(_piece(model, path, style, recipe))
        for own, weight in module.named_parameters(recurse=False):
            style = plan.get(replace_layer_number_by_wildcard(f"{path}.{own}"), _WHOLE[0])
            if style not in _WHOLE:
                pieces.append(_weight_piece(path, own, weight, style))
    return pieces


def _piece(model: Pretrained, path: str, style: str, recipe: Recipe | None) -> Piece:
    module, name = model.get_submodule(path), path.rpartition(".")[2]
    if isinstance(module, nn.Linear):
        rows = dict.fromkeys(dict(module.named_parameters()), 0)
        if style in ("colwise", "unit_colwise"):
            return Piece(path, _outputs(model, path, may_repeat=style == "unit_colwise"), rows)
        if style in ("colwise_gather_output", "colwise_rep"):
            return Piece(path, Extent(f"outputs of {name}", module.out_features, may_be_uneven=True), rows, _gather)
        if style in ("rowwise", "rowwise_split_input", "rowwise_rep"):
            inputs = Extent(f"inputs of {name}", module.in_features)
            if recipe and recipe.bits([f"{path}.weight"]) and inputs.count % (size := recipe.group_size) == 0:
                inputs = Extent(f"quantized groups of {size} in a row of {name}", inputs.count // size, size)
            return Piece(path, inputs, {"weight": 1}, _add_up if style == "rowwise" else _select_and_add_up)
    if isinstance(module, nn.Embedding) and style == "embedding_rowwise":
        return Piece(
            path, Extent(f"rows of {name}", module.num_embeddings, may_be_uneven=True), {"weight": 0}, _look_up
        )
    if style == "ep_dispatch_experts" and hasattr(module, "has_gate"):  # transformers' interface for experts.
        return Piece(path, Extent("experts", module.num_experts), {}, _route)
    if style == "all_reduce":
        return Piece(path, Extent(name, 1, may_repeat=True), {}, _sum_results)
    raise _unknown(path, style)


def _weight_piece(path: str, name: str, weight: Tensor, style: str) -> Piece:
    if style == "grouped_gemm":
        return Piece(path, Extent("experts", len(weight)), {name: 0})
    if style == "colwise" and weight.ndim == 1:  # Such as a sink for each head.
        return Piece(path, Extent(name, len(weight)), {name: 0})
    raise _unknown(f"{path}.{name}", style)


def _unknown(path: str, style: str) -> PomonaError:
    return PomonaError(f"transformers' plan splits {path} as {style!r}, which pomona cannot do.")


def _outputs(model: Pretrained, path: str, may_repeat: bool) -> Extent:
    """Attention is split between its heads."""
    (owner, _, name), size = path.rpartition("."), model.get_submodule(path).out_features
    layer = model.get_submodule(owner)
    if isinstance(width := getattr(layer, "head_dim", None), int) and size % width == 0:
        return Extent(f"heads of {name}", size // width, width, may_repeat=may_repeat)
    if type(layer).__name__.endswith("Attention"):
        heads = math.gcd(size, model.config.get_text_config(decoder=True).num_attention_heads)
        return Extent(f"heads of {name}", heads, size // heads)
    return Extent(f"outputs of {name}", size)


def _sum(x: Tensor) -> Tensor:
    return c10d.wait_tensor(c10d.all_reduce(x, "sum", DEFAULT_NAME))


def _sum_results(module: nn.Module, share: Share) -> None:
    module.register_forward_hook(lambda _, inputs, result: _sum(result))


def _add_up(linear: nn.Module, share: Share) -> None:
    if share.span.start:  # One rank adds the bias, in its matmul's own kernel.
        linear.register_parameter("bias", None)
    _sum_results(linear, share)


def _select_and_add_up(linear: nn.Module, share: Share) -> None:
    linear.register_forward_pre_hook(lambda _, inputs: Cut(-1, share.span).of(inputs[0]))
    _add_up(linear, share)


def _gather(linear: nn.Module, share: Share) -> None:
    lacking = math.ceil(share.whole / share.ranks) - len(share.span)

    def gathered(_: nn.Module, inputs: object, own: Tensor) -> Tensor:
        rows = (nn.functional.pad(own, (0, lacking)) if lacking else own).movedim(-1, 0)
        every = c10d.wait_tensor(c10d.all_gather_into_tensor(rows, share.ranks, DEFAULT_NAME))
        return every[: share.whole].movedim(0, -1).clone(memory_format=torch.contiguous_format)

    linear.register_forward_hook(gathered)


def _look_up(embedding: nn.Module, share: Share) -> None:
    """Each id's place comes from a table, so that an id out of range fails as it does in the whole model."""
    places, look_up = torch.arange(share.whole, dtype=torch.int32)[:, None] - share.span.start, embedding.forward
    embedding.register_buffer("places", places)

    def forward(ids: Tensor) -> Tensor:
        place = nn.functional.embedding(ids, embedding.get_buffer("places"))
        nearest = place.clamp(0, len(share.span) - 1)
        return _sum(torch.where(nearest == place, look_up(nearest[..., 0]), 0))

    vars(embedding).update(forward=forward, padding_idx=None)


def _route(experts: nn.Module, share: Share) -> None:
    """Where a token chose another rank's expert, it gets one of this rank's, with no weight."""
    compute = experts.forward

    def forward(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        place = chosen - share.span.start
        nearest = place.clamp(0, len(share.span) - 1)
        return _sum(compute(x, nearest, torch.where(nearest == place, weights, 0)))

    vars(experts).update(forward=forward, num_experts=len(share.span))
