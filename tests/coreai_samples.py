"""Helpers of the Core AI tests, and the model of the stored files. Run this to write those of a new format version."""

import copy
import os
import shlex
import sys
import tempfile
from pathlib import Path

import torch
from coreai.authoring import AIModelAsset
from harness import Function, export, lower
from torch.export import Dim

import pomona
from pomona.compile_specs.coreai_manifest import Manifest
from pomona.compile_specs.coreai_pte import extract_assets
from pomona.compile_specs.envelope import COREAI_PAYLOAD

FORMATS = Path(__file__).with_name("formats")


def manifests(lowered):
    return [Manifest.from_bytes(payload) for payload in lowered.payloads]


def stand_in_xcrun(folder):
    """The variables that put the stand-in on PATH, with its log and an empty cache in `folder`."""
    command = shlex.join([sys.executable, str(Path(__file__).parent / "backends/coreai/stand_in_xcrun.py")])
    (folder / "xcrun").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "xcrun").chmod(0o755)
    (folder / "log").touch()
    return {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "STAND_IN_LOG": str(folder / "log"),
        "STAND_IN_CALLER": str(os.getpid()),
        "POMONA_CACHE_DIR": str(folder / "cache"),
    }


def program_text(lowered):
    """The portable asset, as Core AI prints it."""
    with tempfile.TemporaryDirectory() as folder:
        pomona.save(lowered.program, Path(folder, "model.pte"))
        (path,) = extract_assets(Path(folder, "model.pte"), folder)
        return str(AIModelAsset.load(path).program)


def functions(lowered):
    """The text of each function of the asset that is no composite, by its name."""
    parts = program_text(lowered).partition("{-#")[0].split("coreai.graph ")
    return {part[1 : part.index("(")]: part for part in parts if part.startswith("@")}


def tally(m, ids):
    m.total.add_(m.table[ids + 1].sum(0))
    return m.total * 2, m.table[ids].argmax(-1)


def sample_model():
    """Has weights, state, a dynamic size, an int64 input and output, and both kinds of index check."""
    return Function(tally, table=torch.arange(24.0).reshape(8, 3).sin(), total=torch.tensor([1.0, -2.0, 3.0]))


def lower_sample(**options):
    exported = export(sample_model(), [torch.tensor([1, 2, 3])], [{0: Dim("n", min=1, max=8)}])
    return lower("coreai", exported, **options)


CACHE_LENGTH = 100


def attend(m, x, at):
    m.cache.index_copy_(2, at, x[:, ::2])
    mask = torch.arange(CACHE_LENGTH) <= at[:, None]
    return torch.nn.functional.scaled_dot_product_attention(x, m.cache, m.cache, mask, enable_gqa=True)


def cache_model():
    """Has an extent."""
    return Function(attend, cache=torch.zeros(1, 2, CACHE_LENGTH, 8))


def cache_calls(*positions):
    return [(torch.randn(1, 4, len(at), 8), torch.tensor(at)) for at in positions]


def lower_cache_model(model, **options):
    length = Dim("n", min=1, max=8)
    return lower("coreai", export(model, cache_calls([0, 1, 2])[0], [{2: length}, {0: length}]), **options)


ODD_VALUES = [None, True, 0, 1, -1, 2, 7, 2**31, 2**63 - 1, -(2**63), 0.5, float("nan"), "", "main", "int8", "float32"]
ODD_VALUES += ["../x", "input_0", "state_total", b"x", [], {}, [[]], [0, 0, 2], ["pow", 9, 2**60], ["floordiv", 1, 0]]


def places(node):
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [place for key in keys for place in [(node, key), *places(node[key])]]


def mutate(body, chance):
    """Drops or replaces one or two parts of a payload's body."""
    for _ in range(chance.choice([1, 1, 2])):
        (node, key), (other, other_key) = chance.choices(places(body), k=2)
        if chance.random() < 0.15:
            del node[key]
        else:
            node[key] = copy.deepcopy(other[other_key] if chance.random() < 0.2 else chance.choice(ODD_VALUES))


if __name__ == "__main__":
    stem = FORMATS / f"coreai_v{COREAI_PAYLOAD.version}"
    pomona.save(lower_sample().program, f"{stem}.pte")
    pomona.save(lower_cache_model(cache_model()).program, f"{stem}_cache.pte")
    with pomona.coreai_sidecar_dir(FORMATS):
        pomona.save(lower_sample(uses_sidecar=True, input_enumerations=[{0: [2, 3]}]).program, f"{stem}_sidecar.pte")
