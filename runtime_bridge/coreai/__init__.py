"""The Python driver of the Core AI engine, which is in native/coreai."""
