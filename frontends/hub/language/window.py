"""The window of state through which image embeddings reach a language model, and the hooks that hand them to it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pomona.compile_specs.task import STAGED_TOKEN
from pomona.frontends.hub.checkpoint import Pretrained


@dataclass(frozen=True)
class ImageUse:
    """What a model's decoder does with an image."""

    token_id: int
    filler_id: int  # What the model looks up in place of that placeholder.
    added_layers: int  # After each of the first so many layers, it adds further features to the image's tokens.
    axes: int  # Of multimodal RoPE, or 0.
    bidirectional: tuple[str, ...]  # The types of layer in which an image's tokens attend to each other both ways.


class ImageWindow(nn.Module):
    """Its `forward` is the method `stage_images`, which `Vision` in compile_specs/task.py explains."""

    def __init__(self, use: ImageUse, size: int, table: Tensor) -> None:
        super().__init__()
        self.use = use
        self.embeddings = nn.Buffer(table.new_zeros(size, table.shape[1] * (1 + use.added_layers)))
        self.offsets = nn.Buffer(torch.zeros(size, 1 + use.axes, dtype=torch.int32))
        self.first = nn.Buffer(torch.zeros(1, dtype=torch.int32))

    def forward(self, embeddings: Tensor, offsets: Tensor, first: Tensor) -> Tensor:
        self.embeddings.copy_(embeddings)
        self.offsets.copy_(offsets)
        self.first.copy_(first)
        return first + len(embeddings)

    @contextmanager
    def shown_to(self, model: Pretrained, ids: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """For one call. It gives the ids to call with, and by the type of layer how far ahead each token attends."""
        use, decoder = self.use, model.get_decoder()
        rows = (positions.int() - self.first).clamp(0, len(self.embeddings) - 1)
        is_staged = ids == STAGED_TOKEN
        staged = self.embeddings.index_select(0, rows).chunk(1 + use.added_layers, -1)

        def embed(module: nn.Module, args: object, looked_up: Tensor) -> Tensor:
            return torch.where(is_staged[..., None], staged[0], looked_up) if looked_up.ndim == 3 else looked_up

        def add(features: Tensor) -> Any:
            return lambda module, args, hidden: torch.where(is_staged[..., None], hidden + features, hidden)

        def place(module: nn.Module, args: object, kwargs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
            shifted = self.offsets.index_select(0, rows)[:, 1:].T + positions.int()
            return args, kwargs | {"position_ids": shifted[:, None]}

        ahead = {}
        if use.bidirectional:
            counts = torch.where(is_staged[0], self.offsets.index_select(0, rows)[:, 0], 0)
            ahead = dict.fromkeys(use.bidirectional, counts)
        is_placeholder = is_staged if use.filler_id == use.token_id else is_staged | (ids == use.token_id)
        with ExitStack() as hooks:
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(embed))
            for layer, features in enumerate(staged[1:]):
                hooks.enter_context(decoder.layers[layer].register_forward_hook(add(features)))
            if use.axes:
                hooks.enter_context(decoder.register_forward_pre_hook(place, with_kwargs=True))
            yield torch.where(is_placeholder, use.filler_id, ids), ahead
