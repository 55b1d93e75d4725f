"""The exact passes, on random graphs: alone and together, against the graph as it was."""

import itertools
from collections import Counter

import pytest
import torch
from torch.fx import Graph, GraphModule

from pomona.backends.passes import FuseRMSNormPass, PassGroup

from .pass_checks import EXACT_PASSES, MetaChecker, shape_facts
from .random_graphs import EXAMPLE_LENGTH, RandomGraph

SINGLES = [each() for each in (FuseRMSNormPass, *EXACT_PASSES)]
PASSES = [*SINGLES, PassGroup(SINGLES)]


def observe(run, inputs):
    """The outputs and the input as the call leaves it, and which of them share memory."""
    tensors = [*inputs, *run(*inputs)]
    storages = [each.untyped_storage().data_ptr() for each in tensors]
    return tensors, {
        pair for pair in itertools.combinations(range(len(tensors)), 2) if len({storages[i] for i in pair}) == 1
    }


def bits(tensor):
    return (
        tensor.dtype,
        tensor.shape,
        tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist(),
    )


def check_graph(seed):
    """Check every pass on one graph, and return the names of those that changed it."""
    case = RandomGraph(seed)
    lengths = (EXAMPLE_LENGTH, 2, 8) if case.dynamic else (EXAMPLE_LENGTH,)
    expected = [observe(case.module, case.inputs(length)) for length in lengths]
    facts, changed, module = shape_facts(case.graph), [], None
    for each in PASSES:
        if module is None:
            graph = Graph()
            graph.output(graph.graph_copy(case.graph, {}))
            module = GraphModule(torch.nn.Module(), graph)
            before = str(graph)
        name, modified = type(each).__name__, each(module).modified
        assert modified == (str(module.graph) != before), name
        if not modified:
            continue
        changed.append(name)
        assert not each(module).modified, name
        module.graph.lint()
        for length, (tensors, aliases) in zip(lengths, expected, strict=True):
            run = MetaChecker(module).run if length == EXAMPLE_LENGTH else module
            actual, new_aliases = observe(run, case.inputs(length))
            assert new_aliases <= aliases, name
            exact = len(tensors) - (case.has_norm and isinstance(each, FuseRMSNormPass | PassGroup))
            assert list(map(bits, actual[:exact])) == list(map(bits, tensors[:exact])), name
            torch.testing.assert_close(actual[exact:], tensors[exact:], equal_nan=True)
        module = None
    assert shape_facts(case.graph) == facts
    return changed


BATCHES = [pytest.param(start, 1000, marks=pytest.mark.slow) for start in range(0, 10_000, 1000)]


@pytest.mark.parametrize(("start", "graphs"), [(0, 120), *BATCHES])
def test_no_pass_changes_a_result(start, graphs):
    changed = Counter()
    for seed in range(start, start + graphs):
        try:
            changed.update(check_graph(seed))
        except Exception as error:
            error.add_note(f"The graph is RandomGraph({seed}).")
            raise
    print(dict(changed))
    # A generator that no pass can act on would prove nothing.
    assert all(changed[type(each).__name__] >= graphs // 20 for each in PASSES)
