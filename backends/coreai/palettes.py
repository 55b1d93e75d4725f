"""Replace a module's weights by float16 palettes, the compressed form that the Neural Engine reads."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pomona.errors import PomonaError

BITS = (1, 2, 3, 4, 6, 8)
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


def palettize(module: nn.Module, bits: int = 4, group_size: int | None = 16, min_elements: int = 2048) -> list[str]:
    """Palettize the linear, embedding and convolution weights of `module`, in place, and return their names.

    Each `group_size` output channels share a table of `2**bits` float16 values, found by coremltools' k-means.
    With None, or where the channels do not divide, the whole weight shares one. Activations keep their dtype.
    """
    if not isinstance(module, nn.Module):
        raise PomonaError(f"palettize takes a torch.nn.Module, before export, not {type(module).__name__}.")
    if type(bits) is not int or bits not in BITS:
        raise PomonaError(f"A palette has {', '.join(map(str, BITS))} bits, not {bits!r}.")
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


def _cluster(weight: Tensor, bits: int, group_size: int | None) -> tuple[Tensor, Tensor]:
    rows = group_size if group_size and len(weight) % group_size == 0 else len(weight)
    found = [_kmeans()(bits, group.contiguous().numpy(), force_kmeans1d=True) for group in weight.split(rows)]
    indices = torch.cat([torch.from_numpy(codes).to(torch.uint8) for _, codes in found]).reshape(weight.shape)
    lut = torch.stack([torch.from_numpy(values) for values, _ in found]).half()
    return indices, lut.reshape(len(found), *[1] * (weight.ndim - 1), 2**bits, 1)


def _kmeans() -> Any:
    # Importing coremltools is slow, and warns about every part of Core ML that this machine lacks.
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    from coremltools.models.neural_network.quantization_utils import _get_kmeans_lookup_table_and_weight

    return _get_kmeans_lookup_table_and_weight
