"""ExecuTorch's own kernels as an operator table: what they get right, and the repairs for the rest."""

from pomona.backends.fallback import kernels, repairs, sums  # They fill the table.
from pomona.backends.fallback.edge import EDGE
from pomona.backends.fallback.table import TABLE
