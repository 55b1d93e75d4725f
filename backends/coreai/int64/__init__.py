"""Which int64 values Core AI can hold in 32 bits."""
