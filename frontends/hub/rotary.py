"""Rotary embeddings whose frequencies depend on the length of the text, or that are made for images too."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from pomona.frontends.hub.checkpoint import Pretrained

_ORIGINAL = "original_max_position_embeddings"


def thresholds(model: Pretrained) -> set[int]:
    """The lengths up to which the model was first trained. Past one, it may treat positions in another way."""
    settings = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return {each[_ORIGINAL] for each in (settings, *settings.values()) if isinstance(each, dict) and _ORIGINAL in each}


def doubles_from(model: Pretrained) -> int | None:
    """The length past which a context needs `rotate_both_ways`, if there is one."""
    is_long = any(getattr(each, "rope_type", None) == "longrope" for each in model.modules())
    return min(thresholds(model)) if is_long else None


def fix_frequencies(model: Pretrained, context: int) -> None:
    """Where no text within `context` changes them, so that they are constants and not state.

    Dynamic NTK scaling starts past `max_position_embeddings`, which no context exceeds.
    """
    fixed = {"dynamic", "longrope"} if context <= min(thresholds(model), default=context) else {"dynamic"}
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        if isinstance(kinds, dict):  # By the kind of layer.
            module.rope_type = {layer: "default" if kind in fixed else kind for layer, kind in kinds.items()}
        elif kinds in fixed:
            _fix(module, 1)


def _fix(module: Pretrained, length: int) -> nn.Module:
    module(torch.zeros(1), torch.tensor([[length - 1]]))  # Each call sets the frequencies for its length.
    module.rope_type = "default"
    return module


class _OneGrid(nn.Module):
    def __init__(self, rotary: Pretrained) -> None:
        super().__init__()
        self.inv_freq, self.scale = nn.Buffer(rotary.inv_freq.float(), persistent=False), rotary.attention_scaling

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        angles = (position_ids[0] if position_ids.ndim == 3 else position_ids)[..., None].float() * self.inv_freq
        angles = torch.cat([angles, angles], -1)
        return (angles.cos() * self.scale).to(x.dtype), (angles.sin() * self.scale).to(x.dtype)


def use_one_grid(model: Pretrained) -> None:
    """A token of text has one position in time, height and width alike. Written so, its RoPE reaches the kernel."""
    given = torch.zeros(1), torch.arange(4).expand(3, 1, 4)
    for name, module in list(model.named_modules()):
        if hasattr(module, "mrope_section") and getattr(module, "rope_type", None) == "default":
            plain = _OneGrid(module)
            if all(map(torch.equal, plain(*given), module(*given))):  # Some lay their frequencies out in another way.
                model.set_submodule(name, plain)


class _ShortAndLong(nn.Module):
    def __init__(self, rotary: nn.Module, threshold: int) -> None:
        super().__init__()
        self.long, self.short = _fix(copy.deepcopy(rotary), threshold + 1), _fix(rotary, 1)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.cat, zip(self.short(x, position_ids), self.long(x, position_ids), strict=True)))


def rotate_both_ways(model: Pretrained) -> int | None:
    """Give a batch's first row long RoPE's short frequencies, and its second the long. Return where the second holds.

    Once a text passes that length, all of it is rotated anew, which changes the keys and values of every later
    layer. So no cache of the short form can be carried over, and the long form has to be kept from the start.
    """
    threshold = doubles_from(model)
    for name, module in list(model.named_modules()):
        if threshold and getattr(module, "rope_type", None) == "longrope":
            model.set_submodule(name, _ShortAndLong(module, threshold))
    return threshold


@contextmanager
def short_only(model: nn.Module) -> Iterator[None]:
    """Undo `rotate_both_ways` for a while, so that the model takes any batch of short texts."""
    both = {name: module for name, module in model.named_modules() if isinstance(module, _ShortAndLong)}
    for name, module in both.items():
        model.set_submodule(name, module.short)
    try:
        yield
    finally:
        for name, module in both.items():
            model.set_submodule(name, module)
