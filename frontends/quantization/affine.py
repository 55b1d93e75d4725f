"""Quantize the weights of an exported program's linears and embeddings, in groups, to torchao's affine form."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node
from torchao.quantization import quant_primitives

from pomona.errors import PomonaError

BITS = {"int4": 4, "int8": 8}
GROUP_SIZES = (32, 64, 128)  # What MLX's kernels keep packed.

_WEIGHT_PLACES = {torch.ops.aten.linear.default: 1, torch.ops.aten.embedding.default: 0}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_GROUPS_AT_ONCE = 8192  # So that the search stays in the processor's cache.


@dataclass(frozen=True)
class Packed:
    """A matrix as (codes - zero) * scale, with one scale and one zero for each group along a row."""

    codes: Tensor
    scale: Tensor
    zero: Tensor
    bits: int

    def arguments(self, codes: Any, scale: Any, zero: Any) -> tuple[Any, ...]:
        """Those of `torchao.dequantize_affine`."""
        block = [1, self.codes.shape[1] // self.scale.shape[1]]
        return codes, block, scale, zero, torch.int8, *_limits(self.bits), self.scale.dtype

    def unpack(self) -> Tensor:
        return torch.ops.torchao.dequantize_affine(*self.arguments(self.codes, self.scale, self.zero))


def check_options(kind: str, group_size: int) -> None:
    if kind not in BITS:
        raise PomonaError(f"quantize must be {' or '.join(BITS)}, not {kind!r}.")
    if group_size not in GROUP_SIZES:
        raise PomonaError(f"The group size must be one of {', '.join(map(str, GROUP_SIZES))}, not {group_size}.")


def quantize_weights(program: ExportedProgram, kind: str, group_size: int = 32) -> dict[str, Packed]:
    """Change `program` in place, and return the new weights by their old names. Tied weights stay one tensor.

    A weight stays as it is if its rows do not divide into groups. The module that was exported is not changed.
    """
    check_options(kind, group_size)
    specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    ties: dict[Any, list[Node]] = defaultdict(list)
    for node, spec in specs.items():
        if spec.kind == InputKind.PARAMETER:
            weight = program.state_dict[spec.target]
            if weight.ndim == 2 and weight.dtype in _DTYPES and weight.numel() and weight.shape[1] % group_size == 0:
                ties[weight.data_ptr(), weight.shape, weight.stride()].append(node)
    found: dict[str, Packed] = {}
    for nodes in ties.values():
        if any(map(_is_weight, nodes)):
            names = [specs[node].target for node in nodes]
            packed = pack(program.state_dict[names[0]].detach(), BITS[kind], group_size)
            specs.update(_replace(program, nodes, names, packed))
            found.update(dict.fromkeys(names, packed))
    if not found:
        raise PomonaError(f"The model has no linear or embedding whose rows divide into groups of {group_size}.")
    program.graph_signature.input_specs[:] = [specs[node] for node in program.graph.find_nodes(op="placeholder")]
    program.graph_module.recompile()
    return found


def pack(weight: Tensor, bits: int, group_size: int) -> Packed:
    groups = weight.reshape(-1, group_size)
    parts = [_best_fit(chunk.float(), bits, weight.dtype) for chunk in groups.split(_GROUPS_AT_ONCE)]
    codes, scale, zero = (torch.cat(each).view(len(weight), -1) for each in zip(*parts, strict=True))
    return Packed(codes, scale, zero, bits)


def _limits(bits: int) -> tuple[int, int]:
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def _best_fit(groups: Tensor, bits: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scale and zero for each row. Zero and the row's largest weight, which matters most, stay exact.

    That leaves the number of steps between the two to choose. Of three, the one with the least squared error wins.
    """
    low, high = _limits(bits)
    below, above = (-groups.amin(1, keepdim=True)).clamp(min=0), groups.amax(1, keepdim=True).clamp(min=0)
    largest, tiny = torch.maximum(below, above), torch.finfo(dtype).tiny
    even = ((high - low) * largest / (below + above).clamp(min=tiny)).round()
    tried = []
    for shift in (0, -1, 1):
        steps = (even + shift).clamp(1, high - low)
        scale = (largest / steps).clamp(min=tiny).to(dtype).float()
        zero = torch.where(above > below, high - steps, low + steps).to(torch.int8)
        codes = quant_primitives.quantize_affine(groups, (1, groups.shape[1]), scale, zero, torch.int8, low, high)
        tried.append((codes, scale, zero, ((codes.float() - zero) * scale - groups).square().sum(1)))
    codes, scale, zero, errors = map(torch.stack, zip(*tried, strict=True))
    best = errors.min(0).indices, torch.arange(len(groups))
    return codes[best], scale[best].to(dtype), zero[best]


def _is_weight(node: Node) -> bool:
    return any(user.args[_WEIGHT_PLACES[user.target]] is node for user in node.users if user.target in _WEIGHT_PLACES)


def _replace(program: ExportedProgram, nodes: list[Node], names: list[str], packed: Packed) -> dict[Node, InputSpec]:
    """Put three parameters and a dequantize in place of one tensor's placeholders. Return the new ones."""
    graph, fake = program.graph, nodes[0].meta["val"]
    added = {}
    for part in ("codes", "scale", "zero"):
        name, tensor = f"{names[0]}_{part}", getattr(packed, part)
        with graph.inserting_before(nodes[0]):
            node = graph.placeholder(f"{nodes[0].name}_{part}")
        node.target, node.meta["val"] = node.name, fake.fake_mode.from_tensor(tensor, static_shapes=True)
        program.state_dict[name] = torch.nn.Parameter(tensor, requires_grad=False)
        added[node] = InputSpec(InputKind.PARAMETER, TensorArgument(node.name), name)
    first = min(user for node in nodes for user in node.users)
    with graph.inserting_before(first):
        weight = graph.call_function(torch.ops.torchao.dequantize_affine.default, packed.arguments(*added))
    weight.meta = {key: first.meta[key] for key in ("stack_trace", "nn_module_stack", "torch_fn") if key in first.meta}
    weight.meta["val"] = fake.detach()
    for node, name in zip(nodes, names, strict=True):
        node.replace_all_uses_with(weight)
        graph.erase_node(node)
        del program.state_dict[name]
    return added
