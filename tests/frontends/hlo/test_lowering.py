"""Imported JAX models lower whole to both delegates and still match XLA."""

import jax
import pytest
from executorch.exir import to_edge_transform_and_lower

import pomona

from .models import MODELS
from .oracle import FORMS, assert_same, operators, save, to_torch


@pytest.mark.parametrize("partitioner", ["MLXPartitioner", "CoreAIPartitioner"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model", MODELS)
def test_a_model_is_one_delegate_that_matches_xla(tmp_path, model, form, partitioner):
    function, example, _ = MODELS[model]
    program = pomona.import_hlo(save(tmp_path / form, function, example))
    lowered = to_edge_transform_and_lower(program, partitioner=[getattr(pomona, partitioner)()])
    assert operators(lowered.exported_program()) == ["executorch_call_delegate", "getitem"]
    pomona.save(lowered.to_executorch(), tmp_path / "model.pte")
    assert_same(pomona.load(tmp_path / "model.pte")(to_torch(example)), jax.jit(function)(example), 1e-4)
