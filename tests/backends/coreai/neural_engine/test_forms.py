"""The Neural Engine's forms of the operators equal eager."""

import functools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from coreai_samples import manifests, program_text
from harness import Function, check, export
from torch import nn, randn
from torch.export import Dim

import pomona
from pomona.backends.coreai import palettize

NEURAL = {"compute": "neural-engine"}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])


def step(x, chance):
    dim = chance.randrange(x.ndim)
    size = x.shape[dim]
    steps = [
        lambda: x.permute(chance.sample(range(x.ndim), x.ndim)),
        lambda: x.transpose(dim, -1) * torch.arange(size),
        lambda: x.unflatten(dim, (2, -1)) if size % 2 == 0 else x.unsqueeze(dim),
        lambda: x.flatten(max(dim - 1, 0), dim),
        lambda: torch.cat([x.narrow(dim, size // 2, (size + 1) // 2), x.relu()], dim),
        lambda: x.split(2, dim)[-1] + x.amax(dim, keepdim=True),
    ]
    return chance.choice(steps)()


def rearranged(x, seed):
    """A random chain of what works beneath a transpose."""
    return functools.reduce(step, [random.Random(seed)] * 8, x)


def test_views_slices_and_arithmetic_work_beneath_a_transpose():
    check("coreai", lambda x: [rearranged(x.mT, seed) for seed in range(10)], [randn(2, 1, 6, 4)], **NEURAL)


def test_a_permutation_of_many_axes_keeps_to_rank_5():
    def windows(x):
        return x.view(2, 2, 3, 2, 3, 4).permute(0, 1, 3, 5, 2, 4).reshape(8, 36) * 2

    assert not re.search(r"tensor<(\d+x){6}", program_text(check("coreai", windows, [randn(2, 6, 6, 4)], **NEURAL)))


@dtypes
def test_norms_and_pooling_survive_large_and_tiny_values(dtype):
    def model(m, x):
        pooled = F.avg_pool2d(x[None], 3, 2, 1), F.adaptive_avg_pool2d(x[None], (2, 2))
        return m.layer(x), m.rms(x), F.layer_norm(x, [16], eps=1e-12), *pooled

    parts = {"layer": nn.LayerNorm(16).to(dtype), "rms": nn.RMSNorm(16, eps=1e-6).to(dtype)}
    calls = [
        [(x.clamp(-6e4, 6e4)).to(dtype)]
        for x in (randn(2, 4, 16) * n + m for n, m in ((1, 0), (9e3, 2e4), (1e-2, 0), (1, 90), (0, 0)))
    ]
    check("coreai", Function(model, **parts), *calls, **NEURAL)


@dtypes
def test_attention_takes_every_kind_of_mask(dtype):
    def model(q, k, v, shown):
        attend, lowest = F.scaled_dot_product_attention, torch.finfo(dtype).min
        added = [torch.where(shown, 0, fill).to(dtype) for fill in (-torch.inf, lowest)]
        masked = [attend(q, k, v, mask, enable_gqa=True) for mask in (shown, shown[0, 0], *added)]
        return *masked, attend(q[0, :2], k[0], v[0], is_causal=True), attend(q[:, :2], k, v, scale=0.1)

    shown = torch.rand(2, 4, 3, 5) > 0.4
    shown[0, 0, 1] = False
    inputs = [randn(shape).to(dtype) for shape in ((2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6))]
    check("coreai", model, [*inputs, shown], **NEURAL)


@pytest.mark.parametrize("bits", [4, 16])
def test_a_tied_weight_is_stored_once_and_a_convolution_reads_its_palette_directly(bits):
    model = nn.Sequential(nn.Embedding(512, 256), nn.Linear(256, 512, bias=False)).half()
    model[1].weight = model[0].weight
    if bits == 4:
        palettize(model, group_size=None)
    options = {"dynamic": [{0: Dim("n", min=1, max=8)}], "input_enumerations": [{0: [1, 3]}]}
    lowered = check("coreai", model, [torch.tensor([1, 2, 3])], [torch.tensor([9])], **NEURAL, **options)
    assert manifests(lowered)[0].assets[0].size < 1.25 * 512 * 256 * bits / 8
    if bits == 4:
        assert re.search(r"(%\w+) = coreai.lut_to_dense(.*\n)+?.*conv2d %\w+, \1,", program_text(lowered))


def test_explain_says_what_keeps_a_model_off_the_neural_engine():
    def reasons(function, x, dynamic=None, **options):
        found = pomona.explain(export(function, [x], dynamic), pomona.CoreAIPartitioner(**NEURAL | options))
        return {each.operator.split(".")[1]: each.reason for each in found.off_neural_engine}

    x, batch = randn(2, 4).half(), [{0: Dim("n", max=8)}]
    assert reasons(torch.relu, x) == reasons(torch.relu, x, batch, input_enumerations=[{0: [2, 4]}]) == {}
    assert reasons(torch.relu, x.float(), compute="gpu") == {}
    assert "static shapes" in reasons(torch.relu, x, batch)["relu"]
    assert "float32" in reasons(lambda x: x.float().tanh().half(), x)["tanh"]
    assert "rank" in reasons(lambda x: x.view(2, 1, 1, 1, 2, 2).tanh(), x)["tanh"]
    assert "gathers" in reasons(lambda x: x.tanh()[:, torch.tensor([2, 0, 2])], x)["index"]
    assert "sorts" in reasons(lambda x: x.sort()[0], x)["sort"]
