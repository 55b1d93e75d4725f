import pytest
import tokenizers

from pomona.compile_specs.tokenizer import Tokenizer
from pomona.errors import PomonaError
from pomona.frontends.quantization.corpus import LENGTH, TOKENS, Corpus, read_text

TEXT = "Café au lait.\n\nA second line."


def numbers(count):
    """A tokenizer that reads each number as itself, and puts 0 before a text and 1 after it."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 2} | {str(n): n for n in range(3, count)}, "a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("[ $A ]", special_tokens=[("[", 0), ("]", 1)])
    return " ".join(map(str, range(3, count))), Tokenizer(backend.to_str(), None, {}, [])


@pytest.mark.parametrize(
    "saved", ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"), f"\n{TEXT}\n"]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "my text.TXT").write_bytes(saved.encode())
    assert read_text(path) == TEXT


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused(tmp_path, encoding):
    (path := tmp_path / "text").write_bytes(TEXT.encode(encoding))
    with pytest.raises(PomonaError, match="not text in UTF-8"):
        read_text(path)


def test_only_the_start_of_a_huge_file_is_read(tmp_path):
    with (path := tmp_path / "text").open("wb") as file:
        file.write(b"word" * 300_000)
        file.truncate(2**33)
    assert len(read_text(path)) == 1_000_000


@pytest.mark.parametrize("count", [520, 30_000])
def test_the_loss_is_measured_on_tokens_that_are_not_calibrated_on(tmp_path, count):
    found = Corpus.of(tmp_path, *numbers(count), context=1024)
    assert found.passages.shape[1] == LENGTH and found.passages.numel() <= TOKENS
    assert all(row[0] == 0 and row[-1] == 1 for row in [*found.passages, *(each[0] for each in found.held_out)])
    assert 0.7 * count < found.passages.max() < found.held_out[0][0, 1] and found.held_out[-1].max() == count - 1


def test_a_short_text_is_refused(tmp_path):
    with pytest.raises(PomonaError, match="it has 97 tokens, and 512 are needed"):
        Corpus.of(tmp_path, *numbers(100), context=1024)
