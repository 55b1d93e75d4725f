"""The errors and warnings that pomona raises on purpose."""


class PomonaError(Exception):
    """Base of every error that pomona raises on purpose."""
