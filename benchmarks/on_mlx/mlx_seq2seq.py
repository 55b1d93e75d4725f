"""Whole answers of t5-small and whisper-tiny, from text or samples to text, against transformers' `generate`."""

import subprocess
import sys
from collections.abc import Callable

import measuring
import numpy as np
import torch
import transformers
from measuring import report

import pomona
from pomona.frontends.hub import import_pretrained
from pomona.frontends.quantization.loss import SAMPLE

T5, WHISPER, RATE = "google-t5/t5-small", "openai/whisper-tiny", 16000
SENTENCES = SAMPLE[: SAMPLE.index(" Most of")]


def spoken(text: str) -> np.ndarray:
    path = measuring.new_path().with_suffix(".aiff" if sys.platform == "darwin" else ".wav")
    voice = ["say", "-r", "140", "-o"] if sys.platform == "darwin" else ["espeak-ng", "-v", "en-us", "-s", "140", "-w"]
    subprocess.run([*voice, path, text], check=True)
    return pomona.read_audio(path, RATE)


def compare(name: str, given: dict, ours: Callable[..., object], theirs: Callable[..., str]) -> None:
    imported = import_pretrained(name)
    path = measuring.lowered(imported.methods(), imported.constant_methods)
    for way in measuring.each_way():
        model = pomona.load(path)
        for work, prompt in given.items():
            texts = set()
            mine, other = measuring.interleaved(
                lambda: texts.add(str(ours(model, prompt))),  # noqa: B023
                lambda: texts.add(theirs(prompt)),  # noqa: B023
                rounds=3,
            )
            assert len(texts) == 1, f"The text differs from transformers': {texts}"
            report(
                f"{work}, time against transformers, {way}", mine / other, f"{mine:.2f} and {other:.2f} s", at_most=1
            )


def translate() -> None:
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(T5),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
    )

    def theirs(prompt: str) -> str:
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=256)[0]
        return tokenizer.decode(ids, skip_special_tokens=True)

    prompts = {"translating": f"translate English to German: {SENTENCES}", "summarizing": f"summarize: {SAMPLE}"}
    compare(T5, {f"t5-small, {work}": prompt for work, prompt in prompts.items()}, pomona.generate, theirs)


def transcribe() -> None:
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)

    def theirs(samples: np.ndarray) -> str:
        is_long = len(samples) > 30 * RATE
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True} if is_long else {}
        inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole)
        ids = model.generate(**inputs, language="en", return_timestamps=is_long)[0]
        return processor.decode(ids, skip_special_tokens=True).strip()

    def ours(loaded: pomona.Model, samples: np.ndarray) -> str:
        return pomona.transcribe(loaded, samples, language="en")  # To detect it, transformers would encode twice.

    sounds = {f"whisper-tiny, {len(each) / RATE:.0f} s of speech": each for each in map(spoken, (SENTENCES, SAMPLE))}
    compare(WHISPER, sounds, ours, theirs)


if __name__ == "__main__":
    with torch.no_grad():
        translate()
        transcribe()
