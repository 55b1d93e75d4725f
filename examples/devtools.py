"""Profile a lowered model with ExecuTorch's own devtools: an ETRecord, an ETDump and the Inspector."""

import tempfile
from pathlib import Path

import torch
from executorch.devtools import Inspector
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from executorch.runtime import Runtime

import pomona


def profile(partitioner: Partitioner, folder: Path) -> Inspector:
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4)).eval()
    x = torch.randn(8, 16)
    record, dump, values = (str(folder / name) for name in ("model.etrecord", "model.etdp", "values.bin"))

    exported = torch.export.export(model, (x,))
    lowered = to_edge_transform_and_lower(exported, partitioner=[partitioner], generate_etrecord=True).to_executorch()
    lowered.get_etrecord().save(record)

    pomona.register_backends()
    program = Runtime.get().load_program(lowered.buffer, enable_etdump=True, debug_buffer_size=2**20)
    (result,) = program.load_method("forward").execute([x])
    torch.testing.assert_close(result, model(x))
    program.write_etdump_result_to_file(dump, values)

    return Inspector(etdump_path=dump, etrecord=record, debug_buffer_path=values)


def main() -> None:
    for kind in (pomona.MLXPartitioner, pomona.CoreAIPartitioner):
        with tempfile.TemporaryDirectory() as folder:
            inspector = profile(kind(exclude=["aten.tanh.default"]), Path(folder))
        print(kind.__name__)
        for block in inspector.event_blocks:
            for event in block.events:
                if event.perf_data:
                    print(f"  {event.name:24}{event.perf_data.avg:9.3f} ms  {' '.join(event.op_types)}")


if __name__ == "__main__":
    main()
