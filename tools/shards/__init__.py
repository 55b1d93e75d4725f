"""A model that is split between ranks: writing its files, and running them all on this machine."""
