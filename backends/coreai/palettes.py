"""Replace a module's weights by float16 palettes, the compressed form that the Neural Engine reads."""

import logging

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pomona.errors import PomonaError

BITS = (1, 2, 3, 4, 6, 8)
ROWS, LEAST = 16, 2048
_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Palette(nn.Module):
    """A parametrization that looks a weight up in its tables, with Apple's operator."""

    def __init__(self, indices: Tensor, lut: Tensor) -> None:
        super().__init__()
        # Parameters, because ExecuTorch would store a tied buffer again under its second name.
        self.indices, self.lut = nn.Parameter(indices, requires_grad=False), nn.Parameter(lut, requires_grad=False)

    def forward(self, like: Tensor) -> Tensor:
        return torch.ops.coreai.lut_to_dense(self.indices, self.lut, 0).to(like.dtype)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor]:
        return (weight.new_zeros(()),)  # All that is kept of the dense weight is its dtype.


def checked_bits(bits: int) -> int:
    if type(bits) is not int or bits not in BITS:
        raise PomonaError(f"A palette has {', '.join(map(str, BITS))} bits, not {bits!r}.")
    return bits


def palettize(module: nn.Module, bits: int = 4, group_size: int | None = ROWS, min_elements: int = LEAST) -> list[str]:
    """Palettize the linear, embedding and convolution weights of `module`, in place, and return their names.

    Each `group_size` output channels share a table of `2**bits` float16 values, found by coremltools' k-means.
    With None, or where the channels do not divide, the whole weight shares one. Activations keep their dtype.
    """
    if not isinstance(module, nn.Module):
        raise PomonaError(f"palettize takes a torch.nn.Module, before export, not {type(module).__name__}.")
    checked_bits(bits)
    if group_size is not None and (type(group_size) is not int or group_size < 1):
        raise PomonaError(f"group_size must be a positive number of channels, or None, not {group_size!r}.")
    layers = {
        f"{path}.weight".lstrip("."): (layer, layer.weight)
        for path, layer in module.named_modules()
        if isinstance(layer, _LAYERS) and not parametrize.is_parametrized(layer)
        if layer.weight.is_floating_point() and layer.weight.numel() >= max(min_elements, 1)
    }
    if not layers:
        raise PomonaError(f"The model has no linear, embedding or convolution weight of {min_elements} elements.")
    palettes: dict[int, tuple[Tensor, Tensor]] = {}  # Tied weights get one.
    for name, (_, weight) in layers.items():
        if not weight.half().isfinite().all():
            raise PomonaError(f"{name} has values that float16 cannot hold, so it cannot be palettized.")
        if id(weight) not in palettes:
            palettes[id(weight)] = _cluster(weight.detach().half(), bits, group_size)
    for layer, weight in layers.values():
        parametrize.register_parametrization(layer, "weight", _Palette(*palettes[id(weight)]))
    return list(layers)


def best_values(bits: int, rows: Tensor, cost: Tensor | None = None) -> Tensor:
    """The 2**bits rising values that float16 `rows` are nearest to. `cost` weighs the squared error of each column."""
    # Importing coremltools is slow, and warns about every part of Core ML that this machine lacks.
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    from coremltools._deps import _kmeans1d

    values, places = np.unique(rows.detach().float().numpy(), return_inverse=True)
    weights = np.bincount(places.ravel(), None if cost is None else cost.expand_as(rows).flatten().numpy())
    found = _kmeans1d.cluster(values, min(len(values), 2**bits), weights=weights).centroids
    return torch.tensor(found + found[-1:] * (2**bits - len(found))).half()


def _cluster(weight: Tensor, bits: int, group_size: int | None) -> tuple[Tensor, Tensor]:
    rows = group_size if group_size and len(weight) % group_size == 0 else len(weight)
    groups = weight.reshape(len(weight) // rows, -1)
    lut = torch.stack([best_values(bits, group) for group in groups])
    indices = torch.searchsorted((lut[:, 1:].float() + lut[:, :-1]) / 2, groups.float(), out_int32=True)
    return indices.to(torch.uint8).reshape(weight.shape), lut.reshape(len(lut), *[1] * (weight.ndim - 1), 2**bits, 1)
