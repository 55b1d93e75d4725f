"""Time and memory of a .pte."""
