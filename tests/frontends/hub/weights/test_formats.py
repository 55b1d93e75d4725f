import numpy as np
import pytest
import torch
import transformers
from harness import BACKENDS, assert_same, lower
from safetensors.torch import load_file
from small_families import small_model

from pomona import PomonaError
from pomona.compile_specs.packed import DEQUANTIZE
from pomona.frontends.hub import export_pretrained, import_pretrained
from pomona.frontends.quantization.packed_tensor import PackedTensor

from .checkpoints import (
    IDS,
    assert_gives,
    edit_config,
    edit_tensors,
    for_mlx_lm,
    in_mxfp4,
    llama,
    loaded,
    logits_in_mlx,
    mlx_lm,
)

KIND = transformers.LlamaForCausalLM


def words(codes, bits):
    """Each row as a stream of bits in int32."""
    stream = np.unpackbits(codes.to(torch.uint8).numpy()[..., None], -1, bits, "little").reshape(len(codes), -1)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, -1, "little")).view(np.int32))


def random_grid(weight, bits, group, is_ordered=True):
    """Codes, scales, zero points and each column's group. `weight` becomes what they stand for."""
    rows, columns = weight.shape
    codes, zeros = torch.randint(2**bits, (rows, columns)), torch.randint(1, 2**bits, (rows, columns // group))
    scales, groups = (torch.rand(zeros.shape) + 0.5) / 2**bits / 2, torch.arange(columns) // group
    groups = groups if is_ordered else groups[torch.randperm(columns)]
    weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
    return codes, scales, zeros, groups


def gptq(bits, group, is_ordered=True, less=1):
    def parts(weight):
        codes, scales, zeros, groups = random_grid(weight, bits, group or weight.shape[1], is_ordered)
        return {
            "qweight": words(codes, bits).T,
            "qzeros": words(zeros.T - less, bits),
            "scales": scales.T,
            "g_idx": groups.int(),
        }

    return parts, {"quant_method": "gptq", "bits": bits, "checkpoint_format": "gptq" if less else "gptq_v2"}


def awq():
    def shuffled(codes):
        return words(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def parts(weight):
        codes, scales, zeros, _ = random_grid(weight, 4, 32)
        return {"qweight": shuffled(codes), "qzeros": shuffled(zeros), "scales": scales.T}

    return parts, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}


def compressed(bits, group, is_packed=True):
    def parts(weight):
        codes, scales, zeros, _ = random_grid(weight, bits, group or weight.shape[1])
        if not is_packed:
            signed = {"weight": (codes - 128).to(torch.int8), "weight_zero_point": (zeros - 128).to(torch.int8)}
            return {**signed, "weight_scale": scales, "input_scale": torch.ones(1)}
        packed = {"weight_packed": words(codes, bits), "weight_zero_point": words(zeros.T, bits).T}
        return {**packed, "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}

    return parts, {"quant_method": "compressed-tensors"}


def fp8(method, name, block):
    def parts(weight):
        height, width = block or weight.shape
        scales = torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width)) / 1000 + 0.001
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
        small = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        weight.copy_(small.float() * spread)
        return {"weight": small, name: scales if block else scales[0, 0]}

    return parts, {"quant_method": method, "weight_block_size": block}


FORMATS = {
    "gptq 4": gptq(4, 32),
    "gptq 3": gptq(3, 64),
    "gptq 2, second version": gptq(2, 32, less=0),
    "gptq 8, by row": gptq(8, None),
    "gptq 4, activation order": gptq(4, 32, is_ordered=False),
    "awq": awq(),
    "compressed 4": compressed(4, 32),
    "compressed 8, by row": compressed(8, None),
    "compressed int8": compressed(8, None, is_packed=False),
    "fp8 in blocks": fp8("fp8", "weight_scale_inv", (48, 48)),
    "fp8 in even blocks": fp8("fp8", "weight_scale_inv", (32, 32)),
    "fp8 by tensor": fp8("modelopt", "weight_scale", None),
    "fp8 by row": fp8("compressed-tensors", "weight_scale", (1, 128)),
}


def repacked(folder, form, model=None):
    """Return the float model that the checkpoint stands for."""
    model, (parts, settings), changes = model or llama(folder), FORMATS[form], {}
    stored = load_file(folder / "model.safetensors")
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        changes |= {key: None} | {key.removesuffix("weight") + name: x for name, x in parts(stored[key]).items()}
    edit_tensors(folder, {key: each for key, each in stored.items() if key in changes})
    model = type(model).from_pretrained(folder, experts_implementation="eager").requires_grad_(False)
    model.load_state_dict({key: each.clone() for key, each in model.state_dict().items()}, assign=True)
    edit_tensors(folder, changes)
    edit_config(folder, quantization_config=settings)
    return model


@pytest.mark.parametrize("form", FORMATS)
def test_a_format_is_read_exactly(tmp_path, form):
    expected, (model, checkpoint) = repacked(tmp_path, form), loaded(tmp_path, KIND)
    for key, weight in model.state_dict().items():
        assert isinstance(weight, PackedTensor) == (key.endswith("_proj.weight") and "fp8" not in form)
        assert torch.equal(weight, expected.get_parameter(key))
    assert len(checkpoint.load_report.left_out) == (7 if form == "compressed int8" else 0)  # The scales of activations.


@pytest.mark.parametrize(
    "form", [pytest.param(each, marks=() if "order" in each else pytest.mark.slow) for each in FORMATS]
)
def test_a_format_lowers_to_both_backends(tmp_path, form):
    assert_gives(tmp_path, BACKENDS, repacked(tmp_path, form)(IDS).logits)


@pytest.mark.slow
def test_executorch_may_hold_packed_weights_for_mlx(tmp_path):
    expected, program = repacked(tmp_path, "gptq 8, by row")(IDS).logits, export_pretrained(tmp_path, max_context=8)
    assert_same(lower("mlx", program, take_over_constant_data=False).load()(IDS, torch.arange(8)), expected[:, -1:])


@pytest.mark.slow
def test_shards_stay_packed(tmp_path):
    repacked(tmp_path, "awq")
    for shard in import_pretrained(tmp_path, max_context=8, shards=2).shards:  # It compares them with the whole.
        assert len(shard.program.graph.find_nodes(op="call_function", target=DEQUANTIZE)) == 7


def test_fp8_in_blocks_is_read_as_transformers_reads_it(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    repacked(tmp_path, "fp8 in even blocks")
    stored, key = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    theirs = Fp8Dequantize(None)._dequantize_one(stored[key], stored[f"{key}_scale_inv"], torch.float32)
    assert torch.equal(loaded(tmp_path, KIND)[0].get_parameter(key), theirs)


def test_awq_is_read_as_mlx_lm_reads_it(tmp_path):
    repacked(tmp_path, "awq")
    for_mlx_lm(tmp_path)
    assert_same(loaded(tmp_path, KIND)[0](IDS).logits, logits_in_mlx(mlx_lm().load(str(tmp_path))[0]), 1e-3)


def test_experts_that_are_stored_one_by_one_stay_packed(tmp_path):
    (original := small_model("qwen3_moe")).save_pretrained(tmp_path)
    expected, (model, _) = repacked(tmp_path, "gptq 4", original), loaded(tmp_path, type(original))
    experts = model.model.layers[0].mlp.experts
    assert isinstance(experts.gate_up_proj, PackedTensor) and isinstance(experts.down_proj, PackedTensor)
    assert all(torch.equal(weight, expected.get_parameter(key)) for key, weight in model.named_parameters())


def test_the_mxfp4_of_gpt_oss_is_read_as_transformers_reads_it(tmp_path):
    (original := small_model("gpt_oss")).save_pretrained(tmp_path)
    expected = in_mxfp4(tmp_path, original)
    weights = loaded(tmp_path, type(original))[0].state_dict()
    assert expected and all(
        isinstance(weights[k], PackedTensor) and torch.equal(weights[k], x) for k, x in expected.items()
    )


def test_quantizing_takes_fp8_and_leaves_packed_weights_as_they_are(tmp_path):
    options = {"quantize": "int8", "calibration": False, "max_context": 8}
    for form, bits in (("fp8 by tensor", {}), ("awq", {"*_proj": "float"})):
        repacked(tmp_path / form, form).save_pretrained(tmp_path / "float")
        ours, plain = (
            import_pretrained(tmp_path / form, **options),
            import_pretrained(tmp_path / "float", bits=bits, **options),
        )
        assert ours.quantized.parameters == plain.quantized.parameters
        assert_same(*(each.program.module()(IDS, torch.arange(8)) for each in (ours, plain)))


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"quant_method": "bitsandbytes"}, {}, "quantized with bitsandbytes, which pomona does not read"),
        ({"quant_method": "awq", "version": "gemv"}, {}, "awq and the layout gemv"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {}, "the algorithm NVFP4"),
        (
            {"quant_method": "awq"},
            {"model.layers.0.mlp.up_proj.qzeros": None},
            "lacks model.layers.0.mlp.up_proj.qzeros",
        ),
        (None, {}, "stores model.layers.0.mlp.down_proj.qweight"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, settings, changes, message):
    repacked(tmp_path, "awq")
    edit_config(tmp_path, quantization_config=settings)
    edit_tensors(tmp_path, changes)
    with pytest.raises(PomonaError, match=message):
        import_pretrained(tmp_path)
