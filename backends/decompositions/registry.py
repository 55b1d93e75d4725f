"""The table that holds the shared decompositions."""

from pomona.backends.table import OperatorTable

SHARED = OperatorTable("shared", set())
decomposition = SHARED.decomposition
