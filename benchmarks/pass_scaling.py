"""Times the graph passes on a language model and on one with ten times the layers."""

import argparse
import copy
import gc
import time

import torch
import transformers
from executorch.exir import to_edge
from torch.export import Dim, ExportedProgram

from pomona.backends import passes
from pomona.backends.passes import DEFAULT_PASSES, FUSIONS

GROWTH, LIMIT = 10, 12


def export_llama(layers: int) -> ExportedProgram:
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tokens, shapes = torch.randint(64, (1, 8)), ({1: Dim("length", min=2, max=64)}, None)
    return torch.export.export(model, (tokens,), {"use_cache": False}, dynamic_shapes=shapes).run_decompositions({})


def seconds(program: ExportedProgram, classes: tuple[type, ...]) -> float:
    """The processor time of one run, on a copy of the graph."""
    private = copy.copy(program)
    private._graph_module = torch.fx.GraphModule(program.graph_module, copy.deepcopy(program.graph))
    instances = [each() for each in classes]
    gc.collect()
    start = time.process_time()
    passes.fuse(private, instances)
    return time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="layers of the smaller model")
    parser.add_argument("--repeats", type=int, default=7, help="interleaved runs, of which the fastest counts")
    options = parser.parse_args()

    functional = [export_llama(options.layers * factor) for factor in (1, GROWTH)]
    edge = [to_edge(program).exported_program() for program in functional]
    rows = [(each.__name__, edge, (each,)) for each in (*DEFAULT_PASSES, passes.FuseViewCopyTransform)]
    rows += [("The default seven, together", edge, DEFAULT_PASSES), ("All fusions, together", functional, FUSIONS)]
    gc.freeze()  # A full collection walks all that torch has imported, and would land on one run or another by chance.

    print("| Passes | Nodes | Time (ms) | Time ratio |\n| --- | --- | --- | --- |")
    worst = 0.0
    for name, programs, classes in rows:
        runs = [[seconds(program, classes) for program in programs] for _ in range(options.repeats)]
        short, long = map(min, zip(*runs, strict=True))
        few, many = (len(program.graph.nodes) for program in programs)
        print(f"| {name} | {few} and {many} | {short * 1e3:.0f} and {long * 1e3:.0f} | {long / short:.1f} |")
        # The mask and the embedding do not grow with the layers, so the limit is held against the nodes.
        worst = max(worst, long / short * GROWTH * few / many)
    print(f"\nThe worst time ratio, scaled to {GROWTH} times the nodes, is {worst:.1f}. The limit is {LIMIT}.")
    return int(worst > LIMIT)


if __name__ == "__main__":
    raise SystemExit(main())
