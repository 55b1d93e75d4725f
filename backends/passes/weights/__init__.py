"""Rules that work on a program's constants."""
