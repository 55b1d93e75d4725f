"""The draft head that pomona trains: a small recurrent MLP over the model's hidden states, with no attention."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.language.head import DraftHead, chain, hidden_before, keep_hidden, likeliest
from pomona.frontends.hub.language.state import Call

_BLOCKS = 2


def _normed(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


class _Block(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor) -> Tensor:
        normed = _normed(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class DistilledHead(DraftHead):
    """Each step turns a state and the next token's embedding into a prediction of the model's last hidden state.

    It scores only the commonest tokens, with their rows of the model's output head. All rows would cost a small model
    a fifth of a forward pass for each draft token.
    """

    length = 4  # With the last token that is 5 rows, which fill one of Metal's tiles.
    vocabulary: Tensor

    def __init__(self, layers: Sequence[int], vocabulary: Tensor, rows: Tensor, embedded: int, inner: int) -> None:
        super().__init__()
        self.layers, width = layers, rows.shape[1]
        self.vocabulary = nn.Buffer(vocabulary.int())
        self.fuse = nn.Linear(len(layers) * width, width, bias=False)
        self.mix = nn.Linear(width + embedded, width)
        self.blocks = nn.Sequential(*(_Block(width, inner // _BLOCKS) for _ in range(_BLOCKS)))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.output = nn.Linear(width, len(rows), bias=False, device="meta")
        self.output.weight = nn.Parameter(rows, requires_grad=False)

    def start(self, hidden: Tensor) -> Tensor:
        """The first state, from the hidden states of `layers` side by side."""
        return self.fuse(_normed(hidden.unflatten(-1, (len(self.layers), -1))).flatten(-2))

    def step(self, state: Tensor, embedding: Tensor) -> Tensor:
        return self.blocks(self.mix(torch.cat([_normed(state), _normed(embedding)], -1)))

    def record(self, model: Pretrained, call: Call, input_ids: Tensor, hidden_states: Sequence[Tensor]) -> None:
        for index, layer in enumerate(self.layers):
            keep_hidden(call, hidden_states[layer], index)

    def draft(self, model: Pretrained, call: Call, token: Tensor) -> tuple[Tensor, Tensor]:
        state, steps = self.start(torch.cat([hidden_before(call, index) for index in range(len(self.layers))], -1)), []
        for _ in range(self.length):
            state = self.step(state, model.get_input_embeddings()(token))
            place, probability = likeliest(self.output(self.norm(state)))
            token = self.vocabulary[place].long()
            steps.append((token, probability))
        return chain(steps)
