"""The cost of a language model's forward pass over 1 to 16 rows, which decides what speculative decoding can gain."""

import functools
import sys

import measuring
import torch

import pomona
from pomona.compile_specs.task import SCORE

CONTEXT, MOST_ROWS = 128, 16


def main(path: str) -> None:
    model = pomona.load(path)
    ids = torch.randint(1000, (1, CONTEXT + MOST_ROWS), generator=torch.Generator().manual_seed(0))
    model(ids[:, :CONTEXT], torch.arange(CONTEXT))
    print(f"After {CONTEXT} tokens, with the logits of every row, on {', '.join(map(str, model.placements)) or 'MLX'}:")
    times = []
    for rows in range(1, MOST_ROWS + 1):  # One length at a time: Core AI is reported to suffer when they alternate.
        positions = torch.arange(CONTEXT, CONTEXT + rows)
        times += measuring.interleaved(functools.partial(model.run, SCORE, ids[:, positions], positions), rounds=5)
        print(f"{rows:2} rows: {times[-1] * 1e3:8.2f} ms, {times[-1] / times[0]:.2f} times one row")


if __name__ == "__main__":
    main(sys.argv[1])
