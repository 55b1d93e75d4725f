"""The operators that runtime_bridge/native/core/kernels.cpp runs outside a delegate."""

import torch
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge

from pomona.backends.fallback.table import repair
from pomona.backends.fx.fused_ops import AS_COMPLEX  # noqa: F401  Defines its functional form.
from pomona.backends.fx.nodes import aten

_LIBRARY = torch.library.Library("pomona", "FRAGMENT")
_LIBRARY.define("as_complex.out(Tensor pairs, *, Tensor(a!) out) -> Tensor(a!)")
_LIBRARY.define("rand(SymInt[] size) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_LIBRARY.define("rand.out(SymInt[] size, *, Tensor(a!) out) -> Tensor(a!)")
_LIBRARY.impl("rand", lambda size: torch.rand(size, dtype=torch.float32), "CompositeExplicitAutograd")
torch.library.register_fake("pomona::rand", lambda size: torch.empty(size, dtype=torch.float32), lib=_LIBRARY)

repair(aten.rand.default)(lambda size, **options: torch.ops.pomona.rand(size))  # ExecuTorch's takes no seed.

# ExecuTorch drops the assertions outside a delegate. This one raises `message` unless `holds` is true.
_LIBRARY.define("check(Tensor holds, str message) -> Tensor")
_LIBRARY.define("check.out(Tensor holds, str message, *, Tensor(a!) out) -> Tensor(a!)")
_LIBRARY.impl("check", lambda holds, message: aten._assert_async(holds, message) or holds.clone(), "CPU")
torch.library.register_fake("pomona::check", lambda holds, message: torch.empty_like(holds), lib=_LIBRARY)
CHECK = torch.fx.has_side_effect(torch.ops.pomona.check.default)
torch.fx.has_side_effect(aten_to_edge(CHECK))
