"""Records the steps of an MLX graph, and keeps each to what Metal can run."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, cast

import sympy
import torch

from pomona.backends.fx.sizes import to_expression, to_sympy
from pomona.backends.mlx.ir.values import Body, Leaf, Number, Origin, Shape, Size, Step, Value, nested
from pomona.backends.reasons import Kind
from pomona.backends.table import Unsupported
from pomona.compile_specs.group import Group

# MLX computes these in 32 bits even for float64, or has no float64 kernel for them.
_NOT_IN_FLOAT64 = {
    *("exp", "sin", "cos", "erf", "erfinv", "sigmoid", "softmax", "logsumexp", "logcumsumexp", "convolution"),
    *("one_plus_erf", "gather_mm"),
    *("layer_norm", "rms_norm", "rope", "attention", "attention_with_sinks", "quantized_matmul", "dequantize"),
}


class Builder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.symbols: set[sympy.Symbol] = set()  # Those that have a value by this point of the graph.
        self.origin = Origin(operator="(inputs)")  # Of the steps that are being recorded.
        self.exchanges: list[tuple[Group, str]] = []  # Each collective, in words that are the same on every rank.
        self._known: ChainMap[object, Any] = ChainMap()

    def value(self, dtype: torch.dtype, shape: Sequence[Size], **facts: Any) -> Value:
        return Value(cast(Any, self), dtype, tuple(map(to_sympy, shape)), **facts)

    def emit(self, primitive: str, *arguments: object, dtype: torch.dtype, shape: Shape) -> Value:
        """Apply one primitive of runtime_bridge/native/mlx_backend/ops/primitives.cpp. Equal steps are made once."""
        key = (primitive, _key(arguments))
        if key not in self._known:
            sources = list(nested(arguments, Value))
            is_double = any(kind == torch.float64 for kind in (dtype, *(source.dtype for source in sources)))
            if is_double and primitive in _NOT_IN_FLOAT64:
                raise Unsupported(f"MLX has no exact float64 {primitive}", Kind.FLOAT64)
            metal_lacks_it = is_double or (primitive.startswith("scatter") and dtype.itemsize == 8)
            step = self.statement(primitive, *arguments)
            step.on_host = metal_lacks_it
            host_computable = not dtype.is_floating_point and all(source.host_computable for source in sources)
            step.results.append(self.value(dtype, shape, step=step, host_computable=host_computable))
            self._known[key] = step.results[0]
        return self._known[key]

    def statement(self, name: str, *arguments: object) -> Step:
        for expression in nested(arguments, sympy.Basic):
            to_expression(expression)  # Refuses now what the payload could not store.
        self.steps.append(Step(name, arguments, origin=self.origin))
        return self.steps[-1]

    def once(self, key: object, make: Callable[[], Leaf]) -> Leaf:
        """What `make` returned when it first ran for `key`, in this body or one around it."""
        key = _key(key)
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def constant(self, tensor: torch.Tensor) -> Value:
        return self.value(
            tensor.dtype, tensor.shape, constant=tensor, host_computable=not tensor.dtype.is_floating_point
        )

    def scalar(self, number: Number, dtype: torch.dtype) -> Value:
        """A Python number or a symbolic one, as an array of rank 0."""
        number = to_sympy(number)
        if isinstance(number, sympy.Basic):
            return self.emit("scalar", number, dtype, dtype=dtype, shape=())
        if isinstance(number, complex):
            raise Unsupported("it has a complex argument", Kind.COMPLEX)
        exact = torch.float64 if isinstance(number, float) else torch.int64
        return self.once(("scalar", number, dtype), lambda: self.constant(torch.tensor(number, dtype=exact).to(dtype)))

    def define(self, statement: str, *arguments: object, like: Number = None, integer: bool = True) -> sympy.Symbol:
        """A symbol whose value the statement `size`, `item` or `let` gives. It is `like`, if that is still free."""
        symbol = self.symbol(like, integer)
        self.statement(statement, str(symbol), *arguments)
        return symbol

    def symbol(self, like: Number = None, integer: bool = True) -> sympy.Symbol:
        if not isinstance(like, sympy.Symbol) or like in self.symbols:
            like = sympy.Symbol(f"n{len(self.symbols)}", integer=integer or None, real=True)
        self.symbols.add(like)
        return like

    def item(self, x: Value, like: Number = None) -> sympy.Symbol:
        """Read a one-element array on the host."""
        integer = not x.dtype.is_floating_point
        return self.once(("item", x), lambda: self.define("item", self.for_host(x), like=like, integer=integer))

    def for_host(self, x: Value) -> Value:
        """Have the CPU compute `x`, if the host can, so that reading it does not wait for the GPU."""
        pending = [x] if x.host_computable else []
        while pending:
            step = pending.pop().step
            if step and not step.on_host:
                step.on_host = True
                pending += nested(step.arguments, Value)
        return x

    def require(self, condition: Number, message: str, shown: Number = 0) -> None:
        """Fail the call unless a condition on sizes holds. `shown` takes the place of {} in the message."""
        if to_sympy(condition) is not True:
            self.once(("require", condition), lambda: self.statement("require", condition, shown, message))

    def check(self, failed: Value, message: str) -> None:
        """Fail the call if any element of `failed` is true."""
        self.once(("check", failed), lambda: self.statement("check", failed, message))

    def body(self, build: Callable[[], Sequence[Value]]) -> Body:
        """Record what `build` emits as a nested body. Nothing made inside is seen outside."""
        outer = self.steps, self._known
        self.steps, self._known = [], self._known.new_child()
        yields = list(build())
        body = Body(self.steps, yields)
        self.steps, self._known = outer
        return body

    def cond(
        self, test: Number, then: Callable[[], Sequence[Value]], other: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """Run one of two bodies, by a scalar. A size that depends on which is read from the result."""
        first, second = self.body(then), self.body(other)
        step = self.statement("cond", test, first, second)
        for one, another in zip(first.yields, second.yields, strict=True):
            result = self.value(one.dtype, one.shape)
            step.results.append(result)
            sizes = enumerate(zip(one.shape, another.shape, strict=True))
            result.shape = tuple(a if a == b else self.define("size", result, axis) for axis, (a, b) in sizes)
        return step.results


def _key(argument: object) -> object:
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    return repr(argument) if isinstance(argument, float | bool) else argument  # 1, 1.0, True and -0.0 all differ.
