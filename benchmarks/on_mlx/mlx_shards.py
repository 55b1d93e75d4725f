"""A Llama on two ranks over loopback, against mlx-lm's sharded decoding in the same two processes."""

import importlib
import os
from pathlib import Path

import measuring
import mlx.core as mx
import torch
import transformers
from measuring import interleaved, report
from mlx_lm.generate import generate_step, generation_stream
from mlx_lm.utils import load_model

import pomona
from pomona.tools.shards.local import local_ranks

RANKS, TOKENS, ROUNDS, PROMPT = 2, 32, 5, [7]
# SmolLM2-135M's sizes, but with 8 heads for its 9, which two ranks cannot share. The weights are random.
SIZES = {"vocab_size": 49152, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 30}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4}


def on_a_rank(path: Path) -> list[float]:
    """Seconds for a token. They take turns by whole answers, because each works a token ahead on the one ring."""
    model, (other, _) = pomona.load(path), load_model(path.parent)
    other.shard(mx.distributed.init(strict=True))
    mx.eval(other.parameters())
    answers = set()

    def ours() -> None:
        answers.add(tuple(pomona.generate(model, PROMPT, max_tokens=TOKENS, speculate=False).tokens))

    def theirs() -> None:
        answers.add(tuple(int(token) for token, _ in generate_step(mx.array(PROMPT), other, max_tokens=TOKENS)))
        mx.synchronize(generation_stream)

    mine, peer = interleaved(ours, theirs, rounds=ROUNDS)
    assert len(answers) == 1, "The greedy tokens differ from mlx-lm's."
    return [mine / TOKENS, peer / (TOKENS + 1)]  # It has computed one more than it gave.


def main() -> None:
    from pomona.frontends.hub import import_pretrained  # The ranks import this module too.
    from pomona.tools.contents import inspect_file
    from pomona.tools.export import export

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, eos_token_id=None, initializer_range=0.04)
    (source := transformers.LlamaForCausalLM(config)).save_pretrained((path := measuring.new_path()).parent)
    imported = import_pretrained(path.parent, shards=RANKS, max_context=128)
    written = export(imported, pomona.MLXPartitioner(), path, check=False, speculate=False)
    whole = sum(each.nbytes for each in source.parameters())
    most = max(inspect_file(path.with_name(name)).delegate_data_size for (name,) in written.shards)
    report(
        "Weights of one of two ranks, size against all",
        most / whole,
        f"{most / 1e6:.0f} of {whole / 1e6:.0f} MB",
        at_most=0.6,
    )

    os.environ["OPENBLAS_NUM_THREADS"] = str(max((os.cpu_count() or 1) // RANKS, 1))
    for way in measuring.each_way():
        with local_ranks(RANKS) as ranks:
            (mine, peer), _ = ranks.call(importlib.import_module(Path(__file__).stem).on_a_rank, path)
        detail = f"{1 / mine:.1f} against {1 / peer:.1f} tokens/s"
        report(f"Decode on two ranks, float32, rate against mlx-lm's, {way}", peer / mine, detail, at_least=1.0)


if __name__ == "__main__":
    main()
