"""A lowered model against eager PyTorch."""
