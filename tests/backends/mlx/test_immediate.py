"""What the host completes at once: views of complete arrays, and arithmetic on a few integers."""

import metal
import pytest
import torch
from harness import Function, Rejected, check
from torch.export import Dim

pytestmark = pytest.mark.usefixtures("on_metal_path")

EDGES = torch.tensor([0, 1, -1, 7, 2**31 - 1, -(2**31), 2**31, 2**63 - 1, -(2**63)])


def on_the_host(function):
    """Integer state is computed on the host's stream."""

    def forward(m, *inputs):
        return [m.get_buffer(f"kept{i}").copy_(result).clone() for i, result in enumerate(function(*inputs))]

    return lambda *inputs: Function(
        forward, **{f"kept{i}": x.contiguous().clone() for i, x in enumerate(function(*inputs))}
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_few_integers_wrap_and_compare_as_eagers_do_with_no_evaluation(dtype):
    def arithmetic(x, y):
        a, b = x.T[1::2], y[:, None, None]  # Strided, and broadcast against each other.
        tests = a == b, a != b, a < b, a <= b, a > b, a >= b
        logic = ~tests[0] & tests[3] | tests[4], tests[1].logical_and(tests[2]).logical_or(tests[0])
        numbers = a + b, a - b, a * b, a & b, a | b, a.maximum(b), a.minimum(b), a.where(tests[2], b)
        whole = a.max(), a.min(), tests[0].any(), tests[1].all()
        return *tests, *logic, *numbers, *whole, a.int() + 1, a.bool(), torch.arange(9) * y

    inputs = EDGES[torch.randint(9, (5, 6))].to(dtype), EDGES.to(dtype)
    model = check("mlx", on_the_host(arithmetic)(*inputs), inputs).load()
    assert not metal.read(model, *inputs).on_host


def test_many_integers_go_to_mlx_and_are_checked_alike():
    def forward(positions, x):
        torch.ops.aten._assert_async.msg((positions == torch.arange(positions.shape[0]) + positions[:1]).all(), "gap")
        return x * 2

    calls = [(torch.arange(n) + 5, torch.randn(2)) for n in (3, 1024, 1025)]
    gaps = [Rejected((positions + (positions == positions[-1]), x)) for positions, x in calls]
    model = check("mlx", forward, *calls, *gaps, dynamic=[{0: Dim("n", max=2000)}]).load()
    assert [bool(metal.read(model, *call).on_host) for call in calls] == [False, False, True]


def test_a_view_of_a_weight_is_no_node_of_the_graph():
    layer, x = torch.nn.Linear(8, 4), torch.randn(1, 3, 8)
    (evaluation,) = metal.read(check("mlx", layer, [x]).load(), x).evaluations
    assert [operation.name for operation in evaluation.operations] == ["AddMM"]
