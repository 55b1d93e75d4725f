import random

import transformers

from pomona.compile_specs.tokenizer import Tokenizer
from pomona.tasks.text import Transcript

from ..tools import tiny_models


def test_the_pieces_end_before_the_first_stop_string_and_never_show_part_of_it(tmp_path):
    theirs, draw = tiny_models.byte_tokenizer(tmp_path), random.Random(0)
    for _ in range(300):
        text, stop = ("".join(draw.choices("the é🍎", k=count)) for count in (12, draw.randint(1, 3)))
        transcript, tokens, pieces = Transcript(Tokenizer.of(theirs, []), [stop, "never"]), theirs.encode(text), []
        for token in tokens:
            pieces.append(transcript.add(token))
            if transcript.has_stopped:
                break
        assert "".join([*pieces, transcript.finish(tokens)]) == transcript.text == text.partition(stop)[0]
        assert transcript.has_stopped == (stop in text)


def test_spaces_are_tidied_as_the_models_tokenizer_does():
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁a", ".", "▁,", "'", "▁n", "t", "s", "v", "e", "▁r"]
    theirs = transformers.T5Tokenizer([(each, -1.0) for each in pieces], extra_ids=0, clean_up_tokenization_spaces=True)
    ours, draw, changed = Tokenizer.of(theirs, []), random.Random(0), 0
    for _ in range(2000):
        tokens = [4, *draw.choices(range(3, len(pieces)), [5, 1, 1, 1, 4, 1, 1, 1, 1, 1, 1], k=8)]
        transcript = Transcript(ours, [])
        assert "".join([*map(transcript.add, tokens), transcript.finish(tokens)]) == theirs.decode(tokens)
        changed += transcript.text != theirs.backend_tokenizer.decode(tokens)
    assert changed > 200
