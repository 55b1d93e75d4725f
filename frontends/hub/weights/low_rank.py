"""A low-rank term for a weight, and layers that add it to their result, since merging would round a weight twice."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from pomona.frontends.hub.checkpoint import Pretrained


@dataclass(frozen=True)
class LowRank:
    """A weight W becomes W + up @ down. With DoRA, each of its rows is then scaled to its `magnitude`."""

    down: Tensor
    up: Tensor
    magnitude: Tensor | None = None

    def added_to(self, weight: Tensor) -> Tensor:
        return weight.float() + self.up.float() @ self.down.float()

    def gain(self, weight: Tensor) -> Tensor | None:
        return None if self.magnitude is None else self.magnitude.float() / self.added_to(weight).norm(dim=-1)

    def merged(self, weight: Tensor) -> Tensor:
        gain = self.gain(weight)
        return self.added_to(weight) if gain is None else self.added_to(weight) * gain[..., None]


class AdaptedLinear(nn.Linear):
    def __init__(self, base: nn.Linear, update: LowRank) -> None:
        super().__init__(base.in_features, base.out_features, device="meta")
        self.weight, self.bias, gain, dtype = base.weight, base.bias, update.gain(base.weight), base.weight.dtype
        self.lora_down, self.lora_up = (nn.Parameter(x.to(dtype).contiguous()) for x in (update.down, update.up))
        self.lora_gain = None if gain is None else nn.Parameter(gain.to(dtype))

    def forward(self, input: Tensor) -> Tensor:
        result = linear(input, self.weight) + linear(linear(input, self.lora_down), self.lora_up)
        result = result if self.lora_gain is None else result * self.lora_gain
        return result if self.bias is None else result + self.bias


class AdaptedExperts(nn.Module):
    """In place of transformers' experts. `updates` are by the names of their weights, such as `down_proj`."""

    def __init__(self, base: Pretrained, updates: Mapping[str, LowRank]) -> None:
        super().__init__()
        self.base, dtype = base, base.down_proj.dtype
        self.lora_down = nn.ParameterDict({name: each.down.to(dtype).contiguous() for name, each in updates.items()})
        self.lora_up = nn.ParameterDict({name: each.up.to(dtype).contiguous() for name, each in updates.items()})

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        base, chosen, count = self.base, top_k_index.reshape(-1), top_k_index.shape[-1]
        x = hidden_states.repeat_interleave(count, 0)
        if base.has_gate:
            x = base._apply_gate(self._project("gate_up_proj", x, chosen))
        else:
            x = base.act_fn(self._project("up_proj", x, chosen))
        x = self._project("down_proj", x, chosen)
        x = base._apply_post_expert_norm(x, chosen) if base.has_post_expert_norm else x
        return (x.unflatten(0, (-1, count)) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, x: Tensor, chosen: Tensor) -> Tensor:
        def times(weights: Tensor, rows: Tensor) -> Tensor:
            return torch.bmm(weights[chosen], rows.unsqueeze(-1)).squeeze(-1)

        weights = getattr(self.base, name)
        y = torch.bmm(x.unsqueeze(1), weights[chosen]).squeeze(1) if self.base.is_transposed else times(weights, x)
        if name in self.lora_down:
            y = y + times(self.lora_up[name], times(self.lora_down[name], x))
        return y + getattr(self.base, f"{name}_bias")[chosen] if self.base.has_bias else y
