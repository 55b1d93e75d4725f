"""Weights are stored once, stay packed, and give the same bytes wherever they are lowered."""

import getpass
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from coreai_samples import manifests, program_text
from executorch.exir import to_edge_transform_and_lower
from harness import Function, Lowered, assert_same, check, export
from torch import nn, randn, tensor
from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

import pomona
from pomona.backends.coreai import get_default_compile_config, get_default_passes, palettize


def tied(dtype=torch.float32):
    embed, head = nn.Embedding(1024, 128), nn.Linear(128, 1024, bias=False)
    embed.weight = head.weight
    return nn.Sequential(embed, head).to(dtype)


def test_methods_are_functions_of_one_asset_with_the_weights_once():
    model = tied()
    inputs = {"forward": tensor([1, 2, 3]), "decode one": tensor([7])}
    edge = to_edge_transform_and_lower(
        {name: export(model, [ids]) for name, ids in inputs.items()},
        transform_passes=get_default_passes(),
        partitioner=[pomona.CoreAIPartitioner()],
        compile_config=get_default_compile_config(),
    )
    lowered = Lowered(edge.to_executorch(), [])
    assert len({manifest.assets[0].name for manifest in manifests(lowered)}) == 1
    assert sorted(re.findall(r"graph @(\w+)", program_text(lowered))) == ["decode_one", "main"]
    assert len(lowered.program.buffer) < 1.05 * model[0].weight.nbytes
    loaded = lowered.load()
    assert loaded.assets == ["portable"]
    for name, ids in inputs.items():
        assert_same(loaded.run(name, ids), model(ids))


@pytest.mark.parametrize(
    ("weights", "mapping", "dtype", "bits"),
    [
        (torch.int4, MappingType.SYMMETRIC, torch.float32, 5),
        (torch.int4, MappingType.ASYMMETRIC, torch.float16, 4.625),
        (torch.int8, MappingType.ASYMMETRIC, torch.float32, 9.25),
    ],
)
def test_torchao_weights_stay_packed(weights, mapping, dtype, bits):
    model = nn.Sequential(nn.Embedding(1024, 128), nn.Linear(128, 1024, bias=False)).to(dtype)
    config = IntxWeightOnlyConfig(weights, PerGroup(32), mapping)
    quantize_(model, config, lambda layer, name: isinstance(layer, nn.Linear | nn.Embedding))
    lowered = check("coreai", model, [tensor([5, 1000])])
    assert program_text(lowered).count("coreai.blockwise_shift_scale") == 2
    assert len(lowered.program.buffer) < 1.05 * 2 * 1024 * 128 * bits / 8


@pytest.mark.parametrize(
    ("form", "dtype", "compute"),
    [
        (torch.int4, torch.float16, "gpu"),
        (torch.int8, torch.float32, "cpu"),
        (8, torch.float32, "gpu"),
        (4, torch.float16, "neural-engine"),
    ],
)
def test_an_embedding_decompresses_only_the_rows_that_it_reads(form, dtype, compute):
    model = nn.Sequential(nn.Embedding(208, 64)).to(dtype)
    if isinstance(form, int):
        palettize(model, form)
    else:
        quantize_(model, IntxWeightOnlyConfig(form, PerGroup(32), MappingType.ASYMMETRIC), lambda _, name: name == "0")
    calls, length = [[tensor([[5, 207, 16], [0, 5, 99]])], [tensor([[31], [32]])]], torch.export.Dim("n", max=8)
    text = program_text(check("coreai", model, *calls, dynamic=[{1: length}], compute=compute))
    assert not re.search(r"tensor<208x64(x1x1)?xf", text)


@pytest.mark.parametrize(("bits", "dtype"), [(4, torch.float16), (6, torch.float32)])
def test_palettes_stay_packed_and_close_to_the_weights(bits, dtype):
    model = tied(dtype)
    dense = model[0].weight.detach().clone()
    assert palettize(model, bits, group_size=256) == ["0.weight", "1.weight"]
    assert (model[1].weight - dense).abs().max() < 1.2 * dense.abs().max() / 2**bits
    lowered = check("coreai", model, [tensor([5, 1000])])
    assert re.search(rf"lut_to_dense .*xui{bits}>, tensor<4x1x{2**bits}x1xf16>", program_text(lowered))
    assert len(lowered.program.buffer) < 1.1 * dense.numel() * bits / 8


@pytest.mark.parametrize(
    ("model", "transposes"),
    [
        (lambda m, x: nn.functional.linear(nn.functional.linear(x, m.square), m.square), 0),
        (lambda m, x: x[0, :32] * m.cube.permute(1, 2, 0), 0),
        (lambda m, x: torch.cond(x.sum() > 0, lambda y: y @ m.square.T, lambda y: -y @ m.square.T, (x,)), 0),
        (lambda m, x: nn.functional.linear(x, m.square) @ m.square, 1),
        (lambda m, x: x[0, :32] * m.cube.permute(1, 2, 0) + m.cube.permute(2, 0, 1), 2),
    ],
)
def test_a_weight_is_stored_once_and_transposed_if_nothing_reads_it_otherwise(model, transposes):
    x = randn(2, 256)
    lowered = check("coreai", Function(model, square=randn(256, 256) / 16, cube=randn(32, 32, 32)), [x], [-x])
    text = program_text(lowered)
    assert (text.count("coreai.transpose"), len(set(re.findall(r"dense_resource<\w+", text)))) == (transposes, 1)


def test_a_weight_that_the_model_widens_is_stored_narrow():
    codes = torch.randint(-9, 9, (128, 1024), dtype=torch.int8)
    lowered = check("coreai", Function(lambda m, x: x @ (m.codes.float() * 0.01), codes=codes), [randn(2, 128)])
    assert len(lowered.program.buffer) < 1.05 * codes.nbytes


def test_constants_that_the_compiler_folds_keep_their_values_under_stable_names():
    def model(m, x):
        return x + m.weight.half() * 2, torch.where(m.shown, x, 0), torch.where(torch.arange(999) > m.weight, x, 1)

    lowered = check("coreai", Function(model, weight=randn(999) * 500, shown=randn(999) > 0), [randn(999).half()])
    assert set(re.findall(r"dense_resource<([a-z]+)_", program_text(lowered))) == {"weight"}


def test_a_model_that_cannot_be_palettized_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight.data[0, 0] = 1e6
    for options, message in [
        ({}, "1.weight has values"),
        ({"bits": 5}, "not 5"),
        ({"min_elements": 10**6}, "no linear"),
    ]:
        with pytest.raises(pomona.PomonaError, match=message):
            palettize(model, **options)
    assert list(model.state_dict()) == ["0.weight", "0.bias", "1.weight", "1.bias"]


def test_apples_other_compression_operators():
    apple = torch.ops.coreai

    def model(m, x):
        blocks = apple.constexpr_blockwise_shift_scale(m.codes, m.scale, m.zero)
        rounded = apple.dequantize(apple.quantize(x, m.step, torch.int8), m.step)
        return rounded @ (blocks + apple.sparse_to_dense(m.values, m.mask))

    codes, mask = torch.randint(-8, 8, (4, 8), dtype=torch.int8), (torch.arange(32) % 3 == 0).reshape(4, 8)
    parts = {"scale": randn(4, 2), "zero": codes[:, :2].clone(), "step": tensor(0.1), "values": randn(11)}
    check("coreai", Function(model, codes=codes, mask=mask.to(torch.uint8), **parts), [randn(2, 4)])


LOWER = """
import torch, pomona
from executorch.exir import to_edge_transform_and_lower
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Embedding(50, 32), torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True))
shapes = [{1: torch.export.Dim("n", min=2, max=9)}]
exported = torch.export.export(net.eval(), (torch.zeros(1, 4).long(),), dynamic_shapes=shapes)
pomona.save(to_edge_transform_and_lower(exported, partitioner=[pomona.CoreAIPartitioner()]).to_executorch(), "m.pte")
"""


@pytest.mark.slow
def test_two_processes_in_two_folders_give_the_same_private_bytes(tmp_path):
    results = []
    for seed in "12":
        (tmp_path / seed).mkdir()
        (tmp_path / seed / "lower.py").write_text(LOWER)
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "lower.py"], cwd=tmp_path / seed, env=environment, check=True)
        results.append((tmp_path / seed / "m.pte").read_bytes())
    assert results[0] == results[1]
    for private in (tmp_path.name, sys.prefix, Path(pomona.__file__).parent, ".py", "creationDate", getpass.getuser()):
        assert str(private).encode() not in results[0]
