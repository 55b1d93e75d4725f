"""Write docs/operators.md from the backends' tables. `make docs` runs it."""

from collections import defaultdict
from pathlib import Path

from pomona.backends import coreai, mlx
from pomona.backends.private.of_torch import HigherOrderOperator, OpOverload
from pomona.backends.table import OperatorTable
from pomona.backends.tracing.decompose import standard_decompositions

PAGE = Path(__file__).with_name("operators.md")
TABLES = (mlx.TABLE, coreai.TABLE)
INTRODUCTION = """\
# Operators

This page lists the operators that each backend supports. `make docs` generates it from the backends' tables.

**Lowered** means that the backend computes the operator itself. **Decomposed** means that it is first rewritten into
other operators, as is any unlisted operator that PyTorch can decompose. An operator with neither
[falls back to ExecuTorch's CPU kernels](api.md#cpu-fallback), if they have it. Support also depends on each node's
arguments and dtypes, so run [`pomona explain`](commands.md#explain) on your model.

## Families

| Family | What is supported | Limits |
| --- | --- | --- |
| Mixture of experts | `_grouped_mm`, and a matmul with `weights[chosen]`. Both read only the chosen weights, including quantized ones. | Rows past the last group are zeros. |
| Recurrences | `scan`, `associative_scan`, LSTM, GRU and RNN each become one loop, with no synchronization between iterations. A `scan` of the gated delta rule uses each backend's own kernel, on MLX for the sizes that Metal supports. | `associative_scan` runs sequentially. A dynamic length exports only under the patches of `torch.export._patches`, and cannot come from the data. |
| Complex numbers | Arithmetic, views, `polar`, FFTs of any length over any axes, `stft` and `istft`. A RoPE whose `polar` factors are computed from positions uses the fused kernel. | No inverse trigonometry, `prod` or `cumprod`. An infinite part may give NaN where eager gives an infinity. Core AI has no FFT: it uses matmuls, and a dynamic length over 512 costs as much as its maximum. |
| Random numbers | Uniform, normal, exponential, Bernoulli, `multinomial`, `randint` and `randperm`, with their `_like` forms. They follow `torch.manual_seed`, or `pomona::seed` in C++. | The distribution matches eager's, but the numbers differ. For Core AI, the uniform numbers are drawn on the CPU, outside the delegate. |
| Linear algebra | Inverse, solve, determinant, Cholesky and triangular solves, in batches. A singular or indefinite matrix raises an error. | They take one loop iteration for each column, which suits small matrices. No complex determinant. |
| Signs | `signbit` and `copysign`, also of a negative zero. | Only MLX reads the sign bit of a NaN. Elsewhere a NaN counts as positive. |
| Detection | torchvision's `nms`, `roi_align`, `roi_pool` and `deform_conv2d`. | `nms` compares every pair of boxes. |
| Flex attention | `flex_attention`, with score and mask functions and grouped heads. | It computes every score, so a block mask saves no time. |
| Constants | A value that depends only on constants, and needs an operator or a dtype that the backend lacks, is folded during lowering. Examples are parametrizations, windows and float64 tables. Sparse buffers become dense. float8 weights stay one byte each, and are widened in each call. | Folding adds at most 16 MB to a method. A sparse buffer may take 16 MB once dense, and then its zeros times an infinity give NaN. |
| Quantized graphs | PT2E, static and dynamic, and torchao's activation quantization, with exact int8 matmuls. Weights keep their integers. | Other matmuls are in floats, as in eager. A value on the boundary between two quantization levels may round to the other one. |

## All operators

| Operator | Overloads | MLX | Core AI |
| --- | --- | --- | --- |
"""  # noqa: E501


def support(table: OperatorTable, op: object) -> str:
    if op in table.lowerings:
        return "lowered or decomposed" if op in table.decompositions else "lowered"
    return "decomposed" if op in table.decompositions or op in standard_decompositions() else "no"


def page() -> str:
    rows = defaultdict(list)
    for op in {op for table in TABLES for op in (*table.lowerings, *table.decompositions)}:
        verdicts = tuple(support(table, op) for table in TABLES)
        if isinstance(op, OpOverload):
            rows[op._schema.name, verdicts].append(op._overloadname)
        elif isinstance(op, HigherOrderOperator):
            rows[f"higher_order::{op.name()}", verdicts] = []
    lines = (
        f"| `{name}` | {', '.join(sorted(overloads))} | {' | '.join(verdicts)} |\n"
        for (name, verdicts), overloads in sorted(rows.items())
    )
    return INTRODUCTION + "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
