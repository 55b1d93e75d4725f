"""Write the files that the Swift tests of text run, with Python's results for them."""

import json

import numpy as np
import sentence_transformers
import small_vision
import transformers

import pomona

from ...tools import tiny_models

TURNS = ["Name a fruit.", "Un café, s'il vous plaît 🍐", "the quick brown fox, the quick brown fox"]
TEXTS = ["An apple.", "", "Crème brûlée à Zürich", "cafe\u0301\u00a0naïve\u200b", "東京の桜 🍎", "a\x00b", "fox " * 600]
OPTIONS = {
    "greedy": {"max_tokens": 12, "temperature": 0, "speculate": False},
    "sampled": {"max_tokens": 12, "temperature": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.01, "seed": 7},
    "steered": {"max_tokens": 6, "temperature": 0, "repetition_penalty": 1.5, "logit_bias": {70: 4.0}, "logprobs": 2},
}


def fields(answer):
    names = "text", "tokens", "prompt_tokens", "reused_tokens", "passes", "stopped_by", "logprobs"
    return {name: getattr(answer, name) for name in names}


def continuations(path):
    model = pomona.load(path)
    return {
        "answers": {name: fields(pomona.generate(model, TURNS[1], **options)) for name, options in OPTIONS.items()},
    }


def conversation(path):
    chat = pomona.Chat(pomona.load(path), system="Be brief.")
    return {"turns": [fields(chat.send(text, **OPTIONS["greedy"])) for text in TURNS]}


def image_conversation(path):
    picture, chat = small_vision.picture(40, 50), pomona.Chat(pomona.load(path))
    path.with_suffix(".rgb").write_bytes(picture.tobytes())
    contents = small_vision.question(picture, TURNS[0])["content"], TURNS[1]
    only_bytes = dict.fromkeys(range(257, small_vision.VOCABULARY), -100)  # Or a random model writes image tokens.
    options = {**OPTIONS["greedy"], "logit_bias": only_bytes, "use_processor": False}
    return {"turns": [fields(chat.send(content, **options)) for content in contents]}


def transcription(path, samples):
    samples.astype(np.float32).tofile(path.with_suffix(".samples"))
    heard = pomona.transcribe(pomona.load(path), samples)
    segments = [{name: getattr(each, name) for name in ("start", "end", "text", "tokens")} for each in heard.segments]
    assert len(segments) > 1
    return {"heard": {"text": heard.text, "language": heard.language, "seconds": heard.seconds, "segments": segments}}


def embeddings(path):
    return {"embeddings": pomona.embed(pomona.load(path), TEXTS).tolist()}


def sentence_encoder(folder):
    tiny_models.save(folder / "bert", transformers.AutoModel, "bert", **tiny_models.SIZES, max_position_embeddings=32)
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "東", *letters, *(f"##{each}" for each in letters)]
    transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(folder / "bert")
    sentence_transformers.SentenceTransformer(str(folder / "bert"), prompts={"query": "query: "}).save(str(folder))


def write_results(folder, cases):
    listed = [{"file": path.name, **results} for path, results in cases]
    (folder / "text.json").write_text(json.dumps({"prompts": TURNS, "texts": TEXTS, "cases": listed}))


def write(folder, backends):
    tiny_models.language_model(folder / "chat", num_hidden_layers=1, max_position_embeddings=512)
    tiny_models.byte_tokenizer(folder / "chat")
    tiny_models.seq2seq(folder / "translate", "t5")
    tiny_models.whisper(folder / "whisper")
    sentence_encoder(folder / "embed")
    small_vision.saved(folder / "vision", "idefics3")
    samples = np.random.default_rng(0).standard_normal(100_000).astype(np.float32) / 10

    def exported(name, backend):
        report = pomona.export(folder / name, path := folder / f"{name}_{backend}.pte", backend=backend, check=False)
        assert report.operators_outside == 0
        return path

    def cases():
        yield (path := exported("translate", "mlx")), continuations(path)
        for backend in backends:
            yield (path := exported("chat", backend)), continuations(path) | conversation(path)
            yield (path := exported("whisper", backend)), transcription(path, samples)
            yield (path := exported("embed", backend)), embeddings(path)
            yield (path := exported("vision", backend)), image_conversation(path)

    write_results(folder, cases())
