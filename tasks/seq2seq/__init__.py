"""What an encoder-decoder model answers: a text, or audio."""
