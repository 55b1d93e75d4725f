import wave
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from pomona import PomonaError
from pomona.tasks.seq2seq.audio import read_audio


def tone(rate, seconds=1):
    return (0.4 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)).astype(np.float32)


def write(path, codec, rate, layout, seconds=1):
    with av.open(str(path), "w") as file:
        track = file.add_stream(codec, rate, layout=layout)
        samples = tone(rate, seconds).repeat(track.layout.nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(samples, format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*track.encode(frame), *track.encode(None)])
    return path


def assert_is_the_tone(samples):
    """A lossy format may add silence at the ends."""
    assert samples.dtype == np.float32 and 16000 <= len(samples) < 17500
    spectrum = np.abs(np.fft.rfft(samples[4000:12000])) / 4000
    assert spectrum.argmax() == 220 and spectrum.max() == pytest.approx(0.4, rel=0.06)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_s16le", 16000, "mono"),
        ("a b.WAV", "pcm_u8", 8000, "stereo"),
        ("http:a.wav", "pcm_s24le", 96000, "7.1"),
        ("a.flac", "flac", 22050, "5.1"),
        ("a.mp3", "mp3", 44100, "stereo"),
        ("a.m4a", "aac", 48000, "stereo"),
        ("a.ogg", "libopus", 48000, "mono"),
    ],
)
def test_a_file_of_any_format_rate_and_channels_keeps_its_pitch_and_loudness(tmp_path, name, codec, rate, layout):
    assert_is_the_tone(read_audio(write(tmp_path / name, codec, rate, layout), 16000))


def test_an_array_may_have_its_channels_on_either_axis_and_integers():
    stereo = np.stack([2 * tone(44100), 0 * tone(44100)])
    for each in (stereo, stereo.T, torch.tensor(stereo).bfloat16(), (stereo * 2**15).astype(np.int16), tone(44100)):
        assert_is_the_tone(read_audio(each, 16000, 44100))
    assert np.array_equal(read_audio(tone(16000), 16000), tone(16000))


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        ("missing.wav", None, "missing.wav cannot be read: No such file"),
        (".", None, "Is a directory"),
        ("notes.wav", None, "notes.wav cannot be read as audio"),
        ("empty.wav", None, "empty.wav cannot be read"),
        ("silent.wav", None, "silent.wav has no samples"),
        ("list.ffconcat", None, "list.ffconcat cannot be read as audio"),
        ("tone.wav", 8000, "states its own"),
        (np.zeros(0), 8000, "has no samples"),
        (np.array([np.nan]), None, "not finite"),
        (np.zeros((100, 100)), None, "neither axis"),
        ([1, 2], None, r"This is int64\[2\]"),
        (None, None, "must be a file's path"),
        (np.zeros(9), 0, "from 1000 to"),
    ],
)
def test_bad_audio_is_named(tmp_path, monkeypatch, audio, rate, message):
    monkeypatch.chdir(tmp_path)
    Path("notes.wav").write_text("no sound here")
    Path("empty.wav").touch()
    Path("list.ffconcat").write_text(f"ffconcat version 1.0\nfile {write('tone.wav', 'pcm_s16le', 8000, 'mono')}\n")
    with wave.open("silent.wav", "w") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
    with pytest.raises(PomonaError, match=message):
        read_audio(audio, 16000, rate)
