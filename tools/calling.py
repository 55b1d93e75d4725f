"""Open any .pte and call it with flat inputs. None of the slow imports of lowering are needed for that."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pomona.compile_specs.signature import Signature
from pomona.frontends.failures import require_file
from pomona.runtime_bridge import trees
from pomona.runtime_bridge.model import Model, load


def open_file(path: Path, sidecar_dir: Path | None) -> Model:
    require_file(path)
    return load(path, sidecar_dir=sidecar_dir)


def signature_of(model: Model, method: str = "forward") -> Signature:
    """Ours if the method has one, or else what ExecuTorch records."""
    if signature := model.signature(method):
        return signature
    from pomona.tools.contents import inspect_file

    return next(each.signature for each in inspect_file(model.path).methods if each.name == method)


def call_flat(model: Model, inputs: Sequence[Any], method: str = "forward") -> list[Any]:
    """Run a method on one value for each input, and return one for each output, however they nest."""
    signature = model.signature(method)
    if signature is None:
        result = model.run(method, *inputs)
        return list(result) if isinstance(result, tuple) else [result]
    args, kwargs = trees.build(signature.input_tree, iter(inputs))
    return trees.flatten(signature.output_tree, model.run(method, *args, **kwargs), "The result")
