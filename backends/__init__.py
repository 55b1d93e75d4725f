"""Lowering: from an exported program to delegate payloads."""
