"""A loaded .pte that is called like the PyTorch model it came from."""

import os
from pathlib import Path
from typing import Any, NoReturn

from pomona.compile_specs.group import SHARDS, shards_from_bytes
from pomona.compile_specs.options import Compute
from pomona.compile_specs.signature import Signature
from pomona.errors import PomonaError
from pomona.runtime_bridge import shutdown
from pomona.runtime_bridge.method import Method
from pomona.runtime_bridge.placement import Placement
from pomona.runtime_bridge.registry import native


class Model:
    """The methods of one .pte, which share their state. Calls from several threads take turns."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        sidecar_dir: str | os.PathLike[str] | None = None,
        compute: str | None = None,
    ) -> None:
        unit = "" if compute is None else Compute.named(compute).value
        self.path = Path(path)
        if not self.path.is_file():
            raise PomonaError(f"{self.path}: {'it is a folder' if self.path.is_dir() else 'there is no such file'}.")
        folder = Path(self.path.parent if sidecar_dir is None else sidecar_dir).absolute()
        load_model = native().Model
        try:
            with shutdown.exit_guard:
                self._native = load_model(self.path, folder, unit)
                if SHARDS in self._native.methods and "forward" not in self._native.methods:
                    self._native = load_model(self._own_shard(folder), folder, unit)
            self._methods = {name: self._method(name) for name in self._native.methods}
        except (PomonaError, UnicodeDecodeError) as error:
            raise PomonaError(f"{self.path}: {error}") from None

    @property
    def methods(self) -> list[str]:
        return list(self._methods)

    @property
    def assets(self) -> list[str]:
        """What Core AI loaded: "portable", or the architecture of a compiled bundle. Empty for MLX."""
        return list(self._native.assets.values())

    @property
    def placements(self) -> list[Placement]:
        """Which `runtime` and `compute` unit Core AI uses for this model. Empty for MLX."""
        return [Placement(is_system, Compute(unit)) for is_system, unit in sorted(self._native.placements)]

    @property
    def listed_sizes(self) -> dict[str, list[int]]:
        """The only values that a symbol of a signature may have, where the file was lowered for some."""
        return self._native.listed_sizes

    @property
    def rank(self) -> int:
        """This process's, among those that run a model with collectives. It is 0 for any other model."""
        return self._native.place[0]

    @property
    def ranks(self) -> int:
        """How many processes run the model together."""
        return self._native.place[1]

    @property
    def native(self) -> Any:
        """The C++ model, for the generation engine."""
        return self._native

    def signature(self, method: str = "forward") -> Signature | None:
        """The method's inputs, outputs and state. None if no partitioner of ours lowered it."""
        return self._find(method).signature

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        return self.run("forward", *inputs, **named)

    def run(self, method: str, /, *inputs: Any, **named: Any) -> Any:
        """Run a method. The result has eager's structure, and its tensors are the caller's to keep."""
        found = self._find(method)
        with shutdown.exit_guard:
            leaves = found.leaves(inputs, named)
            return found.result(self._native.run(method, found.inputs(leaves)), leaves)

    def reset(self) -> None:
        """Restore every mutated buffer, such as a KV cache, to the value that it was exported with."""
        with shutdown.exit_guard:
            self._native.reset()

    def fork(self) -> "Model":
        """Another model on the same weights, with its own copy of the state as it is now."""
        forked = object.__new__(type(self))
        with shutdown.exit_guard:
            vars(forked).update(vars(self), _native=self._native.fork())
        return forked

    def __deepcopy__(self, memo: object) -> "Model":
        return self.fork()

    def __copy__(self) -> "Model":
        return self

    def __reduce__(self) -> NoReturn:
        raise PomonaError(f"A Model cannot be pickled. Send its path, {str(self.path)!r}, and load it there.")

    def __repr__(self) -> str:
        return f"<pomona.Model {str(self.path)!r}: {', '.join(self._methods)}>"

    def _own_shard(self, folder: Path) -> Path:
        names = shards_from_bytes(self._native.run(SHARDS, [])[0].numpy().tobytes())
        name = names[rank := native().join_group(len(names))]
        if not (folder / name).is_file():
            advice = "Copy it beside the .pte, or pass sidecar_dir=."
            raise PomonaError(f'the shard of rank {rank}, "{name}", is not in {folder}. {advice}')
        return folder / name

    def _method(self, name: str) -> Method:
        stored = self._native.signature(name)
        return Method(name, Signature.from_bytes(stored) if stored else None, self._native.input_count(name))

    def _find(self, name: str) -> Method:
        if name not in self._methods:
            raise PomonaError(f"{self.path} has no method {name!r}. It has: {', '.join(self._methods)}.")
        return self._methods[name]


def load(
    path: str | os.PathLike[str], *, sidecar_dir: str | os.PathLike[str] | None = None, compute: str | None = None
) -> Model:
    """Register the backends and load a .pte. Sidecars are looked up in `sidecar_dir`, or else beside the file.

    `compute` is "gpu", "neural-engine" or "cpu", and overrides the unit that a Core AI file asks for.
    A file with collectives joins the group that MLX's environment describes, so every rank has to load it.
    """
    return Model(path, sidecar_dir=sidecar_dir, compute=compute)
