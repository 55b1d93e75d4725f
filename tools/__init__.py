"""The command line and the reports behind it."""
