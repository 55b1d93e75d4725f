"""From an exported program to its partitions, for any backend."""
