"""The shapes that a partition is built for."""
