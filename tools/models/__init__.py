"""A model that the user names, exported to a file of their choice or into the cache."""
