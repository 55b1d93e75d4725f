"""Real models on real inputs, against their own libraries."""

import subprocess

import pytest
import torch
import transformers
from harness import assert_same, on_both, partitioner
from PIL import Image
from sklearn.datasets import load_sample_image

import pomona
from pomona.compile_specs.task import Task
from pomona.frontends.hub import import_pretrained
from pomona.frontends.quantization.loss import SAMPLE
from pomona.tasks.audio import read_audio
from pomona.tools.export import export

pytestmark = [pytest.mark.slow, on_both]

QUESTIONS, PASSAGES = ["What does the family grow?", "Where?"], [SAMPLE[:400], "It stands above the river."]
SENTENCE = "The family grows eleven kinds of apple, and picks the first of them in August."


@pytest.fixture
def exported(tmp_path, backend):
    def make(name):
        imported = import_pretrained(name)
        report = export(imported, partitioner(backend), tmp_path / "model.pte")
        print(report)
        assert report.ok and (report.partitions, report.operators_outside) == (len(imported.stages), 0)
        return pomona.load(report.file)

    with torch.no_grad():
        yield make


def spoken(folder, text, voice="en-us"):
    subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", folder / "speech.wav", text], check=True)
    return folder / "speech.wav"


def assert_near(ours, theirs):
    """Within a thousandth of each result's largest value."""
    for name, want in theirs.items():
        got = ours if isinstance(ours, torch.Tensor) else ours[name]
        print(name, float((got - want).abs().max() / want.abs().max()))
        torch.testing.assert_close(got, want, rtol=0, atol=1e-3 * float(want.abs().max()))


def test_sentence_embeddings(exported):
    from sentence_transformers import SentenceTransformer

    model, theirs = exported(name := "sentence-transformers/all-MiniLM-L6-v2"), SentenceTransformer(name, device="cpu")
    ours = model(**theirs.tokenizer(QUESTIONS + PASSAGES, padding=True, return_tensors="pt"))
    assert_same(ours, theirs.encode(QUESTIONS + PASSAGES, convert_to_tensor=True))


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "SequenceClassification"),
        ("distilbert/distilbert-base-cased-distilled-squad", "QuestionAnswering"),
    ],
)
def test_pairs_of_texts(exported, name, head):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(QUESTIONS, PASSAGES, padding=True, return_tensors="pt")
    assert_near(exported(name)(**inputs), getattr(transformers, f"AutoModelFor{head}").from_pretrained(name)(**inputs))


@pytest.mark.parametrize(
    ("name", "head", "sizes"),
    [
        ("facebook/dinov2-small", "", [{}, {"crop_size": 518, "size": 518}, {"do_center_crop": False}]),
        ("facebook/detr-resnet-50", "ForObjectDetection", [{}, {"size": {"height": 333, "width": 250}}]),
    ],
)
def test_a_photograph_at_several_sizes(exported, name, head, sizes):
    model, theirs = exported(name), getattr(transformers, f"AutoModel{head}").from_pretrained(name)
    for size in sizes:
        processor = transformers.AutoImageProcessor.from_pretrained(name, **size)
        inputs = processor(Image.fromarray(load_sample_image("flower.jpg")), return_tensors="pt")
        assert_near(model(**inputs), theirs(**inputs))


def test_speech_by_ctc(exported, tmp_path):
    model, processor = exported(name := "facebook/wav2vec2-base-960h"), transformers.AutoProcessor.from_pretrained(name)
    inputs = processor(audio=read_audio(spoken(tmp_path, SENTENCE), 16000), sampling_rate=16000, return_tensors="pt")
    logits, theirs = model(**inputs), transformers.AutoModelForCTC.from_pretrained(name)(**inputs)
    assert_near(logits, theirs)
    assert torch.equal(logits.argmax(-1), theirs.logits.argmax(-1)) and Task.from_bytes(
        model.run("task").numpy().tobytes()
    ).labels[4:6] == ["|", "E"]


def test_translation(exported):
    model, tokenizer = exported(name := "google-t5/t5-small"), transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    for prompt in (f"summarize: {SAMPLE}", f"translate English to German: {SENTENCE}"):
        ids = theirs.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=256)[0]
        answer = pomona.generate(model, prompt)
        assert (answer.tokens, answer.text) == (ids[1:].tolist(), tokenizer.decode(ids, skip_special_tokens=True))


def test_transcription(exported, tmp_path):
    model, processor = exported(name := "openai/whisper-tiny"), transformers.AutoProcessor.from_pretrained(name)
    theirs, german = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), "Das Wetter ist heute sehr schön."
    for text, voice, language in ((SENTENCE, "en-us", None), (german, "de", "german"), (SAMPLE, "en-us", None)):
        ours = pomona.transcribe(model, path := spoken(tmp_path, text, voice), language=language)
        long = {"truncation": False, "padding": "longest", "return_attention_mask": True} if text is SAMPLE else {}
        inputs = processor(read_audio(path, 16000), sampling_rate=16000, return_tensors="pt", **long)
        ids = theirs.generate(**inputs, language=language, return_timestamps=bool(long))[0]
        print(ours.seconds, ours)
        assert (ours, ours.language) == (processor.decode(ids, skip_special_tokens=True).strip(), voice[:2])
    assert ours.seconds > 70 and len(ours.segments) > 2
