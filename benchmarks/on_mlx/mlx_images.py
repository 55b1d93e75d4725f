"""SmolVLM-256M's time to the first token, from a picture and a question, against mlx-vlm's."""

import importlib.util
import sys
from pathlib import Path

import measuring
import mlx.core as mx
import PIL.Image
from measuring import report
from sklearn.datasets import load_sample_image

import pomona

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is in this picture?"
PHOTO = PIL.Image.fromarray(load_sample_image("china.jpg"))
PICTURES = {"5 tiles": PHOTO.crop((0, 110, 640, 270)), "13 tiles": PHOTO}


def first_token(model: pomona.Model, picture: PIL.Image.Image) -> pomona.Generation:
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
    return pomona.Chat(model).send(parts, max_tokens=1)  # A new chat has nothing to reuse.


def compare(path: Path) -> None:
    import mlx_vlm

    way = next(measuring.each_way())  # The Metal code path.
    model = pomona.load(path)
    peer, processor = mlx_vlm.load(MODEL)
    peer.set_dtype(mx.float32)
    prompt = mlx_vlm.apply_chat_template(processor, peer.config, QUESTION, num_images=1)

    def measure(work: str, picture: PIL.Image.Image) -> None:
        firsts = set()

        def ours() -> None:
            answer = first_token(model, picture)
            firsts.add((answer.prompt_tokens, answer.tokens[0]))

        def theirs() -> None:
            step = next(mlx_vlm.stream_generate(peer, processor, prompt, [picture], max_tokens=1, temperature=0))
            firsts.add((step.prompt_tokens, int(step.token)))
            mx.synchronize()

        mine, other = measuring.interleaved(ours, theirs, rounds=3)
        assert len(firsts) == 1, f"The prompt's length or the first token differs from mlx-vlm's: {firsts}"
        title = f"SmolVLM-256M, time to the first token against mlx-vlm, {work}, {way}"
        report(title, mine / other, f"{mine:.2f} and {other:.2f} s", at_most=1)

    for work, picture in PICTURES.items():
        measure(work, picture)


if __name__ == "__main__":
    if not importlib.util.find_spec("mlx_vlm"):  # It has too many dependencies for the dev extra.
        print("| SmolVLM-256M against mlx-vlm | | | not run | It needs `pip install mlx-vlm==0.8.6`. |")
    elif sys.argv[1:]:  # A float32 export that is already there.
        compare(Path(sys.argv[1]))
    else:
        compare(pomona.export(MODEL, measuring.new_path(), backend="mlx", dtype="float32", check=False).file)
