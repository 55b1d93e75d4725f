"""Judge a model's calls by eager, allowing each output what eager's own rounding costs it."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate, map_arg
from torch.nn.functional import linear

from pomona.tools.verify.comparison import Difference, compare, worst
from pomona.tools.verify.draws import as_drawn, drawn_outputs
from pomona.tools.verify.eager import Eager, copied

_WIDER = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64) | {
    torch.complex64: torch.complex128
}
_WIDENED_AT_ONCE = 2**20  # Elements.
EAGER_FAILURES = (RuntimeError, IndexError, AssertionError)


class Oracle:
    """Call `expect` with the inputs of each call in turn, and `judge` with what the model made of the last."""

    def __init__(self, program: ExportedProgram, tolerance: float | None = None, after: "Oracle | None" = None) -> None:
        """`after` is that of another method, which has made its calls. This one carries on from its state."""
        self._program, self._tolerance, self._after = program, tolerance, after
        self._eager = Eager(program)
        if after:
            self._eager.buffers |= after._eager.buffers
        self._wide: _Wide | None = None
        self._behind: list[Sequence[Any]] = []  # The calls that `_wide` has yet to make.
        self._is_random = False
        self._drawn: list[bool] | None = None  # For each output, whether it depends on a draw.
        self._outputs: list[Any] = []
        self._inputs: list[Any] = []
        self._last: tuple[list[Any], list[Any]] = [], []  # Both of those, from `_wide`.

    def expect(self, inputs: Sequence[Any]) -> list[Any]:
        """Eager's outputs. If it raises, its state stays as it was."""
        state = dict(zip(self._eager.buffers, copied([*self._eager.buffers.values()]), strict=True))
        self._inputs, seed = copied(inputs), torch.get_rng_state()
        try:
            self._outputs = self._eager(self._inputs)
        except EAGER_FAILURES:
            self._eager.buffers = state
            raise
        self._is_random |= not torch.equal(seed, torch.get_rng_state())
        self._behind.append(inputs)
        return self._outputs

    def judge(self, outputs: Sequence[Any], inputs: Sequence[Any] | None = None) -> Difference:
        """`inputs` are as the call left them. The wide computation is slow, so it is made only where it may help."""
        if self._is_random and len(outputs) == len(self._outputs):
            self._drawn = self._drawn or drawn_outputs(self._program)
            outputs = [
                as_drawn(*pair) if is_drawn else pair[0]
                for is_drawn, *pair in zip(self._drawn, outputs, self._outputs, strict=True)
            ]

        def difference(wide_outputs: list[Any] | None, wide_inputs: list[Any] | None) -> Difference:
            found = [compare(outputs, self._outputs, wide=wide_outputs, tolerance=self._tolerance)]
            if inputs is not None:
                changed = compare(inputs, self._inputs, "input", wide=wide_inputs, tolerance=self._tolerance)
                found += [changed] if changed.error else []
            return worst(found)

        found = difference(None, None)
        if found.ok or self._tolerance is not None or self._is_random:  # Two draws differ by more than rounding.
            return found
        try:
            return difference(*self._catch_up())
        except EAGER_FAILURES:  # Such as an index that comes out otherwise.
            return found

    def _catch_up(self) -> tuple[list[Any], list[Any]]:
        if not self._wide:
            self._wide = _Wide(self._program)
            if self._after:
                self._after._catch_up()
                self._wide.buffers |= cast(_Wide, self._after._wide).buffers
        while self._behind:
            inputs = [_widened(each) for each in copied(self._behind.pop(0))]
            self._last = self._wide(inputs), inputs
        return self._last


class _Wide(Eager):
    """The same program, with every float a float64. A weight is widened only while an operator reads it."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program)
        self.buffers = {name: _widened(buffer) for name, buffer in self.buffers.items()}

    def _run(self, arguments: list[Any]) -> Sequence[Any]:
        return _Widening(self._program.graph_module).run(*arguments)


class _Widening(Interpreter):
    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            value = super().run_node(node)
            return _Widening(value).run if isinstance(value, GraphModule) else value
        assert callable(node.target)
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if node.target in _LARGE_READERS:
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            return _LARGE_READERS[node.target](*args, **kwargs)
        if node.target is not torch.ops.aten.view.dtype:  # It reads the bits.
            args, kwargs = _widened(self.fetch_args_kwargs_from_env(node))
            try:
                return _widened(node.target(*args, **kwargs))
            except EAGER_FAILURES:
                pass  # It has no float64 kernel, so it runs as it was traced.
        args, kwargs = map_arg((node.args, node.kwargs), self._as_traced)
        return _widened(node.target(*args, **kwargs))

    def _as_traced(self, node: Node) -> Any:
        value, fake = self.env[node], node.meta.get("val")
        return value.to(fake.dtype) if isinstance(value, Tensor) and isinstance(fake, Tensor) else value


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    parts = weight.chunk(weight.numel() // _WIDENED_AT_ONCE + 1) if weight.ndim == 2 else [weight]
    products = [linear(_widened(x), _widened(part)) for part in parts]
    product = torch.cat(products, -1) if products[1:] else products[0]
    return product if bias is None else product + _widened(bias)


# A whole matrix in float64 can be as large as the model. These never widen one.
_LARGE_READERS: dict[object, Callable[..., Tensor]] = {
    torch.ops.aten.linear.default: _linear,
    torch.ops.aten.embedding.default: lambda *args, **kwargs: _widened(torch.embedding(*args, **kwargs)),
}


def _widened(values: Any) -> Any:
    def widen(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(_WIDER.get(value.dtype, value.dtype))
        return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value

    return map_aggregate(values, widen)
