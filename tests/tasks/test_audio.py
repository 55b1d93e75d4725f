import wave
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from pomona import PomonaError
from pomona.tasks.audio import read_audio


def tone(rate, seconds=1):
    return (0.4 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)).astype(np.float32)


def write(path, codec, rate, layout, seconds=1):
    with av.open(str(path), "w") as file:
        track = file.add_stream(codec, rate, layout=layout)
        samples = tone(rate, seconds).repeat(av.AudioLayout(layout).nb_channels)[None]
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


def test_a_tag_that_is_not_utf8_is_no_obstacle(tmp_path):
    path = write(tmp_path / "a.wav", "pcm_s16le", 16000, "mono")
    assert b"Lavf" in path.read_bytes()  # The tag that names the encoder.
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Café".encode("latin-1")))
    assert_is_the_tone(read_audio(path, 16000))


CONTAINERS = [
    ("wav", "pcm_s16le"),
    ("flac", "flac"),
    ("mp3", "mp3"),
    ("aac", "aac"),
    ("m4a", "aac"),
    ("ogg", "libopus"),
    ("oga", "flac"),
    ("webm", "libopus"),
    ("mka", "aac"),
    ("ts", "aac"),
]


def recording(path, codec):
    """Ten seconds of noise, which is loud in only the last one. Return its bytes."""
    samples = np.random.default_rng(0).uniform(-0.05, 0.05, 160_000).astype(np.float32)
    samples[-16000:] += tone(16000)
    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".m4a" else {}) as file:
        track = file.add_stream(codec, 16000, layout="mono", bit_rate=32000)
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = 16000, 0
        file.mux([*track.encode(frame), *track.encode(None)])
    return path.read_bytes()


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
def test_a_file_that_was_cut_short_is_read_up_to_the_cut(tmp_path, suffix, codec):
    data, whole = recording(path := tmp_path / f"memo.{suffix}", codec), read_audio(path, 16000)
    for size in (len(data) - 99, len(data) * 2 // 3, len(data) // 2 + 1):
        path.write_bytes(data[:size])
        samples = read_audio(path, 16000)
        assert len(samples) > len(whole) * size / len(data) - 1.6 * 16000  # An Ogg page holds a second or more.
        assert np.allclose(samples[:-4000], whole[: len(samples) - 4000], atol=1e-4)


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
def test_a_damaged_middle_keeps_the_timeline_or_is_refused(tmp_path, suffix, codec):
    data, whole = recording(path := tmp_path / f"memo.{suffix}", codec), read_audio(path, 16000)
    third = len(data) // 3
    for start, hole in [
        (third, bytes(third)),
        (third, np.random.default_rng(1).bytes(third)),
        (2 * third, bytes(1500)),
    ]:
        path.write_bytes(data[:start] + hole + data[start + len(hole) :])
        try:
            samples = read_audio(path, 16000)
        except PomonaError as error:
            assert "is damaged at about" in str(error) and suffix not in ("wav", "ogg")
        else:
            assert abs(len(samples) - len(whole)) < 1000 and samples[-24000:-18000].std() < 0.1


def test_mp3_files_that_were_joined_are_read_whole(tmp_path):
    data = recording(path := tmp_path / "memo.mp3", "mp3")
    path.write_bytes(2 * data)
    assert len(read_audio(path, 16000)) == pytest.approx(20 * 16000, abs=4000)


def test_samples_may_come_with_their_rate():
    for each in ((tone(44100), 44100), (44100, torch.tensor(tone(44100)))):
        assert_is_the_tone(read_audio(each, 16000))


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
        ((np.zeros(9), 8000), 16000, "states a rate of 8000"),
        ([[0.0], [0.0, 0.0]], None, "must be a file's path"),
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
