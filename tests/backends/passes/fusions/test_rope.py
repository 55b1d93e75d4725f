"""Rotary position embedding."""

import pytest
import torch

from pomona.backends.passes import FuseRoPEPass, fuse

from ..pass_checks import Fn, count, export, find, rewritten


def rotate_half(x):
    front, back = x.chunk(2, -1)
    return torch.cat([-back, front], -1)


def rotate(x, cos, sin):
    return x * cos + rotate_half(x) * sin


def outer(m, positions):
    return positions[..., None].float() * m.inv_freq


def rotary(angles=outer, tables=None, inv_freq=None):
    def function(m, x, positions):
        f = angles(m, positions)
        cos, sin = tables(f) if tables else (torch.cat([f, f], -1).cos() * 1.25, torch.cat([f, f], -1).sin() * 1.25)
        return rotate(x, cos.unsqueeze(-3).to(x.dtype), sin.unsqueeze(-3).to(x.dtype))

    return Fn(function, inv_freq=torch.rand(4) if inv_freq is None else inv_freq)


def inputs(dtype=torch.float32):
    # Every axis has the size of the frequencies, so that no mix-up of axes fails by its shape alone.
    return torch.randn(4, 4, 4, 8, dtype=dtype), torch.randint(0, 50, (4, 4))


@pytest.mark.parametrize(
    "angles",
    [
        outer,
        lambda m, at: m.inv_freq * at[:1, :, None],
        lambda m, at: torch.outer(at[0].float(), m.inv_freq),
        lambda m, at: (m.inv_freq[None, :, None].expand(4, -1, 1) @ at[:, None, :].float()).transpose(1, 2),
        lambda m, at: at[..., None].float() * (1 / 100 ** (torch.arange(4) / 4)),
    ],
)
def test_tables_from_positions_become_rope_at(angles):
    found = count(rewritten(rotary(angles), *inputs(), by=FuseRoPEPass, form="predispatch"))
    assert (found["rope_at"], found["cos"], found["cat"]) == (1, 0, 0)


def test_half_precision_frequencies_are_stored_in_float32():
    program = rewritten(rotary(inv_freq=torch.rand(4).half()), *inputs(torch.half), by=FuseRoPEPass)
    (rope,) = find(program, "rope_at")
    assert (rope.args[2].op, rope.args[2].meta["val"].dtype, rope.args[3]) == ("placeholder", torch.float32, 1.25)


def doubled(f):
    return torch.cat([f, f], -1)


@pytest.mark.parametrize(
    "model",
    [
        lambda: rotary(tables=lambda f: (doubled(f).sin(), doubled(f).cos())),
        lambda: rotary(tables=lambda f: (doubled(f).cos() * 2, doubled(f).sin())),
        lambda: rotary(tables=lambda f: (doubled(f).cos(), doubled(f * 2).sin())),
        lambda: rotary(tables=lambda f: (doubled(f).cos().half(), doubled(f).sin().half())),
        lambda: rotary(tables=lambda f: (f.repeat_interleave(2, -1).cos(), f.repeat_interleave(2, -1).sin())),
        lambda: rotary(lambda m, at: at[..., None] * 0.5 * m.inv_freq),
        lambda: rotary(lambda m, at: at[:, None, :].float() * m.inv_freq[:, None]),
        lambda: rotary(lambda m, at: at.float() * m.inv_freq),
        lambda: rotary(lambda m, at: at[..., None].float() * (m.inv_freq * at.max())),
    ],
)
def test_other_tables_keep_the_general_form(model):
    found = count(rewritten(model(), *inputs(), by=FuseRoPEPass, form="predispatch"))
    assert (found["rope"], found["rope_at"]) == (1, 0)


def test_frequencies_that_the_model_updates_keep_the_general_form():
    program = export(rotary(lambda m, at: at[..., None].float() * m.inv_freq.mul_(2)), *inputs())
    fuse(program, [FuseRoPEPass()])
    assert (count(program)["rope"], count(program)["rope_at"]) == (1, 0)


@pytest.mark.parametrize(("rest", "width"), [(slice(8, None), 12), (slice(4, 8), 8), (slice(8, 10), 8)])
def test_only_the_remaining_features_pass_through(rest, width):
    model = Fn(lambda m, x, at: torch.cat([m.rope(x[..., :8], at), x[..., rest]], -1), rope=rotary())
    (rope,) = find(rewritten(model, torch.randn(4, 4, 4, 12), inputs()[1], by=FuseRoPEPass), "rope_at")
    assert rope.meta["val"].shape[-1] == width


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, c, s: x * c + rotate_half(y) * s,
        lambda x, y, c, s: x * c - rotate_half(x) * s,
        lambda x, y, c, s: x * c + torch.cat([x[..., 4:], -x[..., :4]], -1) * s,
        lambda x, y, c, s: x * c + torch.cat([-x[..., :4], x[..., 4:]], -1) * s,
        lambda x, y, c, s: x * c + torch.cat([-x[..., 3:], x[..., :3]], -1) * s,
        lambda x, y, c, s: x * c + torch.cat([-x[..., 1::2], x[..., ::2]], -1) * s,
        lambda x, y, c, s: x * c + torch.cat([-x[4:], x[:4]], 0) * s,
        lambda x, y, c, s: rotate(x[0], c, s),
        lambda x, y, c, s: rotate(x.half(), c, s),
    ],
)
def test_a_near_miss_is_not_a_rotation(function):
    assert not FuseRoPEPass()(export(function, *torch.randn(4, 8, 8), form="predispatch").graph_module).modified
