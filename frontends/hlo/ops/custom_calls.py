"""Custom calls: the built-in ones, and those that users write in PyTorch."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from pomona.frontends.hlo.idioms.norms import normalised
from pomona.frontends.hlo.ops.control import identity
from pomona.frontends.hlo.ops.sorting import largest
from pomona.frontends.hlo.program import Op, Refusal
from pomona.frontends.hlo.registry import REGISTERED, CustomCall
from pomona.frontends.hlo.translator import Translator, lowering
from pomona.frontends.hlo.values import Value, aten


@lowering("custom_call")
def custom_call(g: Translator, op: Op, *operands: Any) -> list[Any]:
    target = op["call_target_name"]
    types, structure = pytree.tree_flatten([result.type for result in op.results])
    if target in REGISTERED:
        call = CustomCall(target, op.get("mhlo.backend_config") or op.get("backend_config") or "", tuple(types))
        results = _traced(g, op, REGISTERED[target], call, pytree.tree_leaves(operands))
    elif target in _BUILT_IN:
        results = pytree.tree_leaves(_BUILT_IN[target](g, op, *operands))
    else:
        raise Refusal("this target is unknown; define it with pomona.frontends.hlo.register_custom_call")
    if len(results) != len(types):
        raise Refusal(f"it gives {len(results)} results where the file declares {len(types)}")
    return pytree.tree_unflatten([x.to(type.carrier) for x, type in zip(results, types, strict=True)], structure)


def _neuron_rms_norm(g: Translator, op: Op, *operands: Value) -> Value:
    if len(operands) != 3 or not all(op.operand(i).dtype.is_floating_point for i in range(3)):
        raise Refusal("it must take an input, a weight and an epsilon, all floating-point")
    (x, weight, epsilon), config = operands, str(op.get("backend_config")).strip()
    if config not in map(str, range(-x.rank, x.rank)):
        raise Refusal(f"its backend_config {config[:40]!r} is not the number of an axis of {op.operand(0)}")
    axis = int(config) % x.rank
    if epsilon.size != 1 or weight.size not in (1, x.shape[axis]) or weight.size != max(weight.shape, default=1):
        raise Refusal(f"its epsilon must be a scalar, and its weight a vector of {x.shape[axis]}")
    dtype = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), op.result.dtype)
    x, weight = x.to(dtype), weight.to(dtype).reshape([weight.size]).place([axis], x.shape)
    if epsilon.scalar is not None:
        return normalised(g, aten.rms_norm.default, x, [axis], epsilon.scalar, weight)
    wide = x.to(torch.promote_types(dtype, torch.float32))  # aten.rms_norm takes only a constant epsilon
    mean_square = g.reduce(aten.mean.dim, wide * wide, [axis]) + epsilon.to(wide.dtype).reshape([])
    return (wide * g.map(aten.rsqrt.default, mean_square)).to(dtype) * weight


def _top_k(g: Translator, op: Op, *operands: Value) -> list[Value]:
    types = pytree.tree_leaves([result.type for result in op.results])
    if len(operands) != 1 or not op.operand(0).shape or len(types) != 2 or not types[0].shape:
        raise Refusal("it must take one array, and give values and indices")
    return largest(g, operands[0], op.operand(0).dtype, types[0].shape[-1])


_BUILT_IN: dict[str, Callable[..., Any]] = {
    "AwsNeuronRmsNorm": _neuron_rms_norm,
    "AwsNeuronTransferWithStaticRing": identity,
    "Sharding": identity,
    "xla.sdy.FuncResultSharding": identity,
    "TopK": _top_k,
}


def _traced(
    g: Translator, op: Op, function: Callable[..., Any], call: CustomCall, operands: list[Value]
) -> list[Value]:
    """Trace the user's function to ATen operators, and build those."""
    types = pytree.tree_leaves([operand.type for operand in op.operands])
    operands = [x.to(type.dtype) for x, type in zip(operands, types, strict=True)]

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return pytree.tree_leaves(function(call, *tensors))

    trace = make_fx(torch.func.functionalize(flat), tracing_mode="fake", _allow_non_fake_inputs=True)
    try:
        module = trace(*(g.empty(x.shape, x.dtype) for x in operands))
    except Exception as error:  # the function is the user's, and may raise anything
        raise Refusal(f"its registered function raised {error!r}") from error
    module.graph.eliminate_dead_code()
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in module.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "get_attr" and isinstance(constant := getattr(module, node.target), torch.Tensor):
            values[node] = g.constant(constant.detach())
        elif node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif isinstance(node.target, torch._ops.OpOverload) and not node.target._schema.is_mutable:
            values[node] = g(node.target, *args, **kwargs)
        elif node.op == "output" and all(isinstance(x, Value) for x in args[0]):
            return list(args[0])
        elif node.op != "placeholder":
            break
    raise Refusal("its registered function must return tensors, leave its inputs as they are, and have no control flow")
