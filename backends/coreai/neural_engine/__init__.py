"""Graphs in the shape that the Neural Engine runs. Importing a module declares its forms of the operators."""

from pomona.backends.coreai.neural_engine import layers, layouts
