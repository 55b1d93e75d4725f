"""An image classifier as `forward(pixel_values)`."""

import torch
from torch import Tensor, nn

from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.traceable import Limits, Results, Traceable, Trial, results


class ImageModel(nn.Module):
    def __init__(self, model: Pretrained) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Results:
        return results(self.model(pixel_values=pixel_values, return_dict=True))


def prepare(name: str, model: Pretrained, limits: Limits) -> Traceable:
    if limits.max_context is not None:
        raise PomonaError(f"{name} is an image classifier, which has no context to limit.")
    size = getattr(model.config, "image_size", 224)
    shape = getattr(model.config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    shape = getattr(model.config, "pretrained_cfg", {}).get("input_size", shape)  # timm's.
    rows, dims = limits.batch()
    images = torch.randn(rows, *shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    trial = Trial("one image", (images[:1],), results(model(pixel_values=images[:1], return_dict=True)))
    return Traceable(ImageModel(model).eval(), (images,), (dims,), [trial])
