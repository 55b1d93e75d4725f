"""Functionalizing and decomposing a program, with as little tracing as possible."""
