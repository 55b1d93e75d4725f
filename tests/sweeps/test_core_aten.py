"""One real call of every Core ATen operator: how many are delegated, and that those equal eager."""

import torch
from harness import Function, assert_same, export, lower, on_both, partitioner
from torch import ones, rand, randint, tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

CANNOT = {
    **dict.fromkeys(["rand", "randn", "randperm"], "random, so tested by their distribution"),
    **dict.fromkeys(["_fft_c2r", "_fft_r2c"], "complex"),
    **dict.fromkeys(["_adaptive_avg_pool2d_backward", "avg_pool2d_backward", "convolution_backward"], "training"),
    "resize_": "leaves memory uninitialized",
}


def core_operators():
    names = (
        name.removeprefix("aten::").partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    found = (getattr(getattr(aten, name), overload or "default") for name, _, overload in names)
    return sorted((op for op in found if torch.Tag.core in op.tags), key=str)


def special_arguments():
    x, image, volume, index, channels = rand(3, 4), rand(1, 2, 4, 4), rand(1, 2, 4, 4, 4), randint(3, (3, 4)), rand(2)
    pooled, places = aten.max_pool2d_with_indices(image, [2, 2])
    return {
        **dict.fromkeys(["_adaptive_avg_pool2d", "avg_pool2d", "max_pool2d_with_indices"], (image, [3, 2])),
        **dict.fromkeys(["_adaptive_avg_pool3d", "avg_pool3d", "max_pool3d_with_indices"], (volume, [3, 2, 2])),
        **dict.fromkeys(["adaptive_avg_pool1d", "avg_pool1d"], (image[0], [3])),
        **dict.fromkeys(["reflection_pad2d", "replication_pad2d"], (image, [1, 2, 0, 1])),
        **dict.fromkeys(["reflection_pad3d", "replication_pad3d"], (volume, [1, 2, 0, 1, 1, 1])),
        **dict.fromkeys(["reflection_pad1d", "constant_pad_nd"], (x, [1, 2])),
        **dict.fromkeys(["amax", "amin", "flip", "squeeze.dims", "sum.dim_IntList", "mean.dim", "var.dim"], (x, [1])),
        **dict.fromkeys(["scatter.src", "scatter_add"], (x, 0, index[:1], x)),
        **dict.fromkeys(["clamp", "hardtanh"], (x, 0.2, 0.7)),
        "_cdist_forward": (x, x, 2.0, None),
        "_embedding_bag": (x, index[0], tensor([0, 1])),
        "_local_scalar_dense": (index[0, 0],),
        "_native_batch_norm_legit": (image, channels, channels, rand(2), rand(2), False, 0.1, 1e-5),
        "_native_batch_norm_legit.no_stats": (image, channels, channels, True, 0.1, 1e-5),
        "_native_batch_norm_legit_no_training": (image, channels, channels, channels, channels, 0.1, 1e-5),
        "acosh": (x + 1,),
        "addmm": (x[0], x.T, x),
        "arange.start_step": (1, 9, 2),
        "as_strided": (x, [2, 3], [1, 2]),
        "bmm": (image[0], image[0]),
        "cat": ([x, x],),
        "clamp.Tensor": (x, rand(3, 4)),
        "col2im": (rand(1, 4, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
        "convolution": (image, rand(3, 2, 2, 2), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
        "embedding": (x, index),
        "embedding_dense_backward": (x, index[:, 0], 3, -1, False),
        "empty_strided": ([3, 4], [4, 1]),
        "gather": (x, 0, index),
        "grid_sampler_2d": (image, rand(1, 3, 3, 2), 0, 0, False),
        "index.Tensor": (x, [index[0]]),
        "index_put": (x, [tensor([2, 0])], x[:2]),
        "index_select": (x, 0, index[0]),
        "masked_scatter": (x, x > 0.5, x),
        "max_pool2d_with_indices_backward": (pooled, image, [2, 2], [2, 2], [0, 0], [1, 1], False, places),
        "mm": (x, x.T),
        "native_group_norm": (image, channels, channels, 1, 2, 16, 2, 1e-5),
        "native_group_norm_backward": (image, image, rand(1, 2), rand(1, 2), channels, 1, 2, 16, 2, [True] * 3),
        "native_layer_norm": (x, [4], x[0], x[1], 1e-5),
        "native_layer_norm_backward": (x, x, [4], rand(3, 1), rand(3, 1), x[0], x[1], [True] * 3),
        "permute": (x, [1, 0]),
        "scatter.value": (x, 0, index, 2.0),
        "scatter_reduce.two": (x, 0, index, x, "amax"),
        "select_scatter": (x, x[0], 0, 1),
        "split_with_sizes": (x, [1, 2]),
        "upsample_bilinear2d.vec": (image, [5, 7], False, None),
        "upsample_nearest2d.vec": (image, [5, 7], None),
        "where.self": (x > 0.5, x, -x),
    }


def example(op, special):
    """The operator's required arguments: special ones, or else something ordinary of each type."""
    name = op.__name__.removesuffix(".default")
    if name in special:
        return tree_map_only(torch.Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), special[name])
    ordinary = {"number": 3, "int": 1, "bool": False, "float": 0.5, "List[int]": [3, 4]}
    required = [str(each.type) for each in op._schema.arguments if not (each.has_default_value() or each.kwarg_only)]

    def make():
        return randint(9, (3, 4), dtype=torch.int32) if "bitwise" in name else rand(3, 4) * 0.8 + 0.1

    return tuple(
        make() if kind == "Tensor" else ordinary[kind.removeprefix("Optional[").replace("bool]", "bool")]
        for kind in required
    )


def call(op, args):
    if op is aten.atan2.out:
        return op(*args, out=torch.empty(3, 4))
    result = op(*args, **{"rounding_mode": "floor"} if "mode" in op.__name__ else {})
    if "empty" in op.__name__:
        return result.fill_(1)
    if "_embedding_bag" in op.__name__ or "batch_norm" in op.__name__:
        return result[0]  # The other results serve training.
    return result if isinstance(result, torch.Tensor | list | tuple) else ones(2) * result


def together(cases):
    """One model, and its inputs, that makes every call. Each call is a module, which a refusal names."""
    parts, inputs = torch.nn.ModuleList(), []
    for op, args in cases:

        def run(*tensors, op=op, args=args):
            tensors = iter(tensors)
            return call(op, tree_map_only(torch.Tensor, lambda _: next(tensors), args))

        parts.append(Function(run))
        inputs.append([leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)])
    return Function(
        lambda m, *groups: [part(*group) for part, group in zip(m.parts, groups, strict=True)], parts=parts
    ), inputs


@on_both
def test_nearly_all_core_operators_are_delegated_and_equal_eager(backend):
    special, core = special_arguments(), core_operators()
    cases = [(op, example(op, special)) for op in core if op._opname not in CANNOT]
    _, plan = partitioner(backend).prepare(export(*together(cases)))
    refused = {cases[int(refusal.module.split(".")[1])][0] for refusal in plan.refusals}
    taken = [case for case in cases if case[0] not in refused]
    print(f"{backend}: {len(taken)} of {len(core)}; refused: {sorted(map(str, refused))}")

    model, inputs = together(taken)
    lowered = lower(backend, export(model, inputs))
    assert not lowered.refusals
    for (op, _), actual, expected in zip(taken, lowered.load()(*inputs), model(*inputs), strict=True):
        try:
            assert_same(actual, expected)
        except AssertionError as error:
            raise AssertionError(f"{op}: {error}") from None
    assert len(taken) >= {"mlx": 0.95, "coreai": 0.9}[backend] * len(core)
