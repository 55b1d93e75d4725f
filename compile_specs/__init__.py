"""What lowering and the runtime agree on: options, payload formats and their versions."""
