"""Matrix products, which Core AI's optimizer must not see.

It takes reshapes and broadcasts off a product's operands wherever the inner sizes still fit. So it gets
`a @ b.reshape(3, 4, 1)` wrong for a `b` of [1, 4, 3], and fails on other sizes. Until it has run, a product is an
operation that it does not know.
"""

from pomona.backends.coreai.ir.bindings import Module, Raw, ir, operations, ops

_HIDDEN = "pomona.product"


def hidden_product(a: Raw, b: Raw) -> Raw:
    """a @ b, with their batches broadcast. The context has to allow unregistered dialects."""
    product = ops.broadcasting_batch_matmul(a, b)
    kind = product.type
    product.owner.erase()
    return ir.Operation.create(_HIDDEN, [kind], [a, b]).result


def reveal_products(module: Module) -> None:
    for hidden in operations(module, _HIDDEN):
        with ir.InsertionPoint(hidden):
            hidden.result.replace_all_uses_with(ops.broadcasting_batch_matmul(*hidden.operands))
        hidden.erase()
