"""Compile a portable asset ahead of time, for what its partitions are shaped for."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pomona.compile_specs.coreai_manifest import Asset, Manifest
from pomona.compile_specs.options import AOTCompileConfig, Compute, ComputeUnit
from pomona.runtime_bridge.coreai.compiler import compile_cached, find_xcrun

__all__ = ["bundles", "find_xcrun"]

logger = logging.getLogger("pomona")


@contextmanager
def bundles(
    portable: Path, asset: Asset, config: AOTCompileConfig, users: Sequence[Manifest]
) -> Iterator[dict[Path, Asset]]:
    """The compiled bundles of the asset at `portable`, which `users` share. They last until the block ends."""
    config = config.for_model(Compute(users[0].compute), any(each.is_dynamic for each in users))
    _held, found = compile_cached(portable, asset.name, config, users[0].min_deployment_version)
    gpu_only = [each.kind for each in found.values() if not each.neural_engine_regions]
    if gpu_only and config.preferred_compute == ComputeUnit.NEURAL_ENGINE:
        logger.warning(
            "The Neural Engine was asked for, but the compiler made no region for it in %s, so the model will run on "
            "the GPU there. The Neural Engine needs static shapes, float16 and a rank of at most 5.",
            ", ".join(gpu_only),
        )
    yield found
