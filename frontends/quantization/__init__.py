"""Compressing a model's weights, and what that costs."""
