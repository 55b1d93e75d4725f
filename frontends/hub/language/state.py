"""The kinds of state that a language model's layers keep, as buffers, and the positions that a call may have.

Each buffer is made in the first call, in the shape that its layer turns out to have.
"""

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pomona.compile_specs.task import MOST_SCORED

# How far a sliding layer can go back, once a text has outgrown it. That is enough to check a draft.
ROLLBACK = 16
RECORDED = "recorded_"  # Starts the name of a buffer that holds an input of a recurrence, for each token of a draft.

# From a recurrence's state before some tokens, and its inputs with the tokens first, to its state after them.
Replay = Callable[..., Tensor]


@dataclass(frozen=True)
class Span:
    """How far back a layer's queries see: all the way, `size` tokens, or to the start of their chunk of `size`."""

    size: int | None = None
    is_chunked: bool = False

    def first_seen(self, positions: Tensor) -> Tensor:
        if self.size is None:
            return torch.zeros_like(positions)
        return positions - positions % self.size if self.is_chunked else positions - (self.size - 1)


class Layer(nn.Module):
    """One layer's buffers."""

    def __init__(self) -> None:
        super().__init__()
        self.replays: dict[str, tuple[Replay, int]] = {}  # For each recurrent state, with the number of its inputs.

    def replay(self, steps: Tensor) -> None:
        """Leave the state as if the last call had only had its first tokens. `steps` counts those."""
        for name, (replay, count) in self.replays.items():
            inputs = (getattr(self, f"{RECORDED}{name}_{index}").index_select(0, steps) for index in range(count))
            getattr(self, name).copy_(replay(getattr(self, f"earlier_{name}"), *inputs))

    def buffer(self, name: str, like: Tensor, slots: int | None = None) -> Tensor:
        """With `slots`, it has that many tokens on its last axis but one."""
        if not hasattr(self, name):
            shape = like.shape if slots is None else (*like.shape[:-2], slots, like.shape[-1])
            self.register_buffer(name, like.new_zeros(shape))
        return getattr(self, name)


class Cursor(Layer):
    """Where the calls so far have been. It has only those buffers that the kinds of state need."""

    length: Tensor
    last_start: Tensor
    furthest: Tensor


class State(nn.Module):
    """All that a model keeps from call to call."""

    def __init__(self, context: int, ring_buffers: bool = True) -> None:
        super().__init__()
        self.context, self.ring_buffers, self.layers, self.cursor = context, ring_buffers, nn.ModuleDict(), Cursor()
        self.ring: int | None = None  # The slots of the smallest one.
        self.is_recurrent = False
        self.is_recording = False  # The inputs of its recurrences.
        self.last_layers: dict[Span, Layer] = {}  # With keys and values.
        self.token_bytes: Counter[Span] = Counter()  # Of the keys and values of all layers with that span.

    def layer(self, name: object) -> Layer:
        if str(name) not in self.layers:
            self.layers[str(name)] = Layer()
        return self.layers[str(name)]  # type: ignore[return-value]

    def reset(self) -> None:
        for buffer in self.buffers():
            buffer.zero_()

    def rule(self) -> str:
        """What a call's positions have to be, as the message of its failure."""
        if self.is_recurrent:
            starts = "at 0, where the last call ended or where it started, as the model is recurrent"
        else:
            starts = "no later than where the last call ended"
        if self.ring:
            starts += f". Past {self.ring} tokens, it can go back only {ROLLBACK} of them, or to 0"
        return f"cache_position has to count up in ones below {self.context}, and start {starts}."


class Call:
    """One call's reads and writes of the state. Its positions are int32, which every device has.

    `ahead` has, by the type of layer, how many later tokens of the call each token attends to.
    """

    def __init__(
        self, state: State, positions: Tensor, ahead: dict[str, Tensor] | None = None, *, is_checked: bool = True
    ) -> None:
        self.state, self.positions, self._ahead = state, positions, ahead or {}
        self.start = positions[:1].int()
        self.steps = torch.arange(positions.shape[0], dtype=torch.int32)
        self.end = positions[-1:].int() + 1
        self._stores: dict[Span, Store] = {}
        self._step: tuple[Replay, tuple[Tensor, ...]] | None = None
        if is_checked and hasattr(state.cursor, "length"):
            self._check()

    def store(self, span: Span) -> "Store":
        """Where the keys and values of the layers with this span go."""
        if span not in self._stores:
            slots = span.size - 1 + ROLLBACK if span.size and self.state.ring_buffers else self.state.context
            if slots < self.state.context:
                self.state.ring = min(self.state.ring or slots, slots)
            self._stores[span] = Ring(self, span, slots) if slots < self.state.context else Full(self, span)
        return self._stores[span]

    def last_seen(self, span: Span, positions: Tensor) -> Tensor:
        ahead = self._ahead.get("sliding_attention" if span.size else "full_attention")
        return positions if ahead is None else positions.int() + ahead

    def earlier_keys(self, span: Span, count: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The keys and values of the last layer with that span, and a mask of the `count` positions before the call."""
        layer, last = self.state.last_layers[span], self.start[:, None] - 1
        keys, values = layer.get_buffer("key_cache"), layer.get_buffer("value_cache")
        held = torch.arange(keys.shape[-2], dtype=torch.int32)
        if isinstance(self.store(span), Ring):
            held = torch.where(held < (slots := len(held) - 1), last - (last + slots - held) % slots, -1)
        first = (last + 1 - (count or self.state.context)).clamp(min=0)
        return keys, values, (held <= last) & (held >= first)

    def recall(self, layer: Layer, name: str) -> Tensor | None:
        """A convolution's or a recurrence's state at this call's start. It is kept, so that the call can be redone."""
        if not hasattr(layer, name):
            return None
        after = getattr(layer, name)
        before = layer.buffer(f"earlier_{name}", after)
        found = torch.where(self._is_fresh, 0, torch.where(self._carries_on, after, before))
        before.copy_(found)
        return found

    def announce(self, replay: Replay, *inputs: Tensor) -> None:
        """Say how the state that is remembered next came about."""
        self._step = replay, inputs

    def remember(self, layer: Layer, name: str, value: Tensor) -> None:
        if self.state.is_recording:
            self._record(layer, name, value)
        self.state.is_recurrent = True
        layer.buffer(f"earlier_{name}", value)
        layer.buffer(name, value).copy_(value)

    def _record(self, layer: Layer, name: str, value: Tensor) -> None:
        step, self._step = self._step, None
        if name not in layer.replays:  # The first call that records, which starts a text.
            replayed = step[0](torch.zeros_like(value), *step[1]).to(value.dtype) if step else None
            if replayed is None or replayed.shape != value.shape or not replayed.allclose(value, 1e-2, 1e-4):
                self.state.is_recording = False  # The model has a recurrence of its own, or changes the result of ours.
        if step and self.state.is_recording:
            layer.replays[name] = step[0], len(step[1])
            for index, each in enumerate(step[1]):
                rows = each.index_select(0, self._recorded_steps)
                layer.buffer(f"{RECORDED}{name}_{index}", rows).copy_(rows)

    def finish(self) -> None:
        cursor = self.state.cursor
        if self.state.ring:
            furthest = cursor.buffer("furthest", self.end)
            furthest.copy_(torch.where(self._is_fresh, self.end, torch.maximum(furthest, self.end)))
        if self.state.is_recurrent:
            cursor.buffer("last_start", self.start).copy_(self.start)
        cursor.buffer("length", self.end).copy_(self.end)

    @functools.cached_property
    def _recorded_steps(self) -> Tensor:
        return torch.minimum(torch.arange(MOST_SCORED, dtype=torch.int32), self.end - 1 - self.start)

    @functools.cached_property
    def _is_fresh(self) -> Tensor:
        return self.start == 0

    @functools.cached_property
    def _carries_on(self) -> Tensor:
        return self.start == self.state.cursor.length

    def _check(self) -> None:
        """It comes before any write, so a call that fails leaves the state as it was."""
        state, cursor = self.state, self.state.cursor
        if state.is_recurrent:
            is_served = self._carries_on | (self.start == cursor.last_start)
        else:
            is_served = (self.start >= 0) & (self.start <= cursor.length)
        if state.ring:
            is_served = is_served & ((cursor.furthest <= state.ring) | (self.start + ROLLBACK >= cursor.furthest))
        fits = (is_served | self._is_fresh) & (self.end <= state.context)
        torch.ops.aten._assert_async.msg(((self.positions == self.steps + self.start) & fits).all(), state.rule())


class Store(ABC):
    """Where one call's keys and values go, for all layers with one span."""

    def __init__(self) -> None:
        self.mask = functools.cache(self._mask)  # So that the layers share it.

    @abstractmethod
    def write(self, layer: Layer, name: str, new: Tensor) -> Tensor:
        """Return all that a query may see."""

    @abstractmethod
    def _mask(self, first_query: int) -> Tensor:
        """Of the queries from that one on. It has a form that the backends know, so they read only the filled part."""


class Full(Store):
    """A slot for each position."""

    def __init__(self, call: Call, span: Span) -> None:
        super().__init__()
        self._call, self._span = call, span

    def write(self, layer: Layer, name: str, new: Tensor) -> Tensor:
        return layer.buffer(name, new, self._call.state.context).index_copy_(-2, self._call.positions, new)

    def _mask(self, first_query: int) -> Tensor:
        context, column = self._call.state.context, self._call.positions[first_query:, None]
        slots, last = torch.arange(context), self._call.last_seen(self._span, self._call.positions)[first_query:, None]
        if self._span.size and self._span.size < context:
            return (slots <= last) & (slots >= self._span.first_seen(column))
        return slots <= last


class Ring(Store):
    """The last `slots` positions, each at its remainder, written in place.

    A call that is longer than `ROLLBACK` pushes out keys that its own first queries still see. So attention is over the
    ring and then over what has left it, and the mask ends before the latter when no query needs it.
    """

    def __init__(self, call: Call, span: Span, slots: int) -> None:
        super().__init__()
        self._span, self._slots, self._end = span, slots, call.end
        self._positions = call.steps + call.start
        self._places, self._last_seen = self._positions % slots, call.last_seen(span, self._positions)
        # A token that a later one of this call would overwrite goes to a spare slot, which no query sees.
        self._targets = torch.where(self._positions + slots >= call.end, self._places, slots).long()
        self._is_own, self._own = (call.steps >= slots)[:, None], (call.steps - slots).clamp(min=0)

    def write(self, layer: Layer, name: str, new: Tensor) -> Tensor:
        ring = layer.buffer(name, new, self._slots + 1)
        left = torch.where(self._is_own, new.index_select(-2, self._own), ring.index_select(-2, self._places))
        return torch.cat([ring.index_copy_(-2, self._targets, new), left], -2)

    def _mask(self, first_query: int) -> Tensor:
        slots, last, column = self._slots, self._end - 1, self._positions[first_query:, None]
        in_ring = last - (last + slots - torch.arange(slots, dtype=torch.int32)) % slots
        held = torch.cat([in_ring, in_ring.new_full((1,), -1), self._positions - slots])
        first = self._span.first_seen(column).clamp(min=0)
        reach = torch.where(first[:1] + slots <= last, held.shape[0] - 1, last.clamp(max=slots - 1))
        is_seen = (torch.arange(held.shape[0], dtype=torch.int32) <= reach) & (held >= first)
        return is_seen & (held <= self._last_seen[first_query:, None])
