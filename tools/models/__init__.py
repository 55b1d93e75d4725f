"""A model that the user names: exporting it, to their file or into the cache, and guarding its files meanwhile."""
