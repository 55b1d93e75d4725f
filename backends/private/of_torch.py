"""The private names of torch that lowering needs. torch is pinned, so check these when it moves."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._C._distributed_c10d import ProcessGroup, _resolve_process_group
from torch._dispatch.python import enable_python_dispatcher  # Without it, many operators fix a symbolic size.
from torch._export.utils import _is_cia_op as is_composite  # By tracing.
from torch._export.utils import _is_preservable_cia_op as is_preservable
from torch._export.verifier import SpecViolationError  # What ExecuTorch's verifier raises.
from torch._guards import detect_fake_mode  # A new fake tensor has to be in its graph's own mode.
from torch._inductor.decomposition import (
    decompositions as decomposition_table,
)  # Where torchao keeps the plain forms of its operators.
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket  # Operators have no public types.
from torch._prims_common import is_contiguous_or_false  # It assumes nothing of a dynamic size.
from torch._refs import istft, linspace  # A decomposition that calls the operator itself would never end.
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily  # For meta["val"].
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule  # It generates code only when called.
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils._sympy import functions as size_functions  # Symbolic sizes are made of these, not of sympy's own.
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import bound_sympy


def has_kernel(op: OpOverload) -> bool:
    """TorchScript's overloads on plain numbers have none, and only the dispatcher can tell."""
    return torch._C._dispatch_has_kernel(op.name())


def process_group(name: str) -> ProcessGroup | None:
    """A graph has only the name."""
    try:
        return _resolve_process_group(name)  # type: ignore[arg-type]
    except RuntimeError:
        return None


@contextmanager
def untraced(args: object, kwargs: object) -> Iterator[tuple[tuple, dict]]:
    """Inside a decomposition: its arguments as plain fake tensors, on which nothing is recorded."""
    with disable_proxy_modes_tracing(), _disable_current_modes():
        yield tree_map_only(FunctionalTensor, lambda t: torch._from_functional_tensor(t.elem), (args, kwargs))


def copy_of_shape_env(shape_env: ShapeEnv) -> ShapeEnv:
    """One that knows the same about the same symbols, and keeps to itself what it learns from now on."""
    copied = copy.copy(shape_env)
    for name, value in vars(shape_env).items():
        if isinstance(value, dict | list | set | OrderedSet):
            setattr(copied, name, type(value)(value))
    copied.deferred_runtime_asserts = {key: list(checks) for key, checks in shape_env.deferred_runtime_asserts.items()}
    copied.fake_tensor_cache, copied._symop_cache = {}, {}
    return copied
