"""Images as users have them, read into RGB and prepared for the engine."""

import base64
import binascii
import importlib.util
import io
import os
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import PIL.Image
import PIL.ImageOps

from pomona.compile_specs import task, tokenizer
from pomona.compile_specs.image_processor import ImageProcessor
from pomona.errors import PomonaError
from pomona.runtime_bridge import shutdown
from pomona.runtime_bridge.model import Model
from pomona.tasks.engine import engine_of

# A path, the bytes of a file, a data URL, a PIL image, or an array of NumPy or torch.
ImageSource: TypeAlias = Any
_SOURCE_KEYS = ("image", "path", "url", "base64", "image_url")  # Of a message's part, as in transformers.
_WIDE_GREY = ("I", "I;16", "I;16L", "I;16B", "I;16N", "F")


def read_image(source: ImageSource) -> PIL.Image.Image:
    """Upright and in RGB, with anything transparent on white."""
    label = os.fspath(source) if isinstance(source, os.PathLike | str) else "The image"
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise PomonaError(f"pomona does not download images. Save {source}, and give its path.")
    try:
        if isinstance(source, str) and source.startswith("data:"):
            label, source = "The data URL", base64.b64decode(source.partition(",")[2])
        if isinstance(source, bytes | bytearray):
            source = io.BytesIO(source)
        if not isinstance(source, os.PathLike | str | io.IOBase):
            return _in_rgb(source if isinstance(source, PIL.Image.Image) else _of_array(source))
        quietly = warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning)
        with quietly, PIL.Image.open(source) as opened:  # type: ignore[arg-type]
            return _in_rgb(opened)
    except PIL.UnidentifiedImageError as error:
        raise PomonaError(f"{label} is not an image in a format that Pillow reads, such as JPEG or PNG.") from error
    except (OSError, SyntaxError, ValueError, binascii.Error, PIL.Image.DecompressionBombError) as error:
        raise PomonaError(f"{label} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def _in_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode in _WIDE_GREY:  # Pillow's own conversion clips these at 255.
        image = _of_array(np.asarray(image))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _of_array(source: Any) -> PIL.Image.Image:
    if hasattr(source, "detach"):
        source = (source.float() if source.is_floating_point() else source).detach().cpu().numpy()
    if not isinstance(source, np.ndarray):
        raise PomonaError(f"An image must be a path, bytes, a PIL image or an array, not {type(source).__name__}.")
    if source.ndim == 3 and source.shape[-1] not in (1, 3, 4):
        source = np.moveaxis(source, 0, -1)
    if source.ndim not in (2, 3) or source.shape[2:] not in ((), (1,), (3,), (4,)) or not source.size:
        raise ValueError("an array must have a height and a width, and may have 1, 3 or 4 channels first or last")
    if source.dtype != np.uint8:
        largest = source.max()
        if source.dtype.kind in "fb":
            white = 1 if largest <= 1 else 255
        else:
            white = 65535 if largest > 255 or (source.dtype.kind, source.itemsize) == ("u", 2) else 255
        if not (source.min() >= 0 and largest <= white):
            raise ValueError(f"its values must be from 0 to {white}")
        source = (source.astype(np.float32) * (255 / white)).round().astype(np.uint8)
    return PIL.Image.fromarray(source.squeeze(2) if source.shape[2:] == (1,) else source)


class _Preparer:
    """Runs the processor that a file holds."""

    def __init__(self, model: Model) -> None:
        stored = tokenizer.Tokenizer.from_tensor(model.run(tokenizer.METHOD))
        vision = task.Task.from_bytes(model.run(task.METHOD).numpy().tobytes()).vision
        signature = model.signature(task.ENCODE_IMAGE)
        assert vision
        assert signature
        self._vision, self._names, self.processor = vision, [each.name for each in signature.inputs], None
        if stored.processor_files and importlib.util.find_spec("transformers") is None:
            raise PomonaError(
                "The model's own image processor needs the hub extra: pip install 'pomona[hub]'. With "
                "use_processor=False, images are prepared as in an app."
            )
        if stored.processor_files:
            self.processor = ImageProcessor(stored.processor_files, stored.definition)

    def __call__(self, engine: Any, image: PIL.Image.Image, kwargs: Mapping[str, Any]) -> object:
        assert self.processor
        known = self.processor.processor.image_processor.valid_kwargs.__annotations__
        if unknown := sorted(kwargs.keys() - known.keys()):
            raise PomonaError(f"The model's image processor has no option {unknown[0]!r}. It has {', '.join(known)}.")
        try:
            processed = self.processor(image, **kwargs)
        except Exception as error:  # transformers has no type of its own for this.
            raise PomonaError(f"The model's image processor failed: {error}") from error
        inputs, vision = self.processor.encoder_inputs(processed, self._vision.has_tiles), self._vision
        offsets = self.processor.rope_offsets(processed, vision.token_id).flatten().tolist() if vision.axes else []
        return engine.processed_image(processed.text, [inputs[name] for name in self._names], offsets)


_PREPARERS: "weakref.WeakKeyDictionary[Model, _Preparer]" = weakref.WeakKeyDictionary()


def _prepared(model: Model, source: ImageSource, use_processor: bool, kwargs: Mapping[str, Any]) -> object:
    engine = engine_of(model)
    engine.require_vision()
    image = read_image(source)
    if use_processor and model not in _PREPARERS:
        _PREPARERS[model] = _Preparer(model)
    if use_processor and _PREPARERS[model].processor:
        return _PREPARERS[model](engine, image, kwargs)
    if kwargs:
        raise PomonaError("processor_kwargs go with neither use_processor=False nor a file of one --image-size.")
    with shutdown.exit_guard:
        return engine.image_of_pixels(np.ascontiguousarray(image))


@dataclass
class ImageCache:
    """The images of a conversation. Each is read once, so its file may then change or go."""

    model: Model
    _held: dict[int, tuple[object, ImageSource, object]] = field(default_factory=dict)  # By the id of their part.

    def take(self, prompt: Any, options: dict[str, Any]) -> tuple[Any, list[object]]:
        """The prompt without its images' sources, and the engine's images. It removes its own from the options."""
        given, kwargs = options.pop("images", None), options.pop("processor_kwargs", None) or {}
        use_processor = options.pop("use_processor", None) is not False
        if not isinstance(kwargs, Mapping):
            raise PomonaError(f"processor_kwargs must be a dictionary, not {type(kwargs).__name__}.")
        spare = [] if given is None else [*given] if isinstance(given, list | tuple) else [given]
        held: dict[int, tuple[object, ImageSource, object]] = {}
        images = []

        def taken(part: Any) -> Any:
            if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_url"):
                return part
            source = _source_of(part)
            _, known, image = self._held.get(id(part), (None, None, None))
            if image is None or known is not source:
                if source is None and not spare:
                    raise PomonaError('A part of the type "image" needs its "image", or an entry in images=.')
                image = _prepared(self.model, spare.pop(0) if source is None else source, use_processor, kwargs)
            held[id(part)] = part, source, image
            images.append(image)
            return {"type": "image"}

        def without_images(message: Any) -> Any:
            has_parts = isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)
            return {**message, "content": [taken(each) for each in message["content"]]} if has_parts else message

        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            prompt = [without_images(each) for each in prompt]
        self._held = held
        return prompt, images + [_prepared(self.model, each, use_processor, kwargs) for each in spare]


def _source_of(part: Mapping[str, Any]) -> ImageSource:
    key = next((key for key in _SOURCE_KEYS if part.get(key) is not None), None)
    source = part[key] if key else None
    if key == "base64" and isinstance(source, str):
        return f"data:,{source.rpartition(',')[2]}"
    return source.get("url") if isinstance(source, Mapping) else source
