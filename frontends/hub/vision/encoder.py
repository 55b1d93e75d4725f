"""The method `encode_image`: transformers' `get_image_features`, for one tile or one image."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from pomona.compile_specs.image_processor import PIXELS
from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.traceable import ByName, Traceable, Trial
from pomona.frontends.hub.vision.replay import Replay

# With "flash" in its name, an attention function is told where the windows are, and gets all of them in one call.
_PACKED_ATTENTION = "pomona_flash"
_WINDOWS = "cu_window_seqlens"
_UNUSED_LENGTHS = {"max_seqlen": 0, "max_window_seqlen": 0}  # Or the model computes them for that function.
ONE_SIZE = "With --image-size, as in 448x448, every image is resized to one size."


class Encoder:
    """`constants` are the inputs that are the same for all images, and `tile_rank` that of the processor's pixels."""

    def __init__(self, model: Pretrained, constants: dict[str, Tensor], tile_rank: int | None = None) -> None:
        self._owner = model.base_model if hasattr(model.base_model, "get_image_features") else model
        self._model, self._tile_rank, self._replay = model, tile_rank, Replay()
        self._constants = {name: each for name, each in constants.items() if self.takes(name)}
        configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}.values()
        self._attention = [(each, getattr(each, "_attn_implementation", None)) for each in configs]

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self._owner.get_image_features).parameters

    def __call__(self, model: Pretrained, inputs: dict[str, Tensor]) -> Tensor:
        """[tokens, width], with any features for the decoder's first layers beside the embeddings."""
        if self._tile_rank:
            inputs = {PIXELS: inputs[PIXELS][(None,) * (self._tile_rank - 4)]}
        given = {**self._constants, **inputs, **(_UNUSED_LENGTHS if _WINDOWS in inputs else {})}
        with self._own_attention(_PACKED_ATTENTION if _WINDOWS in inputs else None):
            output = self._replay(lambda: self._owner.get_image_features(**given, return_dict=True))
        groups = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        rows = [torch.cat([each.reshape(-1, each.shape[-1]) for each in tree_leaves(group)]) for group in groups]
        return torch.cat(rows, -1).to(model.get_input_embeddings().weight.dtype)

    def traceable(self, trials: list[Trial], names: list[str], dynamic: tuple[dict[int, Any], ...]) -> Traceable:
        """It is traced on the inputs of the last trial."""
        module = ByName.of(self._model, names, self)
        return Traceable(module, trials[-1].inputs, dynamic, trials, advice=ONE_SIZE if any(dynamic) else "")

    @contextmanager
    def _own_attention(self, instead: str | None) -> Iterator[None]:
        """Exporting the decoder sets its attention for the whole model."""
        now = [(config, getattr(config, "_attn_implementation", None)) for config, _ in self._attention]
        try:
            for config, own in self._attention:
                config._attn_implementation_internal = instead or own
            yield
        finally:
            for config, other in now:
                config._attn_implementation_internal = other


def dynamic_shapes(samples: list[tuple[dict[str, Tensor], int]], most_tokens: int) -> tuple[dict[int, Any], ...]:
    """From the inputs of images of different sizes, each with its number of tokens."""
    tokens, (first, count) = Dim("image_tokens", min=1, max=most_tokens), samples[0]
    shapes: dict[str, dict[int, Any]] = {name: {} for name in first}
    for name, example in first.items():
        for axis, size in enumerate(example.shape):
            if all(inputs[name].shape[axis] == size for inputs, _ in samples):
                continue
            if all(inputs[name].shape[axis] == size // count * own for inputs, own in samples):
                shapes[name][axis] = tokens if size == count else size // count * tokens
            else:
                shapes[name][axis] = Dim(f"{name}_{axis}", min=2, max=most_tokens + 1)
    return tuple(shapes.values())


def _attend_in_windows(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    cu_seq_lens_q: Tensor,
    scaling: float | None = None,
    **more: object,
) -> tuple[Tensor, None]:
    mask = None
    if not (isinstance(cu_seq_lens_q.shape[0], int) and cu_seq_lens_q.shape[0] == 2):
        windows = (torch.arange(query.shape[2], dtype=torch.int32)[:, None] >= cu_seq_lens_q).sum(1, dtype=torch.int32)
        mask = windows[:, None] == windows
    grouped = query.shape[1] != key.shape[1]
    attend = nn.functional.scaled_dot_product_attention
    return attend(query, key, value, attn_mask=mask, scale=scaling, enable_gqa=grouped).transpose(1, 2), None


transformers.AttentionInterface.register(_PACKED_ATTENTION, _attend_in_windows)
