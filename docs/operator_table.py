"""Write docs/operators.md from the backends' tables. `make docs` runs it."""

from collections import defaultdict
from pathlib import Path

from pomona.backends import coreai, mlx
from pomona.backends.partition.decompose import standard_decompositions
from pomona.backends.private.of_torch import HigherOrderOperator, OpOverload
from pomona.backends.table import OperatorTable

PAGE = Path(__file__).with_name("operators.md")
TABLES = (mlx.TABLE, coreai.TABLE)
INTRODUCTION = """\
# Operators

`make docs` writes this page from the backends' tables.

**Lowered** means that the backend computes the operator itself. **Expanded** means that it is rewritten into other
operators first, as is anything that PyTorch decomposes and this page does not list. Support is judged for each node,
by its arguments and dtypes, so ask `pomona.explain` about a model. A row covers the overloads that it names.

| Operator | Overloads | MLX | Core AI |
| --- | --- | --- | --- |
"""


def support(table: OperatorTable, op: object) -> str:
    if op in table.lowerings:
        return "lowered or expanded" if op in table.decompositions else "lowered"
    return "expanded" if op in table.decompositions or op in standard_decompositions() else "no"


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
