"""Lowering to Core AI."""

from pomona.backends.coreai import neural_engine, ops
from pomona.backends.coreai.assets.repack import compile_pte
from pomona.backends.coreai.assets.storage import coreai_sidecar_dir
from pomona.backends.coreai.int64.narrowing import NarrowToCoreAIDtypesPass
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Value
from pomona.backends.coreai.palettes import palettize
from pomona.backends.coreai.partitioner import CoreAIPartitioner
from pomona.backends.coreai.preprocess import PomonaCoreAI
from pomona.backends.coreai.table import TABLE, register_lowering
from pomona.backends.partition.backend import get_default_compile_config, get_default_passes

__all__ = [
    "TABLE",
    "CoreAIPartitioner",
    "Graph",
    "NarrowToCoreAIDtypesPass",
    "PomonaCoreAI",
    "Value",
    "compile_pte",
    "coreai_sidecar_dir",
    "get_default_compile_config",
    "get_default_passes",
    "palettize",
    "register_lowering",
]
