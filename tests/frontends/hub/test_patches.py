"""What each patch relies on in transformers. A failure here means that the patch has to change, or can go."""

import importlib
import inspect

import pytest
import torch
import transformers
from torch.export import Dim
from transformers.models.depth_anything import modeling_depth_anything
from transformers.models.dinov2.modeling_dinov2 import Dinov2Embeddings

from pomona.frontends.hub import patches
from pomona.frontends.hub.language import recurrences

USERS = {
    "causal_conv1d_forward": "qwen3_next",
    "torch_chunk_gated_delta_rule": "qwen3_next",
    "chunk_kimi_delta_attention": "kimi_linear",
    "mamba_scan_forward": "mamba",
    "mamba2_scan_forward": "mamba2",
}


@pytest.mark.parametrize("name", recurrences._OURS)
def test_transformers_still_calls_each_kernel_by_its_name(name):
    source = importlib.import_module(f"transformers.models.{USERS[name]}.modeling_{USERS[name]}")
    layers = [each for each in vars(source).values() if inspect.isclass(each) and each.__module__ == source.__name__]
    assert callable(vars(source)[name]) and any(f"{name}(" in inspect.getsource(each) for each in layers)


def test_a_model_still_fixes_a_size_with_int():
    config = transformers.DepthAnythingConfig(fusion_hidden_size=4, head_hidden_size=2, patch_size=2)
    head = modeling_depth_anything.DepthAnythingDepthEstimationHead(config)

    class Depth(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = head

        def forward(self, x):
            return self.head([x], x.shape[2], x.shape[3])

    def height():
        program = torch.export.export(Depth(), (torch.ones(1, 4, 5, 6),), dynamic_shapes=({2: Dim.AUTO},))
        return str(program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[2])

    with patches.symbolic_ints(head):
        assert height() != "5"
    assert height() == "5" and "int" not in vars(modeling_depth_anything)


def test_a_vision_transformer_still_skips_interpolation_unless_it_is_traced():
    embeddings = Dinov2Embeddings(transformers.Dinov2Config(hidden_size=12, image_size=8, patch_size=4))
    arguments = torch.zeros(1, 5, 12), 8, 8
    assert embeddings.interpolate_pos_encoding(*arguments) is embeddings.position_embeddings
    patches.always_interpolate(embeddings)
    interpolated = embeddings.interpolate_pos_encoding(*arguments)
    assert interpolated is not embeddings.position_embeddings and not torch.jit.is_tracing()
    torch.testing.assert_close(interpolated, embeddings.position_embeddings)
