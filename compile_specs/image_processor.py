"""A model's own processor in transformers, as files that travel in the .pte and as the steps that prepare an image."""

import functools
import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pomona.errors import PomonaError

PIXELS, GRID = "pixel_values", "image_grid_thw"
_DEFINITION = "tokenizer.json"  # The stored tokenizer has it already.


@dataclass(frozen=True)
class Processed:
    text: str  # What replaces the marker in the prompt.
    outputs: dict[str, Tensor]  # The processor's, for that text alone.


def files_of(processor: Any, config: Any) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        config.save_pretrained(folder)
        paths = sorted(each for each in Path(folder).glob("*.json") if each.name != _DEFINITION)
        return {each.name: json.dumps(json.loads(each.read_bytes(), object_hook=_without_paths)) for each in paths}


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not re.search("_(path|file)$|^is_local$|^auto_map$", key)}


class ImageProcessor:
    """It needs transformers, but neither the network nor the model's weights."""

    def __init__(self, files: dict[str, str], tokenizer_definition: str) -> None:
        import transformers
        from transformers.models.auto.processing_auto import processor_class_from_name

        # Importing mlx-vlm makes AutoProcessor return its own classes, whose outputs differ.
        kind = processor_class_from_name(json.loads(files["processor_config.json"])["processor_class"])
        with tempfile.TemporaryDirectory() as folder:
            for name, text in {**files, _DEFINITION: tokenizer_definition}.items():
                if not re.fullmatch(r"\w+\.json", name):
                    raise PomonaError(f"The tokenizer in the file is damaged: it has a file named {name!r}.")
                Path(folder, name).write_text(text, encoding="utf-8")
            self.processor = kind.from_pretrained(folder, trust_remote_code=False)
            self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)

    def __call__(self, image: Any, **kwargs: Any) -> Processed:
        """`image` is PIL's, in RGB."""
        kwargs |= {"add_special_tokens": False, "return_tensors": "pt"}
        outputs = self.processor(text=[self.processor.image_token], images=[[image]], **kwargs)
        ids = outputs["input_ids"][0].tolist()
        text = self.processor.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        return Processed(text, {k: v for k, v in outputs.items() if isinstance(v, Tensor)})

    def encoder_inputs(self, processed: Processed, has_tiles: bool) -> dict[str, Tensor]:
        """A stack of tiles, or the patches with all that transformers derives from their grid in Python."""
        if has_tiles:
            pixels = processed.outputs[PIXELS]
            return {PIXELS: pixels.reshape(-1, *pixels.shape[-3:])}
        from transformers.exporters.utils import precompute_export_inputs

        derived = {"grid_thw": processed.outputs[GRID]}
        precompute_export_inputs(self._weightless.get_encoder("image"), derived)
        del derived["grid_thw"]
        return processed.outputs | {name: each for name, each in derived.items() if isinstance(each, Tensor)}

    def rope_offsets(self, processed: Processed, token_id: int) -> Tensor:
        """[tokens + 1, axes]: how far each placeholder's position is from its index, and then that of later text."""
        from transformers.exporters.utils import precompute_export_inputs

        inputs = {name: each for name, each in processed.outputs.items() if name != "attention_mask"}
        for name in inputs.keys() & {"input_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, 1))  # A token of text.
        precompute_export_inputs(self._weightless.base_model, inputs)
        is_kept = inputs["input_ids"][0] == token_id
        is_kept[-1] = True
        return (inputs["position_ids"][:, 0] - torch.arange(len(is_kept))).T[is_kept]

    @functools.cached_property
    def _weightless(self) -> Any:
        import transformers

        with torch.device("meta"):
            return transformers.AutoModelForImageTextToText.from_config(self._config, trust_remote_code=False)
