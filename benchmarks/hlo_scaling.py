"""Times the import of a transformer and of one ten times as long, in each form, with the memory that it takes."""

import argparse
import ctypes
import gc
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

import pomona

FORMS = ("pb", "hlo", "mlir", "mlirbc")
WIDTH = 64


def write_forms(folder: Path, layers: int) -> None:
    import jax
    import numpy as np
    from jaxlib import _hlo

    def model(x: Any) -> Any:
        random = np.random.default_rng(0)
        for _ in range(layers):
            weights = random.standard_normal((4, WIDTH, WIDTH), np.float32)
            q, k, v = ((jax.nn.standardize(x) @ weight).reshape(1, 16, 4, -1) for weight in weights[:3])
            x += jax.nn.gelu(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights[3])
        return x

    lowered = jax.jit(model).lower(np.zeros((1, 16, WIDTH), np.float32))
    computation, options, bytecode = lowered.compiler_ir("hlo"), _hlo.HloPrintOptions(), io.BytesIO()
    options.print_large_constants = True
    lowered.compiler_ir().operation.write_bytecode(bytecode)
    (folder / f"{layers}.pb").write_bytes(computation.as_serialized_hlo_module_proto())
    (folder / f"{layers}.hlo").write_text(computation.as_hlo_module().to_string(options))
    (folder / f"{layers}.mlir").write_text(lowered.as_text(debug_info=True))
    (folder / f"{layers}.mlirbc").write_bytes(bytecode.getvalue())


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(warm_up: Path, path: Path) -> tuple[float, float]:
    """CPU seconds, with the parser's child process, and how far this process's memory rises."""

    def seconds() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    pomona.import_hlo(warm_up)
    gc.collect()
    if sys.platform == "linux":  # Or the shorter model would fit, half unseen, into what the warm-up has freed.
        ctypes.CDLL(None).malloc_trim(0)
    start, memory = seconds(), psutil.Process().memory_info().rss / 2**20
    pomona.import_hlo(path)
    return seconds() - start, peak_megabytes() - memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=40, help="of the shorter model")
    short = parser.parse_args().layers
    # A fresh process for each job, because a peak of memory never goes down.
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as name, pool:
        folder = Path(name)
        for layers in (1, short, 10 * short):
            pool.submit(write_forms, folder, layers).result()
        print(f"{'form':8}{short:>12} layers{10 * short:>12} layers{'time':>8}{'memory':>8}")
        for form in FORMS:
            paths = [folder / f"{layers}.{form}" for layers in (short, 10 * short)]
            (t1, m1), (t2, m2) = (pool.submit(measure, folder / f"1.{form}", path).result() for path in paths)
            print(f"{form:8}{t1:9.2f} s{m1:5.0f} MB{t2:9.2f} s{m2:5.0f} MB{t2 / t1:7.1f}x{m2 / m1:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
