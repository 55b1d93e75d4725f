"""Run PyTorch's OpInfo samples through a backend, several samples to a model."""

import functools
import random

import torch
from harness import Function, assert_same, lower, partitioner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import pomona
from pomona.backends.decomposing import standard_decompositions

DTYPES = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
    torch.float64,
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


# Eager runs these in place of operators that export keeps, or decomposes in another way.
_EAGER_KERNELS = {"native_batch_norm", "resize", "_local_scalar_dense", "__lshift", "__rshift", "_fused_rms_norm"}


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db if info.full_name not in UNSPECIFIED}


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

    def is_for(self, table):
        """Whether eager computes it, the same way each time, from operators that the table or a decomposition has."""
        try:
            with _Recorder() as recorder:
                results = self(tensor.clone() for tensor in self.tensors)
        except (RuntimeError, TypeError, IndexError, AssertionError):
            return False
        known = {
            op.__name__.split(".")[0] for op in (*table.lowerings, *table.decompositions, *standard_decompositions())
        }
        used = {op._opname.rstrip("_") for op in recorder.seen if not op.is_view}
        is_random = any(
            torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op) for op in recorder.seen
        )
        is_real = all(
            torch.is_tensor(x) and x.layout == torch.strided and not x.is_complex() for x in results + self.tensors
        )
        if self.info.name in ("argwhere", "nonzero") and not self.tensors[0].dim():
            return False  # ExecuTorch cannot plan a result of shape [n, 0].
        if self.info.name == "masked_select" and self.tensors[0].numel() < self.tensors[1].numel():
            return False  # torch.export bounds the result by the input's size before broadcasting, and asserts that.
        return bool(results) and is_real and not is_random and used <= known | _EAGER_KERNELS


def samples(backend, name, dtype, count):
    """A seeded choice of the operator's samples."""
    info = operators()[name]
    if dtype not in info.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    found = [Sample(info, sample) for sample in info.sample_inputs("cpu", dtype) if _is_dense(sample)]
    random.Random(0).shuffle(found)
    table = partitioner(backend).table
    return [sample for sample in found[:count] if sample.is_for(table)]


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


def run(backend, batch):
    """Compare the samples with eager. Returns how many were lowered, and how many of those were delegated whole."""
    inputs = tuple(tensor for sample in batch for tensor in sample.tensors)

    def all_samples(*tensors):
        tensors = iter(tensors)
        return [sample(tensors) for sample in batch]

    try:
        try:
            exported = torch.export.export(Function(all_samples), tuple(x.clone() for x in inputs))
        except Exception as error:
            raise pomona.PomonaError("torch.export itself fails") from error
        lowered = lower(backend, exported)
    except pomona.PomonaError:
        if len(batch) == 1:
            return 0, 0
        return tuple(map(sum, zip(run(backend, batch[::2]), run(backend, batch[1::2]), strict=True)))
    results = iter(tree_leaves(lowered.load()(*(x.clone() for x in inputs))))
    wrong = []
    for sample in batch:
        expected = sample(x.clone() for x in sample.tensors)
        actual = [next(results) for _ in expected]
        if (error := _difference(actual, expected)) and _difference(actual, _in_float32(sample, expected)):
            wrong.append(f"{sample}: {error}")
    assert not wrong, "\n".join(wrong)
    return len(batch), len(batch) * (not lowered.refusals)
