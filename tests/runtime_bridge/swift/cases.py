"""Write the files that the Swift tests run, with eager's results and Python's errors for their calls."""

import base64
import copy
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import mlx_samples
import torch
import transformers
from coreai_samples import FORMATS, cache_calls, cache_model, lower_sample, sample_model, stand_in_xcrun
from executorch.exir import to_edge_transform_and_lower
from harness import export, lower, partitioner
from torch import nn, tensor
from torch.export import Dim

import pomona
from pomona.backends.coreai import compile_pte
from pomona.frontends.hub import import_pretrained

RESET = object()


class Bad(tuple):
    """Inputs that have to be refused."""


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.heads, self.norm = nn.Embedding(20, 8), nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(self, ids, mask):
        x = self.table(ids)
        attended = nn.functional.scaled_dot_product_attention(*self.heads(x)[:, None].chunk(3, -1), mask[:, None, None])
        hidden = self.norm(x + attended[:, 0])
        return {"hidden": hidden, "pooled": hidden.mean(1)}


class Mixed(nn.Module):
    """Has an operator to leave outside, an input that it changes, a constant, and an image that is channels-last."""

    def forward(self, image, total, factor):
        return (image * factor).tanh().sum((0, 2, 3)) + total.add_(1)


class Flips(nn.Module):
    def forward(self, a, b, c, d, e, f, g):
        return tuple(each.flip(1) for each in (a, b, c, d, e, f, g))


def saved(value):
    if not isinstance(value, torch.Tensor):
        return {"number": value}
    data = base64.b64encode(value.detach().flatten().view(torch.uint8).numpy().tobytes()).decode()
    return {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape), "bytes": data}


def named(result):
    if isinstance(result, dict):
        return result
    return {str(place): each for place, each in enumerate(result if isinstance(result, tuple) else [result])}


def recorded(path, model, *calls):
    """`model` is the eager one."""
    loaded, eager, steps, resets = pomona.load(path), copy.deepcopy(model), [], False
    names = [slot.name for slot in loaded.signature().inputs]
    for inputs in calls:
        if inputs is RESET:
            loaded.reset()
            eager, resets = copy.deepcopy(model), True
            continue
        step = {
            "resets": resets,
            "inputs": dict(zip(names, map(saved, inputs), strict=True)),
            "outputs": {},
            "changed": {},
        }
        if isinstance(inputs, Bad):
            try:
                loaded(*inputs)
                raise AssertionError(f"{path} takes {inputs}")
            except pomona.PomonaError as error:
                step["error"] = str(error)
        else:
            loaded(*copy.deepcopy(inputs))  # Its errors depend on its state.
            inputs = copy.deepcopy(inputs)
            step["outputs"] = {name: saved(each) for name, each in named(eager(*inputs)).items()}
            step["changed"] = {names[index]: saved(inputs[index]) for index in loaded.signature().mutated_inputs}
        steps.append(step)
        resets = False
    return {"file": path, "assets": loaded.assets, "calls": steps}


def stored_as(path, lowered, whole=True):
    assert (lowered.calls == (1, 0)) == whole and lowered.calls[0]
    pomona.save(lowered.program, path)
    return path


def encoder(folder, backend):
    def inputs(length):
        return torch.randint(20, (2, length)), torch.arange(length) < tensor([[length], [2]])

    model, length, (ids, mask) = Encoder(), Dim("length", min=2, max=16), inputs(4)
    lowered = lower(backend, export(model, (ids, mask), [{1: length}, {1: length}]))
    bad = map(Bad, [(ids.int(), mask), (ids, mask[:, :3]), inputs(17), (ids + 20, mask), (ids, 1)])
    return recorded(
        stored_as(folder / f"encoder_{backend}.pte", lowered), model, inputs(4), *bad, inputs(16), inputs(2)
    )


def mixed(folder, backend):
    image, total = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(3)
    lowered = lower(backend, export(Mixed(), (image, total, 2)), exclude=["aten.tanh.default"])
    path = stored_as(folder / f"mixed_{backend}.pte", lowered, whole=False)
    return recorded(path, Mixed(), (image, total, 2), Bad((image, total, 3)))


def dtypes(folder, backend, has_bfloat16):
    kinds = [torch.float16, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
    kinds.append(torch.bfloat16 if has_bfloat16 else torch.float32)
    inputs = tuple(torch.randint(4, (2, 3)).to(kind) for kind in kinds)
    path = stored_as(folder / f"dtypes_{backend}.pte", lower(backend, export(Flips(), inputs)))
    return recorded(path, Flips(), inputs)


class Rereading:
    """The model in transformers, which is given the whole text each time."""

    def __init__(self, model):
        self.model, self.text = model, []

    def __call__(self, ids, positions):
        self.text[positions[0] :] = ids[0].tolist()
        return self.model(tensor([self.text])).logits[:, -1:]


def language(folder, backends):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=50, max_position_embeddings=128, initializer_range=0.5)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder / "llama")
    imported = import_pretrained(folder / "llama")
    spans = [(0, 8), (8, 9), (9, 73), (73, 74), (0, 8), (8, 9)]
    calls = [(torch.randint(50, (1, stop - start)), torch.arange(start, stop)) for start, stop in spans]
    forms = {backend: partitioner(backend) for backend in backends}
    if "coreai" in backends:
        listed = [{1: [1, 8, 64]}, {0: [1, 8, 64]}]
        forms["coreai_phone"] = partitioner("coreai", compute="neural-engine", input_enumerations=listed)
    for name, form in forms.items():
        edge = to_edge_transform_and_lower(
            imported.program, partitioner=[form], constant_methods=imported.constant_methods
        )
        pomona.save(edge.to_executorch(), path := folder / f"language_{name}.pte")
        beyond = Bad((tensor([[50]]), tensor([74])))
        yield recorded(path, Rereading(model), *calls[:4], beyond, RESET, *calls[4:])


TALLIES = [(tensor([4, 0]),), (tensor([4, 0]),), Bad([tensor([0, 7])]), (tensor([1, 6, -2]),), RESET, (tensor([2, 2]),)]


def enumerated(folder):
    path = stored_as(folder / "enumerated.pte", lower_sample(input_enumerations=[{0: [2, 3]}]))
    return recorded(path, sample_model(), *TALLIES, Bad([tensor([1, 1, 1, 1])]))


def bundles(folder):
    with tempfile.TemporaryDirectory() as tools, patch.dict(os.environ, stand_in_xcrun(Path(tools))):
        for name, architectures, kind in (("own", None, "h13g"), ("other", ["h16c"], "portable")):
            path = folder / f"bundle_{name}.pte"
            compile_pte(FORMATS / "coreai_v3.pte", pomona.AOTCompileConfig(architectures=architectures), path)
            yield recorded(path, sample_model(), *TALLIES) | {"assets": [kind]}


def formats(folder, backends):
    """A stored language model has no eager reference. test_package.py holds its tokens to Python's."""
    shutil.copytree(FORMATS, folder / "formats")
    for path in sorted(folder.glob("formats/*.pte")):
        if path.name.partition("_")[0] not in backends or path.stem.endswith("language"):
            continue
        if path.stem == "mlx_v2":
            yield recorded(path, mlx_samples.steps_of_version_2, mlx_samples.CALL_OF_VERSION_2)
        elif path.stem == "mlx_v3":
            yield recorded(path, mlx_samples.growing_state(), *mlx_samples.CALLS_OF_VERSION_3)
        elif path.name.startswith("mlx"):
            yield recorded(path, mlx_samples.every_kind_of_step(), *mlx_samples.CALLS)
        elif path.stem.endswith("cache"):
            yield recorded(path, cache_model(), *cache_calls([0, 1], [40], [2], [70, 3]))
        else:
            yield recorded(path, sample_model(), *TALLIES)


def write(folder, backends, has_bfloat16):
    torch.manual_seed(0)
    cases = [make(folder, backend) for make in (encoder, mixed) for backend in backends]
    cases += [dtypes(folder, backend, has_bfloat16) for backend in backends]
    cases += [*language(folder, backends), *formats(folder, backends)]
    if "coreai" in backends:
        cases.append(enumerated(folder))
    if sys.platform == "linux":  # Apple's framework would not load the stand-in's.
        cases += bundles(folder)
    (folder / "cases.json").write_text(json.dumps(cases, default=lambda path: path.relative_to(folder).as_posix()))
