import functools

import numpy as np
import pytest
import torch
from harness import partitioner

import pomona
from pomona import PomonaError
from pomona.frontends.hub import import_pretrained
from pomona.tools.export import export

from ..tools import tiny_models
from ..tools.conftest import cli  # noqa: F401
from .test_audio import write

LONG = {"truncation": False, "padding": "longest", "return_attention_mask": True}


@pytest.fixture(scope="module", params=["mlx", pytest.param("coreai", marks=pytest.mark.slow)])
def whisper(request, tmp_path_factory):
    model, processor = tiny_models.whisper(folder := tmp_path_factory.mktemp("whisper"))
    report = export(import_pretrained(folder), partitioner(request.param), folder / "m.pte")
    assert (report.ok, report.partitions, report.operators_outside) == (True, 3, 0), str(report)
    return (
        pomona.load(report.file),
        model,
        functools.partial(processor, sampling_rate=16000, return_tensors="pt"),
        processor,
    )


def noise(count):
    """It fades by 90 dB, so that the loudest window bounds the features of the others."""
    return (np.random.default_rng(count).standard_normal(count) * np.logspace(1, -3.5, count)).astype(np.float32)


@pytest.mark.parametrize(
    ("count", "language"), [(20000, None), (32000, "German"), (150_000, None), (99_000, "en"), (32160, "en")]
)
def test_the_text_and_its_times_are_transformers(whisper, count, language):
    ours, theirs, features, processor = whisper
    inputs, is_long = features(noise(count), **(LONG if count > 32000 else {})), count > 32000
    found = pomona.transcribe(ours, noise(count), language=language)
    options = {"language": language, "task": "transcribe", "return_timestamps": is_long, "return_segments": True}
    segments, zero = (
        theirs.generate(**inputs, **options)["segments"][0],
        theirs.generation_config.no_timestamps_token_id,
    )
    words = [
        (float(each["start"]), ids) for each in segments if (ids := each["tokens"][each["tokens"] <= zero].tolist())
    ]
    assert [token for each in found.segments for token in each.tokens] == [token for _, ids in words for token in ids]
    assert (
        found == processor.decode([token for _, ids in words for token in ids], skip_special_tokens=True).strip() != ""
    )
    if is_long:
        assert [each.start for each in found.segments] == pytest.approx(
            [min(at, count / 16000) for at, _ in words], abs=0.11
        )
    detected = processor.decode(theirs.detect_language(inputs.input_features, num_segment_frames=200))[2:4]
    assert found.language == {None: detected, "German": "de", "en": "en"}[language]


def test_silence_has_no_words_and_does_not_decide_the_language(whisper):
    ours, silence = whisper[0], np.zeros(64000, np.float32)
    assert pomona.transcribe(ours, silence) == pomona.generate(ours, silence[:9000]).text == ""
    for count in (40000, 40001, 40002):
        alone, later = (
            pomona.transcribe(ours, np.concatenate([each, noise(count)])) for each in (silence[:0], silence)
        )
        assert later.language == alone.language and later.segments[0].start >= 4
    with pytest.raises(PomonaError, match="no option 'lang'"):
        pomona.transcribe(ours, silence, lang="de")


@pytest.mark.parametrize(
    "settings",
    [
        {"language": "English", "task": "transcribe", "num_beams": 2},
        pytest.param({"forced_decoder_ids": [[1, 28], [2, 30]], "return_timestamps": True}, marks=pytest.mark.slow),
    ],
)
def test_a_tuned_model_keeps_its_settings(tmp_path, settings):
    theirs, processor = tiny_models.whisper(tmp_path)
    for name, value in settings.items():
        setattr(theirs.generation_config, name, value)
    theirs.save_pretrained(tmp_path)
    ours = pomona.load(export(import_pretrained(tmp_path), partitioner("mlx"), tmp_path / "m.pte", check=False).file)
    for count in (32000, 31999):
        ids = theirs.generate(processor(noise(count), sampling_rate=16000, return_tensors="pt").input_features)[0]
        found = pomona.transcribe(ours, noise(count))
        assert (found, found.language) == (processor.decode(ids, skip_special_tokens=True).strip(), "en")


def test_generate_answers_one_window(whisper):
    ours, theirs, features, _ = whisper
    ids = theirs.generate(**features(noise(9000)), task="transcribe", force_unique_generate_call=True)
    assert pomona.generate(ours, torch.from_numpy(noise(9000))).tokens == ids[0, 4:].tolist()
    with pytest.raises(PomonaError, match=r"has 2\.5 s, and one answer is for 2 s"):
        pomona.generate(ours, noise(40000))


def test_the_command_prints_the_text_and_inspect_the_settings(whisper, cli):  # noqa: F811
    ours, audio = whisper[0], write("my talk.flac", "flac", 44100, "stereo", seconds=3)
    expected = pomona.transcribe(ours, audio, language="de")
    assert cli("transcribe", ours.path, audio, "--language", "de", status=0).out.strip() == expected
    data = cli("transcribe", ours.path, audio, "--language", "de", "--json", status=0).data
    assert (data["text"], data["language"], data["audio_seconds"]) == (expected, "de", 3) and data["segments"]
    cli("transcribe", ours.path, audio, "--language", "elvish").assert_refused("no language 'elvish'. It has de, en.")
    cli("generate", ours.path, "-p", "hello").assert_refused("pomona transcribe")
    shown = " ".join(cli("inspect", ours.path, status=0).out.split())
    assert all(each in shown for each in ("Tokenizer BPE of", "Languages de en", "sampling_rate: 16000", "log_mel"))
