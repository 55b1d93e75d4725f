"""Imported JAX models lower whole to both delegates, reach their fused kernels, and still match XLA."""

import re

import jax
import jax.numpy as jnp
import pytest
from coreai_samples import program_text
from harness import lower, on_both
from jax import lax

import pomona

from .models import MODELS
from .oracle import assert_same, normal, save, slow, to_torch

KERNELS = {"transformer": {"attention", "layer_norm", "rms_norm"}, "convnet": {"layer_norm"}}


def lower_whole(backend, program, function, *inputs):
    lowered = lower(backend, program)
    assert lowered.calls == (1, 0), lowered.refusals
    assert_same(lowered.load()(*map(to_torch, inputs)), jax.jit(function)(*inputs), 1e-4)
    return lowered


def fused_kernels(backend, lowered):
    if backend == "mlx":
        return {name.decode() for name in re.findall(rb"attention|layer_norm|rms_norm", lowered.payloads[0])}
    return set(re.findall(r'composite_declaration<"\w*(attention|layer_norm|rms_norm)"', program_text(lowered)))


@on_both
@pytest.mark.parametrize("form", ["model.mlir", *slow("model.pb", "model.hlo", "model.mlirbc")])
@pytest.mark.parametrize("model", MODELS)
def test_a_model_is_one_delegate_that_matches_xla(tmp_path, model, form, backend):
    function, example, _ = MODELS[model]
    lowered = lower_whole(backend, pomona.import_hlo(save(tmp_path / form, function, example)), function, example)
    assert fused_kernels(backend, lowered) == KERNELS[model]


@on_both
def test_a_scan_lowers_whole(backend):
    def scan(x, weights):
        return lax.scan(lambda h, weight: (jnp.tanh(h @ weight), h.sum()), x, weights)

    inputs = normal(3, 3), normal(4, 3, 3)
    lower_whole(backend, pomona.import_jax(scan, *inputs), scan, *inputs)
