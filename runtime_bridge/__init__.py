"""Running: loaded models, the Core AI engine and the native backends."""
