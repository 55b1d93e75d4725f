"""Round a matrix to a few values for each group of rows, so that a palette holds it exactly."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pomona.frontends.quantization.rounding import ROUNDED_AT_ONCE, Sensitivity, with_feedback
from pomona.frontends.quantization.selection import Weight


@dataclass(frozen=True)
class Tables:
    """The palettes that a module is about to get: one for each `rows` rows, in weights of `least` elements or more."""

    # From rows, and the cost of a squared error in each column, to the rising values that serve them best.
    best: Callable[[Tensor, Tensor], Tensor]
    rows: int
    least: int

    def of(self, module: nn.Module) -> "dict[Weight, PalettizedMatrix]":
        looked_up = {id(each.weight) for each in module.modules() if isinstance(each, nn.Embedding)}
        linears = {id(each.weight): each.weight for each in module.modules() if isinstance(each, nn.Linear)}
        fitting = (each for each in linears.values() if each.numel() >= self.least and len(each) % self.rows == 0)
        return {
            Weight([], x, 0, self.rows, False, id(x) in looked_up, True): PalettizedMatrix(x.detach(), self)
            for x in fitting
        }


@dataclass(frozen=True)
class PalettizedMatrix:
    """A matrix that is rounded where it lies."""

    values: Tensor
    tables: Tables

    def __getitem__(self, rows: Any) -> "PalettizedMatrix":
        return replace(self, values=self.values[rows])

    def unpack(self) -> Tensor:
        return self.values

    def pack(self, matrix: Tensor, sensitivity: Sensitivity | None = None) -> None:
        """With nothing to go by, it is left to the palette's own k-means."""
        if not sensitivity:
            return
        height = max(ROUNDED_AT_ONCE // (matrix.shape[1] * self.tables.rows), 1) * self.tables.rows
        for start in range(0, len(matrix), height):
            self.values[start : start + height] = self._rounded(matrix[start : start + height], sensitivity)

    def _rounded(self, rows: Tensor, sensitivity: Sensitivity) -> Tensor:
        groups = rows.split(self.tables.rows)
        tables = torch.stack([self.tables.best(each, sensitivity.cost) for each in groups]).to(rows.dtype).float()
        borders, result = (tables[:, 1:] + tables[:, :-1]) / 2, rows.new_empty(rows.shape[::-1])

        def nearest(column: int, wanted: Tensor) -> Tensor:
            result[column] = values = tables.gather(1, torch.searchsorted(borders, wanted.view(len(groups), -1))).view(
                -1
            )
            return values

        with_feedback(rows, sensitivity, nearest)
        return result.T
