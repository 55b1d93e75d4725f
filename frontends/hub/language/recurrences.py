"""The recurrences of linear attention and state space layers, for any number of tokens in one traced graph.

transformers has them as functions that a kernel may replace. Its own forms loop in Python, which fixes the length.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from pomona.frontends.hub import patches
from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.language.interfaces import Cache, current

Step = Callable[..., tuple[Tensor, Tensor]]  # From the state and one token's inputs to the next state and its output.


def _scan(step: Step, state: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The last state, and all outputs. Tokens are on the first axis."""
    state, outputs = torch.ops.higher_order.scan(step, [state], list(inputs), ())
    return state, outputs


def _delta_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    state = state * decay[..., None]
    change = (v - (state * k[..., None]).sum(-2)) * beta[..., None]
    state = state + k[..., None] * change[..., None, :]
    return state, (state * q[..., None]).sum(-2)


def _replay_delta_rule(state: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    if (repeats := v.shape[2] // k.shape[2]) > 1:
        k = k.repeat_interleave(repeats, 2)
    return _scan(_delta_step, state.float(), [k.clone(), k, v, decay, beta])[0]


def _gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **unused: object,
) -> tuple[Tensor, Tensor]:
    """All are [batch, tokens, heads, ...]. `g` is the logarithm of a decay, for each head or each feature of a key."""
    q, k, v, g, beta = (each.float() for each in (query, key, value, g, beta))
    decay = g.exp() if g.ndim == k.ndim else g.exp()[..., None]
    width = q.shape[-1]
    if use_qk_l2norm_in_kernel:  # As a norm's weight, a scale costs no kernel.
        q = functional.rms_norm(q, [width], torch.full([width], 1 / width), eps=1e-6 / width)
        k = functional.rms_norm(k, [width], torch.full([width], width**-0.5), eps=1e-6 / width)
    else:
        q = q * width**-0.5
    current.get().call.announce(_replay_delta_rule, *(each.transpose(0, 1) for each in (k, v, decay, beta)))
    if (repeats := v.shape[2] // k.shape[2]) > 1:
        q, k = (each.repeat_interleave(repeats, 2) for each in (q, k))
    state = v.new_zeros(v.shape[0], *k.shape[2:], v.shape[3]) if initial_state is None else initial_state
    inputs = [each.transpose(0, 1) for each in (q, k, v, decay, beta)]
    state, outputs = _scan(_delta_step, state, inputs)
    return outputs.transpose(0, 1).to(query.dtype), state


def _convolution(
    layer: nn.Conv1d,
    x: Tensor,
    cache: Cache,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **unused: object,
) -> Tensor:
    """Only at the new tokens. It then has no padding, which Metal's depthwise kernel does not take."""
    inputs = cache.update_conv_state(x, layer_idx, state_idx, conv_kernel_size=layer.kernel_size[0])[..., 1:]
    y = functional.conv1d(inputs.to(layer.weight.dtype), layer.weight, layer.bias, groups=x.shape[1])
    return (y if activation is None else ACT2FN[activation](y)).to(x.dtype)


def _selective_step(state: Tensor, decay: Tensor, x: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    state = state * decay + x[..., None] * b[:, None]
    return state, (state * c[:, None]).sum(-1)


def _replay_mamba(state: Tensor, decay: Tensor, x: Tensor, b: Tensor) -> Tensor:
    return _scan(_selective_step, state.float(), [decay, x, b, b.clone()])[0]


def _mamba(
    mixer: Pretrained, x: Tensor, time_step: Tensor, b: Tensor, c: Tensor, gate: Tensor, cache: Cache, **unused: object
) -> Tensor:
    """`b` and `c` are [batch, tokens, states], and the others [batch, channels, tokens]."""
    bias = mixer.dt_proj.bias
    dt = functional.softplus(time_step if bias is None else time_step + bias[:, None]).float().permute(2, 0, 1)
    decay, inputs = (-dt[..., None] * mixer.A_log.float().exp()).exp(), x.permute(2, 0, 1) * dt
    state = cache.get_recurrent_state(mixer.layer_idx)
    steps = [decay, inputs, b.float().transpose(0, 1), c.float().transpose(0, 1)]
    cache.call.announce(_replay_mamba, *steps[:3])
    state, y = _scan(_selective_step, decay.new_zeros(decay.shape[1:]) if state is None else state, steps)
    cache.update_recurrent_state(state, mixer.layer_idx)
    return (y.permute(1, 2, 0) + x * mixer.D.float()[:, None]) * functional.silu(gate)


def _replay_mamba2(state: Tensor, rates: Tensor, x: Tensor, b: Tensor) -> Tensor:
    rates, x, b = (each.movedim(0, 2) for each in (rates, x, b))
    tokens = torch.arange(x.shape[2])
    until_end = torch.where(tokens[:, None] > tokens, rates, 0).sum(2, keepdim=True).exp()
    return (x.mT * until_end) @ b + state * rates.sum(2, keepdim=True).exp()


def _mamba2(mixer: Pretrained, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: Cache, **unused: object) -> Tensor:
    """A head has one decay, so the recurrence is a matmul with a triangular matrix, and needs no loop."""
    heads, groups = mixer.num_heads, mixer.n_groups
    dt = functional.softplus(dt + mixer.dt_bias.to(dt.dtype)).clamp(*mixer.time_step_limit).float().transpose(1, 2)
    x = x.float().unflatten(-1, (heads, -1)).transpose(1, 2)  # All are now [batch, heads, tokens, ...].
    b, c = (each.float().unflatten(-1, (groups, -1)).transpose(1, 2) for each in (b, c))
    b, c = (each.repeat_interleave(heads // groups, 1) for each in (b, c))
    rates, inputs = (-dt * mixer.A_log.float().exp()[:, None])[..., None], x * dt[..., None]
    tokens = torch.arange(x.shape[2])
    # From token j to token i. A difference of two running sums would lose the digits that matter.
    between = torch.where(tokens[:, None] > tokens, rates, 0).cumsum(2).exp()
    since_start = rates.cumsum(2).exp()
    y = torch.where(tokens[:, None] >= tokens, c @ b.mT * between, 0) @ inputs + x * mixer.D[:, None, None]
    state = (inputs.mT * between[:, :, -1:]) @ b
    if (earlier := cache.get_recurrent_state(mixer.layer_idx)) is not None:
        y, state = y + c @ earlier.mT * since_start, state + earlier * since_start[:, :, -1:]
    cache.call.announce(_replay_mamba2, *(each.movedim(2, 0) for each in (rates, inputs, b)))
    cache.update_recurrent_state(state, mixer.layer_idx)
    return y.transpose(1, 2).flatten(2)


# By the name that each has in the modules of all families that use it.
_OURS: dict[str, Callable[..., object]] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "chunk_kimi_delta_attention": _gated_delta_rule,
    "mamba_scan_forward": _mamba,
    "mamba2_scan_forward": _mamba2,
}


def replaced_in(model: nn.Module) -> AbstractContextManager[None]:
    return patches.kernels(model, _OURS)
