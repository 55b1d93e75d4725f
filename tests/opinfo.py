"""Run PyTorch's OpInfo samples through a backend, several samples to a model."""

import contextlib
import copy
import functools
import itertools
import math
import operator
import random
from dataclasses import astuple, dataclass, field

import sympy
import torch
from harness import assert_same, export, lower, partitioner
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import pomona
from pomona.backends.decompositions import PAIRS
from pomona.backends.fx.programs import user_inputs
from pomona.backends.partition.unrunnable import StuckError
from pomona.backends.tracing.decompose import standard_decompositions

DTYPES = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
    torch.float64,
    torch.complex64,
]

# Operators whose result eager itself leaves open.
UNSPECIFIED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),  # Not initialized.
    *("resize_", "resize_as_", "as_strided.partial_views"),  # These reach memory outside their input.
    *(f"nn.functional.max_unpool{rank}d" for rank in (1, 2, 3)),  # The samples write twice to one place.
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",  # torch's decomposition has another second result.
}

# Among equal values, eager does not say which index these return. The values are still compared.
TIES = {"topk", "sort", "kthvalue", "median"}

DIVISIONS = {"div", "floor_divide", "remainder", "fmod", "__rmod__"}  # Of integers by 0, they raise.

TO_INTEGER = {"byte", "char", "short", "int", "long"}  # What an infinity becomes depends on the processor.

# The limits in the docs, for which a call raises where eager does not.
SAYS_WHY_NOT = {
    **dict.fromkeys(
        ["scatter_add", "scatter_reduce", "index_add", "index_put", "cumsum", "cumprod"], "outgrow 32 bits"
    ),
    "heaviside": "Core AI has no int64, and takes an index, a position or a mask",  # Its input decides a `where`.
}

# Operators that also get extreme values, beside the elementwise ones.
ROWWISE = {
    *("sum", "prod", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all", "var", "logsumexp"),
    *("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "softmax", "log_softmax", "sort", "topk", "median"),
    *("mm", "bmm", "mv", "clamp", "where", "masked_fill", "scatter_add", "scatter_reduce", "index_put", "index_add"),
    *("constant_pad_nd", "nn.functional.max_pool2d", "nn.functional.avg_pool2d", "nn.functional.layer_norm"),
}

# A larger sample repeats its rows, and so is no longer sorted, positive definite or far from singular.
NOT_GROWN = {"searchsorted", "bucketize", "linalg.cholesky_ex", "linalg.tensorsolve"}

# Eager runs these in place of operators that export keeps, or decomposes in another way.
_EAGER_KERNELS = {"native_batch_norm", "resize", "_local_scalar_dense", "__lshift", "__rshift", "_fused_rms_norm"}
_EAGER_KERNELS |= {"_linalg_solve_ex", "_linalg_check_errors"}


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db if info.full_name not in UNSPECIFIED}


@functools.cache
def _known_names(table):
    known = (*table.lowerings, *table.decompositions, *PAIRS.decompositions, *standard_decompositions())
    return {op.__name__.split(".")[0] for op in known} | _EAGER_KERNELS


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op)
        return op(*args, **(kwargs or {}))


class Sample:
    def __init__(self, info, sample):
        self.info = info
        self.leaves, self.spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [
            leaf.detach().clone(memory_format=torch.contiguous_format) for leaf in self.leaves if torch.is_tensor(leaf)
        ]

    def __call__(self, tensors):
        leaves = [next(tensors) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.spec)
        results = tree_leaves(self.info.op(*args, **kwargs))
        return results[:1] if self.info.name in TIES else results

    def __repr__(self):
        shown = [f"{leaf.dtype}{list(leaf.shape)}" if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        return f"{self.info.full_name}{tree_unflatten(shown, self.spec)}"

    def eager(self):
        """Its results, or none if eager rejects it."""
        try:
            return self(tensor.clone() for tensor in self.tensors)
        except (RuntimeError, TypeError, IndexError, AssertionError):
            return []

    def is_for(self, table):
        """Whether eager computes it, the same way each time, from operators that the table or a decomposition has."""
        with _Recorder() as recorder:
            results = self.eager()
        used = {op._opname.rstrip("_") for op in recorder.seen if not op.is_view}
        is_random = any(
            torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op) for op in recorder.seen
        )
        is_dense = all(torch.is_tensor(x) and x.layout == torch.strided for x in results + self.tensors)
        if self.info.name in ("argwhere", "nonzero") and not self.tensors[0].dim():
            return False  # ExecuTorch cannot plan a result of shape [n, 0].
        if (
            self.info.name == "masked_select"
            and self.tensors[0].numel() < torch.broadcast_tensors(*self.tensors)[0].numel()
        ):
            return False  # torch.export bounds the result by the input's size before broadcasting, and asserts that.
        return bool(results) and is_dense and not is_random and used <= _known_names(table)


class DynamicSample(Sample):
    """Every dimension is dynamic, the operands are not contiguous, and the results are viewed."""

    def __call__(self, tensors):
        results = super().__call__(
            x.transpose(0, -1).contiguous().transpose(0, -1) if x.dim() > 1 else x for x in tensors
        )
        return [
            view for x in results for view in ((x, x.flatten(), x.transpose(0, -1).flatten()) if x.dim() > 1 else (x,))
        ]

    def grown(self, fakes):
        """The sample with each dynamic size one larger, if export and eager both allow that."""
        sizes = [size.node for fake in fakes for size in fake.shape if not isinstance(size, int)]
        if not sizes or self.info.name in NOT_GROWN:
            return self
        known, own = sizes[0].shape_env, {symbol for size in sizes for symbol in size.expr.free_symbols}
        values = {symbol: value + (symbol in own) for symbol, value in known.backed_var_to_val.items()}
        assumed = [known.replace(guard.expr).xreplace(values) for guard in known.guards]
        if sympy.false in assumed or any(values[symbol] not in known.var_to_range[symbol] for symbol in own):
            return self
        larger = copy.copy(self)
        larger.tensors = []
        for x, fake in zip(self.tensors, fakes, strict=True):
            for axis, size in enumerate(fake.shape):
                if not isinstance(size, int):
                    x = x.index_select(axis, torch.arange(int(size.node.expr.xreplace(values))) % x.shape[axis])
            larger.tensors.append(
                x + torch.rand_like(x) / 8 if x.dtype == torch.float32 else x
            )  # No two rows are equal.
        return larger if larger.eager() else self


def dynamic_samples(backend, name):
    """One of the operator's samples, with as many dimensions to vary as can be found."""
    dtype = torch.float32 if torch.float32 in operators()[name].supported_dtypes("cpu") else torch.int32
    found = [each for each in samples(backend, name, dtype, 8)[:8] if all(x.numel() for x in each.tensors)]
    found = sorted(found, key=lambda each: -sum(size > 1 for x in each.tensors for size in x.shape))[:1]
    for sample in found:
        sample.__class__ = DynamicSample
    return [sample for sample in found if sample.tensors and sample.eager()]


def samples(backend, name, dtype, count):
    """A seeded choice of the operator's samples."""
    info = operators()[name]
    if dtype not in info.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    random.seed(0)  # Some samples draw their options from it.
    # Not sample_inputs(), which reads the source of every frame on the stack, twice.
    given = list(filter(_is_dense, info.sample_inputs_func(info, "cpu", dtype, False)))
    random.Random(0).shuffle(given)
    found = [Sample(info, sample) for sample in given[: max(count, 50)]]
    table = partitioner(backend).table
    if not any(sample.is_for(table) for sample in found[: max(count, 1)]):
        return []
    return [sample for sample in (*found[:count], *_extreme_samples(info, dtype, found)) if sample.is_for(table)]


def _extremes(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        return torch.tensor([-math.inf, -200, -2.5, -1, -0.5, 0, 1e-3, 0.5, 1, 3, 200, math.inf, math.nan], dtype=dtype)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.tensor([low + 1, low // 3 - 1, -7, -1, 0, 1, 2, 5, high // 500 + 1, high // 3, high]).to(dtype)


def _extreme_samples(info, dtype, ordinary):
    """OpInfo's own values are small and finite. These are not: each of them, each pair, or a few in each row."""
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo

    if dtype.is_complex:  # Eager's own kernels disagree about infinite parts.
        return []
    values = _extremes(dtype)
    values = values[values.isfinite()] if info.name in TO_INTEGER else values
    if isinstance(info, BinaryUfuncInfo | UnaryUfuncInfo):
        others = values[values != 0] if info.name in DIVISIONS and not dtype.is_floating_point else values
        args = (others[:, None],) if isinstance(info, BinaryUfuncInfo) else ()
        found = [Sample(info, SampleInput(values, args=args, kwargs=info.sample_kwargs("cpu", dtype, values)[0]))]
    elif info.name in ROWWISE:
        found = [copy.copy(each) for each in ordinary if each.tensors[0].dim() > 1 and each.tensors[0].numel() > 8][:2]
        for sample in found:
            first, *others = sample.tensors
            chosen = values[torch.randint(len(values), first.shape)].to(first.dtype)
            sample.tensors = [torch.where(torch.rand(first.shape) < 0.15, chosen, first), *others]
    else:
        return []
    # A float that is made of a huge integer would test only the tolerance.
    return [each for each in found if dtype.is_floating_point or not any(map(torch.is_floating_point, each.eager()))]


def _is_dense(sample):
    return all(
        x.layout == torch.strided and x.numel() < 10**5
        for x in tree_leaves((sample.input, sample.args))
        if torch.is_tensor(x)
    )


def _difference(actual, expected):
    try:
        assert_same(actual, expected)
    except AssertionError as error:
        return str(error)


def _in_float32(sample, expected):
    """Some of eager's half-precision kernels round or overflow half-way. Its float32 result is right too."""
    wide = sample(x.float() if x.dtype in (torch.float16, torch.bfloat16) else x.clone() for x in sample.tensors)
    return [result.to(like.dtype) for result, like in zip(wide, expected, strict=True)]


class _Samples(torch.nn.Module):
    """One model of many samples, because lowering costs a second however small the model is."""

    def __init__(self, batch):
        super().__init__()
        self.samples = torch.nn.ModuleDict({f"s{place}": _Call(sample) for place, sample in enumerate(batch)})

    def forward(self, *tensors):
        tensors = iter(tensors)
        return [call(*(next(tensors) for _ in call.sample.tensors)) for call in self.samples.values()]


class _Call(torch.nn.Module):
    def __init__(self, sample):
        super().__init__()
        self.sample = sample

    def forward(self, *tensors):
        return self.sample(iter(tensors))


def _inputs(batch):
    return tuple(tensor.clone() for sample in batch for tensor in sample.tensors)


def _exported(batch):
    """None where torch.export itself fails."""
    inputs, dynamic = _inputs(batch), None
    if isinstance(batch[0], DynamicSample):
        dynamic = [{axis: Dim.AUTO(max=2 * size) for axis, size in enumerate(x.shape) if size > 1} for x in inputs]
    with contextlib.suppress(Exception):
        return export(_Samples(batch), inputs, dynamic)


def _grown(batch, exported):
    fakes = (node.meta["val"] for node in user_inputs(exported))
    return [sample.grown([next(fakes) for _ in sample.tensors]) for sample in batch]


def _places(modules):
    return {int(path.removeprefix("samples.s")) for path in modules if path}


@dataclass
class Outcome:
    whole: int = 0  # Samples that were delegated whole.
    partly: int = 0  # Samples that ran with portable kernels.
    refused: int = 0  # Samples that got a PomonaError at lowering, because nothing can run them.
    unexported: int = 0  # Samples that torch.export itself fails on.
    resized: int = 0  # Samples that also ran at other sizes than the example's.
    faults: list[str] = field(default_factory=list)

    def __add__(self, other):
        return Outcome(*map(operator.add, astuple(self), astuple(other)))


def run(backend, batch, **options):
    """Compare the samples with eager."""
    if not (exported := _exported(batch)):
        kept = [sample for sample in batch if _exported([sample])]
        assert len(kept) < len(batch)
        return Outcome(unexported=len(batch) - len(kept)) + (run(backend, kept, **options) if kept else Outcome())
    calls = [batch, _grown(batch, exported)] if isinstance(batch[0], DynamicSample) else [batch]
    try:
        lowered = lower(backend, exported, **options)
        loaded = lowered.load()
        results = iter(tree_leaves([loaded(*_inputs(call)) for call in calls]))
    except StuckError as error:
        if stuck := _places(refusal.module for refusal in error.refusals):
            kept = [sample for place, sample in enumerate(batch) if place not in stuck]
            return Outcome(refused=len(stuck)) + (run(backend, kept, **options) if kept else Outcome())
        return _run_halves(backend, batch, error, **options)
    except Exception as error:
        return _run_halves(backend, batch, error, **options)
    outside = _places(refusal.module for refusal in lowered.refusals)
    outcome = Outcome(whole=len(batch) - len(outside), partly=len(outside))
    outcome.resized = sum(first is not last for first, last in zip(batch, calls[-1], strict=True))
    for sample in itertools.chain(*calls):
        expected = sample.eager()
        actual = [next(results) for _ in expected]
        if (error := _difference(actual, expected)) and _difference(actual, _in_float32(sample, expected)):
            outcome.faults.append(f"{sample}: {error}")
    return outcome


def _run_halves(backend, batch, error, **options):
    """Find the samples that `error` comes from."""
    if len(batch) > 1:
        middle = len(batch) // 2
        found = run(backend, batch[:middle], **options) + run(backend, batch[middle:], **options)
        return found if found.faults or found.refused else found + Outcome(faults=[f"Together, {batch}: {error!r}"])
    if (reason := SAYS_WHY_NOT.get(batch[0].info.name)) and reason in str(error):
        return Outcome(refused=1)
    try:
        pomona.explain(_exported(batch), partitioner(backend, **options))
    except pomona.PomonaError as refusal:
        # Raised on purpose, before any conversion.
        if type(error) is pomona.PomonaError and not error.__cause__ and str(error) in str(refusal):
            return Outcome(refused=1)
    return Outcome(faults=[f"{batch[0]}: {error!r}"])
