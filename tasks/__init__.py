"""Using a loaded model on text and audio: the tokenizer, the chat template and audio files around the engine."""
