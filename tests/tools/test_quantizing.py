import pytest

from pomona.frontends.quantization.loss import SAMPLE

from . import tiny_models


@pytest.fixture
def model(tmp_path):
    tiny_models.language_model(tmp_path / "model", num_hidden_layers=1)
    tiny_models.byte_tokenizer(tmp_path / "model")
    (tmp_path / "my notes.txt").write_text(SAMPLE)
    (tmp_path / "short.txt").write_text("A few words.")


def test_export_says_what_it_quantized_and_what_it_left(cli, model):
    flags = "--quantize", "INT5", "--bits", "lm_head = int8", "--bits", "o_proj=Float", "--calibration", "my notes.txt"
    shown = " ".join(cli("export", "model", "-b", "mlx", "-o", "m.pte", *flags, status=0).out.split())
    assert "9,216 parameters in 8 bits" in shown and "8,192 parameters in 5 bits" in shown
    assert "tokens of my notes.txt and" in shown and "tokens of the end of my notes.txt" in shown
    assert "o_proj.weight (4,096 bytes): as asked" in shown and "matches eager" in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bits lm_head=8", "needs --quantize"),
        ("--quantize int4 --bits 8", "MODULE=BITS"),
        ("--quantize int4 --bits lm_head=7", "3, 4, 5, 6, 8 or float"),
        ("--quantize int4 --calibration missing.txt", "no such file"),
        ("--quantize int4 --calibration short.txt", "too short"),
        ("--quantize int4 --calibration short.txt --no-calibrate", "does not go with"),
        ("--quantize int4 --calibration short.txt -o short.txt", "short.txt"),
    ],
)
def test_bad_options_are_refused(cli, model, tmp_path, flags, message):
    cli("export", "model", "-b", "mlx", "-o", "m.pte", *flags.split()).assert_refused(message)
    assert (tmp_path / "short.txt").read_text() == "A few words."
