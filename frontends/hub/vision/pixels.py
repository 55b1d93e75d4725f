"""The method `prepare_image`: the model's own image processor, traced at the one size that an app's images get."""

from dataclasses import dataclass
from typing import Any

import PIL.Image
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pomona.compile_specs.image_processor import GRID, ImageProcessor, Processed
from pomona.compile_specs.task import Resizing
from pomona.errors import PomonaError
from pomona.frontends.hub.traceable import ByName, Traceable, Trial
from pomona.frontends.hub.vision.replay import Replay

_GRID_SIDE = 448  # Of an app's image, for a model that takes any resolution.
# Each is the setting with which some processors make a single tile.
_ONE_TILE = {"do_image_splitting": False, "crop_to_patches": False, "do_pan_and_scan": False, "max_num_tiles": 1}
_FILTERS = {
    PIL.Image.Resampling.BILINEAR: "bilinear",
    PIL.Image.Resampling.BICUBIC: "bicubic",
    PIL.Image.Resampling.LANCZOS: "lanczos",
}


def sample_image(height: int, width: int, seed: int = 0) -> PIL.Image.Image:
    """Smooth patches of colour, which stay distinct at any size that they are scaled to."""
    colors = torch.randint(256, (5, 7, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(height + seed))
    return PIL.Image.fromarray(colors.numpy()).resize((width, height), PIL.Image.Resampling.BICUBIC)


@dataclass(frozen=True)
class Setting:
    """An image is resized, and then the processor is called with `kwargs`."""

    resizing: Resizing
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, host: ImageProcessor, size: tuple[int, int] | None, tile: tuple[int, int] | None) -> "Setting":
        own = host.processor.image_processor
        if (resample := _FILTERS.get(getattr(own, "resample", None) or PIL.Image.Resampling.BILINEAR)) is None:
            raise PomonaError(f"its processor resizes with the filter {own.resample!r}, which pomona does not have")
        if not (size := size or tile):
            _, rows, columns = host(sample_image(_GRID_SIDE, _GRID_SIDE)).outputs[GRID][0].tolist()
            size = rows * own.patch_size, columns * own.patch_size
        edge = own.size.shortest_edge if tile and getattr(own, "do_center_crop", False) else None
        known = own.valid_kwargs.__annotations__
        kwargs = {name: value for name, value in _ONE_TILE.items() if name in known}
        return cls(Resizing(*size, resample, edge if edge and edge >= max(size) else None), kwargs).without_resize(host)

    def without_resize(self, host: ImageProcessor) -> "Setting":
        """Where the processor takes the size as it is."""
        other = Setting(self.resizing, self.kwargs | {"do_resize": False})
        try:
            other.process(host)
        except (RuntimeError, ValueError, TypeError, KeyError, UnboundLocalError):
            return self
        return other

    def sample(self, seed: int = 0) -> PIL.Image.Image:
        return sample_image(self.resizing.height, self.resizing.width, seed)

    def process(self, host: ImageProcessor, seed: int = 0) -> Processed:
        return host(self.sample(seed), **self.kwargs)


class _NoResizing(TorchFunctionMode):
    """No backend has the fixed-point arithmetic with which PyTorch resizes bytes."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.interpolate and args[0].dtype == torch.uint8:
            raise PomonaError("its processor resizes an image more than once, which the file could not do for an app")
        return func(*args, **kwargs or {})


def varying_names(inputs: list[dict[str, Tensor]]) -> list[str]:
    """Of the inputs that depend on the pixels, among those for images of one size."""
    return [name for name, first in inputs[0].items() if not all(torch.equal(first, each[name]) for each in inputs)]


def traceable(host: ImageProcessor, setting: Setting, inputs: list[dict[str, Tensor]]) -> Traceable:
    """`inputs` are the encoder's, for the setting's samples by their seeds."""
    replay, example = Replay(), inputs[0]
    varying = varying_names(inputs)

    def prepare(model: object, given: dict[str, Tensor]) -> Any:
        image = given["image"].permute(2, 0, 1)
        options = {"input_data_format": "channels_first", "return_tensors": "pt", **setting.kwargs}
        made = replay(lambda: host.processor.image_processor([[image]], **options))
        return tuple(made[name].reshape(x.shape) if name in varying else x.clone() for name, x in example.items())

    module, trials = ByName.of(torch.nn.Identity(), ["image"], prepare), []
    for seed, expected in enumerate(inputs):
        image = torch.frombuffer(bytearray(setting.sample(seed).tobytes()), dtype=torch.uint8)
        shaped = image.view(setting.resizing.height, setting.resizing.width, 3)
        trials.append(Trial(f"the pixels of image {seed + 1}", (shaped,), tuple(expected.values())))  # type: ignore[arg-type]
    with _NoResizing():
        module(*trials[0].inputs)
    return Traceable(module, trials[0].inputs, ({},), trials)
