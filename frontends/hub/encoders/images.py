"""Pictures, as a model's image processor gives them."""

from typing import Any

import numpy as np
import torch
from torch.export import Dim

from pomona.frontends.hub.checkpoint import Pretrained, Processor, read_image_processor
from pomona.frontends.hub.encoders.feed import Feed, Inputs, settings_of, tensors_of
from pomona.frontends.hub.traceable import Limits

INPUT = "pixel_values"
_LEAST_SIDE, _MOST_SIDE = 64, 2048
_SQUARE, _WIDE = (448, 448), (420, 560)


def feed(name: str, model: Pretrained, limits: Limits, batch: str) -> Feed:
    processor, (rows, dims) = read_image_processor(name, model.config), limits.batch(batch)
    example = _sample(model, processor, rows, _SQUARE, limits.image_size)
    size, dynamic = example[INPUT].shape[-2:], dict[str, dict[int, Any]]()
    for key, value in example.items():
        dynamic[key] = {**dims}
        if not limits.image_size and value.shape[-2:] == size:
            # Tracing fixes a side that the model does not let vary.
            sides = [Dim.AUTO(min=min(_LEAST_SIDE, side), max=max(_MOST_SIDE, side)) for side in size]
            dynamic[key] |= dict(enumerate(sides, value.ndim - 2))
    trial = _sample(model, processor, 1, _WIDE, limits.image_size)
    return Feed(example, dynamic, {"a wide picture": trial}, settings_of(processor))


def _sample(
    model: Pretrained, processor: Processor | None, rows: int, size: tuple[int, int], fixed: tuple[int, int] | None
) -> Inputs:
    config, random = getattr(model.config, "vision_config", model.config), np.random.default_rng(0)
    channels = getattr(config, "num_channels", 3)
    if processor is None:
        side = getattr(config, "image_size", None) or 224
        shape = fixed or ((side, side) if isinstance(side, int) else side)
        return tensors_of({INPUT: torch.tensor(random.standard_normal((rows, channels, *shape)))}, model.dtype)
    from PIL import Image

    # Noise that is enlarged has edges and plain areas, as a photograph does.
    noise = random.integers(256, size=(rows, 12, 12, channels), dtype=np.uint8)
    pictures = [Image.fromarray(each.squeeze()).resize(size[::-1]) for each in noise]
    inputs = tensors_of(processor(images=pictures, return_tensors="pt"), model.dtype)
    return resized(inputs, fixed) if fixed else inputs


def resized(inputs: Inputs, size: tuple[int, int]) -> Inputs:
    """The pictures, and any mask of theirs."""
    own = inputs[INPUT].shape[-2:]
    rows, columns = (torch.arange(new) * old // new for new, old in zip(size, own, strict=True))
    return {key: each[..., rows[:, None], columns] if each.shape[-2:] == own else each for key, each in inputs.items()}


def without_sides(value: torch.Tensor, dims: dict[int, Any], size: torch.Size) -> dict[int, Any]:
    return {axis: dim for axis, dim in dims.items() if value.shape[-2:] != size or axis < value.ndim - 2}
