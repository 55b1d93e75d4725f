"""Every use of JAX's private names: the parsers that bring each form to StableHLO."""

import enum
import subprocess
import sys

from jax._src.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir

from pomona.errors import PomonaError

_CONVERTER = """
import sys
from jaxlib import _hlo, _jax

form, data = sys.argv[1], sys.stdin.buffer.read()
try:
    if form == "HLO_TEXT":
        data = _hlo.hlo_module_from_text(data.decode()).as_serialized_hlo_module_proto()
    if form == "BYTECODE":
        from jax._src.interpreters.mlir import make_ir_context
        _jax.mlir.deserialize_portable_artifact(data, make_ir_context()).operation.write_bytecode(sys.stdout.buffer)
    else:
        sys.stdout.buffer.write(_jax.mlir.hlo_to_stablehlo(data))
except Exception as error:
    sys.exit(str(error))
"""


class Form(enum.Enum):
    PROTO = "an HloModuleProto"
    HLO_TEXT = "HLO text"
    BYTECODE = "StableHLO bytecode"


def to_bytecode(form: Form, data: bytes) -> bytes:
    """Convert to StableHLO bytecode of jaxlib's own version, in a child process: XLA aborts on a damaged module."""
    child = subprocess.run([sys.executable, "-P", "-c", _CONVERTER, form.name], input=data, capture_output=True)
    if child.returncode:
        raise _damaged(form.value, child.stderr.decode(errors="replace") or "jaxlib's parser crashed")
    return child.stdout


def parse_stablehlo(source: str | bytes) -> ir.Module:
    try:
        return ir.Module.parse(source, make_ir_context())
    except ir.MLIRError as error:
        raise _damaged("StableHLO", str(error)) from error


def _damaged(form: str, diagnosis: str) -> PomonaError:
    # A diagnosis quotes the offending line, which can hold a whole weight.
    lines = [line[:200] for line in diagnosis.strip().splitlines()[:4]]
    return PomonaError("\n  ".join([f"it looks like {form}, but it is truncated or damaged:", *lines]))
