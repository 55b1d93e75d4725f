"""Recognises what JAX writes out at length, so that it reaches the delegates' fused kernels."""
