"""ExecuTorch's Core ML partitioner, for systems before OS 27, set up from the command line's flags."""

import re
from typing import Any

import coremltools
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor
from torch.export import ExportedProgram

from pomona.compile_specs.packed import DEQUANTIZE
from pomona.errors import PomonaError
from pomona.tools.flags.options import LoweringOptions

aten = torch.ops.aten

_DEFAULT_VERSION = "18"  # The first with state.


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """coremltools writes at several positions only along the first axis, and a KV cache has them on the third."""
    if not x.ndim:
        return NotImplemented
    return x.transpose(0, dim).index_put((index,), source.transpose(0, dim)).transpose(0, dim).contiguous()


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, enable_gqa: bool = False, **options: Any) -> Any:
    """coremltools knows no grouped heads."""
    if not enable_gqa or key.ndim != 4:
        return NotImplemented
    key, value = (x.unsqueeze(-3).repeat(1, 1, query.shape[-3] // x.shape[-3], 1, 1) for x in (key, value))
    return aten.scaled_dot_product_attention(query, key.flatten(-4, -3), value.flatten(-4, -3), *rest, **options)


class _Partitioner(CoreMLPartitioner):
    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        rewrites = {aten.index_copy.default: _index_copy, aten.scaled_dot_product_attention.default: _attention}
        program = exported_program.run_decompositions(rewrites)
        # Core ML cannot fail a call. It would drop an assertion, and leave parts of its condition outside.
        for node in program.graph.find_nodes(op="call_function", target=aten._assert_async.msg):
            program.graph.erase_node(node)
        program.graph.eliminate_dead_code()
        program.graph_module.recompile()
        return program


def coreml_partitioner(options: LoweringOptions, program: ExportedProgram, shared: dict[str, Any]) -> Partitioner:
    if program.graph.find_nodes(op="call_function", target=DEQUANTIZE):
        raise PomonaError("Core ML takes no checkpoint that is quantized already. Use Core AI, MLX or the original.")
    targets = {
        name[3:]: each for name, each in coremltools.target.__members__.items() if re.match(r"iOS(1[5-9]|2)", name)
    }
    version = (options.min_deployment_version or _DEFAULT_VERSION).removesuffix(".0")
    if version not in targets:
        raise PomonaError(f"For Core ML, --min-deployment-version is one of {', '.join(targets)}, not {version}.")
    if paths := [name for name in options.exclude or () if not re.fullmatch(r"aten\.\w+\.\w+", name)]:
        raise PomonaError(f"For Core ML, --exclude takes only operators such as aten.gelu.default, not {paths[0]!r}.")
    # Core ML would compute in float16 unasked.
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in program.graph.nodes}
    precision = coremltools.precision.FLOAT16 if torch.float16 in dtypes else coremltools.precision.FLOAT32
    specs = CoreMLBackend.generate_compile_specs(
        minimum_deployment_target=targets[version], compute_precision=precision
    )
    if precision != coremltools.precision.FLOAT16:  # Its state is always float16, so ExecuTorch keeps any other.
        shared = {**shared, "take_over_mutable_buffer": False}
    return _Partitioner(skip_ops_for_coreml_delegation=options.exclude, compile_specs=specs, **shared)
