"""Try one of the faults that people report of Core AI on devices, and print what happens here.

Each has its own process, since some may hang or abort. Off macOS 27 they run on coreai-core's CPU runtime, which shows
only that the probe works.
"""

import functools
import os
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import measuring
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, export
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import pomona
from pomona.backends.coreai import register_lowering
from pomona.backends.coreai.ops.attention import rotated
from pomona.compile_specs.coreai_pte import extract_assets
from pomona.runtime_bridge.coreai import driver, reshapes

WIDTH = 512
PROBES: dict[str, Callable[[], str]] = {}


def probe(function: Callable[[], str]) -> Callable[[], str]:
    PROBES[function.__name__.replace("_", "-")] = function
    return function


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def saved(program: ExportedProgram | dict[str, ExportedProgram], **options: Any) -> Path:
    pomona.save(pomona.lower(program, pomona.CoreAIPartitioner(**options)), path := measuring.new_path())
    return path


def rows(count: int, width: int = WIDTH) -> Tensor:
    return torch.randn(count, width).half()


def any_length(model: nn.Module, width: int = WIDTH) -> ExportedProgram:
    return export(model, (rows(2, width),), dynamic_shapes=[{0: Dim("length", min=1, max=256)}])


def milliseconds(call: Callable[..., object], *inputs: Tensor) -> float:
    return 1e3 * timeit.timeit(functools.partial(call, *inputs), number=1)


def warm_milliseconds(call: Callable[..., object], *inputs: Tensor) -> float:
    return 1e3 * measuring.interleaved(functools.partial(call, *inputs), rounds=10)[0]


def megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def error_of(got: Tensor, want: Tensor) -> str:
    error = float((got.float() - want.float()).norm() / want.float().norm())
    return f"{'right' if error < 0.02 else 'WRONG'} (relative error {error:.1e})"


def in_int4(model: nn.Module) -> nn.Module:
    quantize_(
        model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)), lambda x, _: isinstance(x, nn.Linear | nn.Embedding)
    )
    return model


@probe
def new_shapes() -> str:
    """Each new input shape is specialized again, unless the model was compiled for frequent reshapes."""
    found = []
    for switch, name in (("0", "portable"), ("1", "compiled on load where Xcode can")):
        os.environ[reshapes.SWITCH] = switch
        model = pomona.load(saved(any_length(nn.Linear(WIDTH, WIDTH).half())))
        model(rows(1))
        first, again = (max(milliseconds(model, rows(count)) for count in (3, 5, 7)) for _ in range(2))
        found.append(f"{name}, {first:.1f} ms for a new shape and {again:.1f} ms for a known one")
    return "; ".join(found)


@probe
def alternating_lengths() -> str:
    """A process that alternates between four or more lengths grows with each call, and with two it does not."""
    model, found = pomona.load(saved(any_length(nn.Linear(WIDTH, WIDTH).half()))), []
    for lengths in ((1, 64), (1, 8, 64), (1, 4, 16, 64, 256)):
        sizes = []
        for _ in range(2):  # The first half warms up.
            for count in lengths * (60 // len(lengths)):
                model(rows(count))
            sizes.append(megabytes())
        found.append(f"{sizes[1] - sizes[0]:.1f} MB with {len(lengths)} lengths")
    return f"60 calls add {', '.join(found)}"


@probe
def weight_copies() -> str:
    """Each function holds its own float16 copy of the quantized weights."""
    layer = in_int4(nn.Sequential(nn.Linear(4096, 4096, bias=False)).half())
    methods = {"forward": any_length(layer, 4096), "second": any_length(nn.Sequential(layer, nn.ReLU()), 4096)}
    model, sizes = pomona.load(saved(methods)), [megabytes()]
    for name in methods:
        model.run(name, rows(1, 4096))
        sizes.append(megabytes())
    added = f"the first function adds {sizes[1] - sizes[0]:.0f} MB and the second {sizes[2] - sizes[1]:.0f} MB"
    return f"{added}, for 9 MB of int4 weights that are 34 MB in float16"


class CachedAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cache = nn.Buffer(torch.randn(1, 2, 4096, 64).half())

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        self.cache.index_copy_(2, positions, x)
        return F.scaled_dot_product_attention(x, self.cache, self.cache, torch.arange(4096) <= positions[:, None])


@probe
def long_cache() -> str:
    """A dynamic KV cache is wrong from 2,048 entries on. The report is of iOS."""
    eager, length = CachedAttention(), Dim("length", min=1, max=64)
    example = torch.randn(1, 2, 2, 64).half(), torch.arange(2)
    model, found = pomona.load(saved(export(eager, example, dynamic_shapes=[{2: length}, {0: length}]))), []
    for position in (1000, 2047, 2048, 4000):
        inputs = torch.randn(1, 2, 1, 64).half(), torch.tensor([position])
        found.append(f"at {position} {error_of(model(*inputs), eager(*inputs))}")
    return ", ".join(found)


@probe
def neural_argmax() -> str:
    """argmax and topk are wrong on the Neural Engine."""
    x = torch.stack([torch.randperm(2048) for _ in range(8)]).half()
    eager = Function(lambda x: (x.relu().argmax(-1), x.relu().topk(5).indices))
    results = zip(
        ("argmax", "topk"), pomona.load(saved(export(eager, (x,)), compute="neural-engine"))(x), eager(x), strict=True
    )
    return ", ".join(f"{name} is {'right' if torch.equal(got, want) else 'WRONG'}" for name, got, want in results)


@torch.library.custom_op("faults::rope", mutates_args=())
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


rope.register_fake(lambda x, cos, sin: torch.empty_like(x))


@register_lowering(torch.ops.faults.rope.default)
def whole_composite(g: Any, x: Any, cos: Any, sin: Any) -> Any:
    """The form that pomona avoids: the composite gets also the features that it does not rotate."""
    half = cos.shape[-1]
    attributes = {"scale": 1.0, "base": 1e4, "dims": 2 * half, "interleaved": False}
    inputs = {"input": x, "cos": cos, "sin": sin}
    return g.composite("rope", inputs, attributes, lambda *given: g.retype(rotated(g, *given, -1, half), x.shape))


@probe
def partial_rope() -> str:
    """A RoPE composite that rotates only part of a head falls back to the CPU."""
    inputs = torch.randn(1, 32, 64, 128).half(), *torch.randn(2, 1, 1, 64, 16).half()
    forms = {
        "the whole head": rope,
        "the rotated slice": lambda x, cos, sin: torch.cat([rope(x[..., :32], cos, sin), x[..., 32:]], -1),
    }
    found = []
    for name, form in forms.items():
        model = pomona.load(saved(export(Function(form), inputs)))
        found.append(
            f"on {name}, {warm_milliseconds(model, *inputs):.2f} ms and {error_of(model(*inputs), rope(*inputs))}"
        )
    return "; ".join(found)


@probe
def int4_embedding() -> str:
    """pomona gathers 4-bit rows before it dequantizes them, which no device has confirmed."""
    eager, ids = in_int4(nn.Sequential(nn.Embedding(32768, WIDTH)).half()), torch.tensor([[5, 32767, 901]])
    model = pomona.load(saved(export(eager, (ids,))))
    return f"{error_of(model(ids), eager(ids))}, in {warm_milliseconds(model, ids):.2f} ms"


def outcome_of_load(path: Path, compute: str) -> str:
    """Straight to Apple's runtime, past pomona's remedies."""
    try:
        driver.Function(driver.Model(path, compute, path.suffix == ".aimodelc", False), "main")
    except Exception as error:  # Core AI has no error type of its own.
        return f"fails ({' '.join(str(error).split())[:100]})"
    return "loads"


@probe
def linked_path() -> str:
    """A path through a symbolic link fails."""
    with tempfile.TemporaryDirectory() as folder:
        (asset,) = extract_assets(
            saved(any_length(nn.Linear(WIDTH, 8).half())), real := Path(folder).resolve() / "real"
        )
        real.with_name("link").symlink_to(real)
        linked = outcome_of_load(real.with_name("link") / asset.name, "gpu")
        return f"the linked path {linked}, and the real one {outcome_of_load(asset, 'gpu')}"


@probe
def bundle_options() -> str:
    """A compiled bundle loads only with default options."""
    if not driver.is_system():
        return "skipped, because bundles need macOS 27"
    config = pomona.AOTCompileConfig(preferred_compute="gpu", keep_portable=False)
    path = saved(any_length(nn.Linear(WIDTH, 8).half()), aot_compile_config=config)
    (architecture,) = pomona.load(path).assets
    (bundle,) = (each for each in extract_assets(path, path.parent.resolve()) if f".{architecture}." in each.name)
    outcomes = (f"with {compute} options it {outcome_of_load(bundle, compute)}" for compute in ("gpu", "default"))
    return f"for {architecture}, {', and '.join(outcomes)}"


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for chosen in sys.argv[1:] or PROBES:
        print(f"{chosen}: {PROBES[chosen].__doc__}\n  Here: {PROBES[chosen]()}.")
