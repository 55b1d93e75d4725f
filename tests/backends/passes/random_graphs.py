"""Builds random graphs of the operators that the exact passes rewrite, directly in fx, so that many are cheap."""

import math
import operator
import random

import torch
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, map_arg
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from pomona.backends.fx.nodes import DIM_ORDER_CAST, DIM_ORDER_CLONE, op_of, val

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
DTYPES = (*FLOATS, torch.int8, torch.int32, torch.int64, torch.bool)
EXAMPLE_LENGTH = 5


class RandomGraph:
    """A graph that is straight from export (with writes), functional, or in edge dialect. A third are dynamic."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.form, self.dynamic = pick.choice(("predispatch", "functional", "edge")), pick.random() < 1 / 3
        self.mode, self.graph = FakeTensorMode(shape_env=ShapeEnv()), Graph()
        self.tail = pick.choice([(), (4,), (2, 2), (1, 4), (2, 3, 4), (2, 1, 2)])
        self.is_scalar = not self.dynamic and pick.random() < 0.05
        self.dtype = pick.choice((torch.float32, *DTYPES))
        (example,) = self.inputs(EXAMPLE_LENGTH)
        kinds = [DimDynamic.DYNAMIC if self.dynamic and not i else DimDynamic.STATIC for i in range(example.ndim)]
        x = self.graph.placeholder("x")
        x.meta["val"] = self.mode.from_tensor(example, symbolic_context=StatelessSymbolicContext(kinds))
        self.length = self.call(aten.sym_size.int, x, 0) if self.dynamic else None

        steps = [self.permute, self.transpose, self.view, self.view, self.unit_axis, self.cast, self.cast, self.clone]
        steps += [self.slice, self.arithmetic, self.repeat, *([self.write] * (self.form == "predispatch"))]
        self.values, step = [x], None
        for _ in range(pick.randint(4, 12)):
            source = self.values[-1] if pick.random() < 0.7 else pick.choice(self.values)
            step = step if step and pick.random() < 0.35 else pick.choice(steps)  # Runs of one kind make chains.
            self.values.append(step(source))
        outputs = [self.values[-1], *pick.sample(self.values, pick.randint(0, 2))]
        # A norm comes last, so that its rounding cannot be magnified and the other outputs must match exactly.
        floats = [each for each in self.values if val(each).ndim and isinstance(val(each).shape[-1], int)]
        self.has_norm = bool(floats) and pick.random() < 0.25
        self.graph.output((*outputs, *([self.norm(pick.choice(floats))] if self.has_norm else [])))
        self.module = GraphModule(torch.nn.Module(), self.graph)

    def inputs(self, length):
        shape = () if self.is_scalar else (length if self.dynamic else 3, *self.tail)
        values = torch.randn(shape, generator=torch.Generator().manual_seed(length), dtype=torch.float64) * 9
        return ((values > 0 if self.dtype == torch.bool else values).to(self.dtype),)

    def call(self, op, *args, **kwargs):
        if self.form == "edge" and getattr(op, "is_view", False):
            op = getattr(getattr(aten, f"{op._opname}_copy"), op._overloadname)
        with self.mode, enable_python_dispatcher():
            value = op(*map_arg(args, val), **kwargs)
        is_edge = self.form == "edge" and isinstance(value, torch.Tensor)
        node = self.graph.call_function(aten_to_edge(op) if is_edge else op, args, kwargs)
        node.meta["val"] = value
        return node

    def axis(self, x):
        rank = max(val(x).ndim, 1)
        return self.random.randrange(-rank, rank)

    def permute(self, x):
        rank = val(x).ndim
        order = [axis - rank * self.random.randint(0, 1) for axis in self.random.sample(range(rank), rank)]
        return self.call(aten.permute.default, x, order)

    def transpose(self, x):
        if val(x).ndim <= 2 and self.random.random() < 0.5:
            return self.call(aten.t.default, x)
        return self.call(aten.transpose.int, x, self.axis(x), self.axis(x))

    def view(self, x):
        pick, shape = self.random, val(x).shape
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        if pick.random() < 0.75 or sizes.count(-1) > 1:
            rest = math.prod(size for size in shape if isinstance(size, int))
            first = pick.choice([factor for factor in (1, 2, 3, 4) if rest % factor == 0])
            sizes = pick.choice([[-1], [first, -1], [first, rest // first, -1]])
            pick.shuffle(sizes)
        if self.dynamic and -1 in sizes and pick.random() < 0.5:
            multiple = val(x).numel().node.expr / -math.prod(sizes) / val(self.length).node.expr
            if multiple.is_Integer:
                sizes[sizes.index(-1)] = self.call(operator.mul, self.length, int(multiple))
        if self.form == "predispatch" and pick.random() < 0.6:
            return self.call(aten.reshape.default, x, sizes)
        if self.form != "edge" and not val(x).is_contiguous():
            x = self.call(aten.clone.default, x, memory_format=torch.contiguous_format)
        return self.call(aten.view.default, x, sizes)

    def unit_axis(self, x):
        if self.random.random() < 0.5 and val(x).ndim < 5:
            return self.call(aten.unsqueeze.default, x, self.axis(x))
        return self.call(aten.squeeze.dims, x, [self.axis(x)])

    def cast(self, x, dtype=None):
        dtype = dtype or self.random.choice((self.dtype, torch.float32, *DTYPES))
        if self.form == "predispatch":
            self.graph.call_function(aten._assert_tensor_metadata.default, (x,), {"dtype": val(x).dtype})
            return self.call(aten.to.dtype, x, dtype)
        if self.form == "edge":
            return self.call(DIM_ORDER_CAST, x, dtype=dtype, dim_order=list(range(val(x).ndim)))
        return self.call(aten._to_copy.default, x, dtype=dtype)

    def clone(self, x):
        formats = [None, torch.contiguous_format, *([torch.channels_last] * (val(x).ndim == 4))]
        if self.random.random() < 0.25:
            return self.call(aten.alias.default, x)
        if self.form == "edge":
            return self.call(DIM_ORDER_CLONE, x, dim_order=list(range(val(x).ndim)))
        return self.call(aten.clone.default, x, memory_format=self.random.choice(formats))

    def slice(self, x):
        if not val(x).ndim:
            return self.clone(x)
        axis = self.axis(x)
        size = val(x).shape[axis]
        bounds = [(0, 2**63 - 1, 1), (None, None, 1)]
        if isinstance(size, int):
            bounds += [(-9 - size, size, 1), (size // 2, None, 1), (0, None, 2)]
        return self.call(aten.slice.Tensor, x, axis, *self.random.choice(bounds))

    def arithmetic(self, x):
        op = self.random.choice((aten.add.Tensor, aten.mul.Tensor))
        return self.call(op, x, self.random.choice((1, 1.0, True, 0.0, -0.0, x)))

    def repeat(self, _):
        """An earlier call again, or a variant with a literal that Python calls equal."""
        earlier = self.random.choice(self.values)
        if earlier.op == "placeholder":
            return self.arithmetic(earlier)
        op, args = op_of(earlier), earlier.args
        if op in (aten.add.Tensor, aten.mul.Tensor) and not isinstance(args[1], torch.fx.Node):
            args = (args[0], self.random.choice([each for each in (1, 1.0, True, 0.0, -0.0) if each == args[1]]))
        return self.call(op, *args, **earlier.kwargs)

    def write(self, x):
        return self.call(aten.logical_not_.default if val(x).dtype == torch.bool else aten.neg_.default, x)

    def norm(self, x):
        pick, wide = self.random, self.cast(x, torch.float32)
        square = self.call(*pick.choice([(aten.pow.Tensor_Scalar, wide, 2), (aten.mul.Tensor, wide, wide)]))
        axis = pick.choice((-1, -1, self.axis(x)))
        shifted = self.call(aten.add.Tensor, self.call(aten.mean.dim, square, [axis], True), 1e-3)
        if pick.random() < 0.5:
            result = self.call(aten.div.Tensor, wide, self.call(aten.sqrt.default, shifted))
        else:
            result = self.call(aten.mul.Tensor, *pick.sample([wide, self.call(aten.rsqrt.default, shifted)], 2))
        return self.cast(result, val(x).dtype) if val(x).dtype in FLOATS[:3] else result
