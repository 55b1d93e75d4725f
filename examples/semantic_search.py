"""Lower a sentence encoder to both delegates, and rank sentences against a query with each."""

import statistics
import tempfile
import timeit
from pathlib import Path

import torch
import transformers
from executorch.exir import to_edge_transform_and_lower

import pomona

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "When is the fruit ready to pick?"
SENTENCES = [
    "The compiler fuses attention into one kernel.",
    "Most apples are harvested in early autumn.",
    "A ripe pear gives slightly near the stem.",
    "The train leaves at a quarter past nine.",
]


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(NAME, dtype=torch.float32)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.bert(ids, mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1), dim=-1)


def main() -> None:
    encoder = Encoder().eval()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)([QUERY, *SENTENCES], padding=True, return_tensors="pt")
    inputs = (tokens["input_ids"], tokens["attention_mask"])
    sizes = {0: torch.export.Dim("batch", min=1, max=32), 1: torch.export.Dim("length", min=2, max=256)}
    exported = torch.export.export(encoder, inputs, dynamic_shapes=(sizes, sizes))
    expected = encoder(*inputs).detach()

    print(f"Query: {QUERY}")
    for name, partitioner in (("MLX", pomona.MLXPartitioner()), ("Core AI", pomona.CoreAIPartitioner())):
        program = to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "encoder.pte")
            pomona.save(program, path)
            model, megabytes = pomona.load(path), path.stat().st_size / 1e6
        vectors = model(*inputs)
        seconds = statistics.median(timeit.repeat(lambda model=model: model(*inputs), number=1, repeat=5))
        partitions = len(program.executorch_program.execution_plan[0].delegates)
        print(
            f"\n{name}: {partitions} partition(s), {len(partitioner.refusals)} operators outside, {megabytes:.1f} MB, "
            f"{seconds * 1e3:.0f} ms a call, largest difference from eager {(vectors - expected).abs().max():.1e}"
        )
        for score, sentence in sorted(zip((vectors[1:] @ vectors[0]).tolist(), SENTENCES, strict=True), reverse=True):
            print(f"  {score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
