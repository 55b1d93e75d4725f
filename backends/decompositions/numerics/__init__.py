"""Complex numbers, Fourier transforms and linear algebra."""

from pomona.backends.decompositions.numerics import fourier, linalg, pairs
