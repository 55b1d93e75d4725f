"""The vocabulary of graphs: operators, nodes, programs, sizes and tags."""
