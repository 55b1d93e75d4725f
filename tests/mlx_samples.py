"""A model whose MLX payload has every kind of step, and ways to damage a payload."""

import random
import struct
import zlib

import msgpack
import torch
from harness import Function, export
from torch._higher_order_ops import scan
from torch.export import Dim

HEADER = 16


def every_kind_of_step():
    def forward(m, ids, scale):
        x = m.norm(m.table(ids)).relu() * scale / ids.shape[0]
        m.total.add_(x.sum(0))
        x = torch.cond(scale > 0, lambda x: x.sin() + 1, lambda x: x.cos() - 1, (x,))
        count, x = torch.while_loop(
            lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (torch.zeros((), dtype=torch.int32), x)
        )
        return m.table(x.argmax(1)) + m.total + count

    table = torch.nn.Embedding.from_pretrained(torch.arange(64.0).sin().view(8, 8))
    return Function(forward, table=table, norm=torch.nn.LayerNorm(8), total=torch.arange(8.0))


CALLS = [(torch.tensor([1, 7, 2]), torch.tensor(2.0)), (torch.tensor([0, 3]), torch.tensor(-1.0))]


def exported():
    return export(every_kind_of_step(), CALLS[0], [{0: Dim("n", min=2, max=9)}])


def sealed(payload, body):
    """`body` in the payload's frame, with a right length and checksum, so that the decoder gets to see it."""
    return payload[:8] + struct.pack("<II", len(body), zlib.crc32(body)) + body


def scrambled(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data))
        data[start : start + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(rng.choice([0, 1, 1, 1, 5]))
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def _with_one_value_replaced(data, rng):
    if not isinstance(data, list | dict) or not data or rng.random() < 0.1:
        return rng.choice(
            [None, True, -1, 0, 3, 2**31, 2**64 - 1, 1e300, "", "add", "cond", b"x", [], [[]], {}, ["add", 1]]
        )
    key = rng.choice(list(data) if isinstance(data, dict) else range(len(data)))
    data = data.copy()
    data[key] = _with_one_value_replaced(data[key], rng)
    return data


def mutations(payload, count):
    """Seeded: a third with raw damage, a third with damaged bytes in a sound frame, a third with wrong values."""
    rng, body = random.Random(0), payload[HEADER:]
    data = msgpack.unpackb(body)
    for number in range(count):
        if number % 3 == 0:
            yield scrambled(payload, rng)
        else:
            yield sealed(
                payload, scrambled(body, rng) if number % 3 == 1 else msgpack.packb(_with_one_value_replaced(data, rng))
            )


def steps_of_version_2(x, chosen):
    """A scan, a product by experts, a transform, a complex result and a draw that cannot change anything."""
    _, rows = scan(lambda state, row: (state * 0.5 + row, state + row), torch.zeros(4), x)
    weights = torch.arange(48.0).sin().view(3, 4, 4) + x[0]
    return torch.fft.fft(rows[:, None].bmm(weights[chosen])), torch.rand(2) < 1


CALL_OF_VERSION_2 = torch.arange(8.0).cos().view(2, 4), torch.tensor([2, 0])


def growing_state():
    def write_and_read(m, x, at):
        return m.rows.index_copy_(0, at, x)[290:310] * 2

    return Function(write_and_read, rows=torch.zeros(1000, 2))


CALLS_OF_VERSION_3 = [[torch.full((2, 2), 1.0 + at), torch.tensor([at, at + 1])] for at in (0, 300, 998, 305)]
