import asyncio
import collections
import functools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from harness import Function, assert_same, export, lower, on_both, partitioner
from torch import nn, randn
from torch.export import Dim

import pomona

Pair = collections.namedtuple("Pair", "low high")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="Pair")  # ExecuTorch stores the type's name.


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 2)

    def forward(self, image, scale):
        return self.conv(image) * scale[:, None, None, None]


@functools.cache
def scaled(backend):
    model, batch = Scaled(), Dim("batch", min=3, max=6)
    return model, lower(backend, export(model, inputs(3), [{0: batch}, {0: batch}]))


def inputs(batch):
    return randn(batch, 3, 4, 4), randn(batch)


@on_both
def test_inputs_of_any_layout_give_outputs_that_stay_valid(backend):
    model, lowered = scaled(backend)
    loaded, (image, scale) = lowered.load(), inputs(4)
    first = loaded(image, scale)
    forms = [
        image.to(memory_format=torch.channels_last),
        image.mT.contiguous().mT,
        image.clone().requires_grad_(),
        np.flip(np.flip(image.numpy()).copy()),
        image.numpy().astype(">f4"),
    ]
    for form in forms:
        assert torch.equal(loaded(form, scale=scale.repeat_interleave(2)[::2]), first)
    loaded(*inputs(6))
    del loaded
    assert_same(first, model(image, scale))


@on_both
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, s: (x,), "forward takes 2 input(s) (image, scale), got 1"),
        (lambda x, s: (x.double(), s), "Input 'image' is float64[3, 3, 4, 4], expected float32[3..6, 3, 4, 4]"),
        (lambda x, s: (x[0], s), "Input 'image' is float32[3, 4, 4], expected"),
        (lambda x, s: (x[:, :2], s), "Input 'image' has shape [3, 2, 4, 4], expected [3, 3, 4, 4]"),
        (lambda x, s: (x, s[:2]), "Input 'scale' has shape [2], expected [3]"),
        (lambda x, s: (x, [1.0]), "Input 'scale' is of type list, expected float32[3..6]"),
        (lambda x, s: (x, 1.0), "Input 'scale' is of type float"),
        (lambda x, s: inputs(7), "Dimension 0 of input 'image' is 7, outside the exported range 3 to 6"),
        (lambda x, s: inputs(1), "Dimension 0 of input 'image' is 1, outside the exported range 3 to 6"),
    ],
)
def test_a_wrong_input_is_named(backend, spoil, message):
    with pytest.raises(pomona.PomonaError, match=re.escape(message)):
        scaled(backend)[1].load()(*spoil(*inputs(3)))


@on_both
def test_the_stock_runtime_runs_the_file_and_checks_sizes(backend):
    model, lowered = scaled(backend)
    program = Runtime.get().load_program(lowered.program.buffer)
    method, good = program.load_method("forward"), inputs(5)
    for bad in (inputs(1), (good[0], randn(2))):
        with pytest.raises(RuntimeError, match=r"nput '(image|scale)'"):
            method.execute(bad)
    assert_same(method.execute(good), model(*good))


@on_both
def test_threads_and_event_loops(backend):
    model, lowered = scaled(backend)
    shared, calls = lowered.load(), [inputs(3 + i % 4) for i in range(40)]

    async def inside_a_loop():
        return shared(*calls[0])

    with ThreadPoolExecutor(4) as pool:
        other = pool.submit(lowered.load).result()
        results = list(pool.map(lambda i: (shared, other)[i % 3 == 0](*calls[i]), range(len(calls))))
    assert_same(results, [model(*call) for call in calls])
    assert_same(asyncio.run(inside_a_loop()), results[0])


@on_both
def test_structure_keywords_constants_and_mutated_inputs_are_eagers(backend):
    class Nested(nn.Module):
        def forward(self, parts, factor, *, image):
            parts["a"].mul_(factor)
            return {"pair": Pair(parts["a"] + 1, parts["b"][0].bool()), "rest": [image.bfloat16(), None, 3]}

    def arguments():
        torch.manual_seed(1)
        return ({"a": randn(2), "b": [randn(2)]}, 2), {"image": randn(1, 2, 3, 4).to(memory_format=torch.channels_last)}

    loaded = lower(backend, torch.export.export(Nested(), *arguments())).load()
    (args, kwargs), (eager_args, _) = arguments(), arguments()
    result = loaded(*args, image=kwargs["image"].contiguous())
    assert_same((result, args), (Nested()(*eager_args, **kwargs), eager_args))
    assert result["pair"]._fields == ("low", "high")
    assert isinstance(result["rest"], list)
    with pytest.raises(pomona.PomonaError, match="'factor' is 3, but the model was exported for 2"):
        loaded(args[0], 3, **kwargs)
    with pytest.raises(pomona.PomonaError, match="keys"):
        loaded({"a": randn(2)}, 2, **kwargs)


def test_a_model_with_no_delegate_in_it_runs():
    pair = (randn(2), randn(2))
    lowered = lower("mlx", export(lambda both: both[0] * both[1], [pair]), exclude=[torch.ops.aten.mul])
    assert lowered.calls == (0, 1)
    assert_same(lowered.load()(pair), pair[0] * pair[1])


def test_a_transformers_output_reads_as_it_does_in_eager():
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    model, x = Function(lambda x: BaseModelOutputWithPooling(last_hidden_state=x + 1, pooler_output=x * 2)), randn(3)
    result = lower("mlx", export(model, [x])).load()(x)
    assert_same([result.last_hidden_state, result[1], result["pooler_output"]], [x + 1, x * 2, x * 2])


@pytest.mark.parametrize(
    ("content", "message"), [(None, "no such file"), (b"", "no .pte file"), (b"text" * 99, "no .pte file")]
)
def test_a_missing_or_foreign_file_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a b.pte").write_bytes(content)
    with pytest.raises(pomona.PomonaError, match=f"a b.pte: .*{message}"):
        pomona.load(tmp_path / "a b.pte")


def test_an_unknown_method_gets_the_list():
    with pytest.raises(pomona.PomonaError, match=r"no method 'decode'\. It has: forward"):
        scaled("mlx")[1].load().run("decode")


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    program, path = scaled("mlx")[1].program, tmp_path / "model.pte"
    with pytest.raises(pomona.PomonaError, match="does not exist"):
        pomona.save(program, tmp_path / "missing" / "model.pte")
    with pytest.raises(pomona.PomonaError, match="to_executorch"):
        pomona.save(object(), path)

    def fill_the_disk(file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(program, "write_to_file", fill_the_disk)
    with pytest.raises(pomona.PomonaError, match="No space left"):
        pomona.save(program, path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"model.pte": b"old"}


def test_executorchs_own_external_constants_are_saved_and_found(tmp_path):
    models, x = [nn.Linear(4, 4), nn.Linear(4, 4)], randn(2, 4)
    for number, model in enumerate(models):
        edge = to_edge_transform_and_lower(
            export(model, [x]), partitioner=[partitioner("mlx", take_over_constant_data=False)]
        )
        pomona.save(edge.to_executorch(ExecutorchBackendConfig(external_constants=True)), tmp_path / f"[{number}].pte")
    assert_same([pomona.load(tmp_path / f"[{number}].pte")(x) for number in range(2)], [model(x) for model in models])
