"""Helpers of the Core AI tests, and the model of the stored files. Run this to write those of a new format version."""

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


def fetcher(lowered):
    """Reads the program's named data, as the native module does for an engine."""
    named = lowered.program._named_data
    return lambda key: named.buffers[named.pte_data[key].buffer_index] if key in named.pte_data else None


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


if __name__ == "__main__":
    stem = FORMATS / f"coreai_v{COREAI_PAYLOAD.version}"
    pomona.save(lower_sample().program, f"{stem}.pte")
    pomona.save(lower_cache_model(cache_model()).program, f"{stem}_cache.pte")
    with pomona.coreai_sidecar_dir(FORMATS):
        pomona.save(lower_sample(uses_sidecar=True, input_enumerations=[{0: [2, 3]}]).program, f"{stem}_sidecar.pte")
