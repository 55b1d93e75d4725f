"""The operators that are a whole layer of a model."""

from pomona.backends.decompositions.layers import detection, experts, quantized, recurrences
