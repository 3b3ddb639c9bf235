"""The unit of all reading: some rows of one tensor, through a recipe."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonops._core.arrays import numpy_view
from tritonops._core.dtypes import indexable
from tritonops._core.layout import Layout
from tritonops._ops.copy.row_index import select_rows, torch_index
from tritonops._ops.images.on_cpu import augment_on_cpu
from tritonops._ops.images.recipe import Recipe
from tritonops._ops.images.reference import apply_recipe


class Selection(NamedTuple):
    """Which rows are read, and what they draw for an Augment. In a plan, tensors are layouts."""

    indices: Any = None  # a vector of row numbers, or None for all rows in order
    generator: Any = None  # a seed and a clock, the same for all selections of a call
    first: int = 0  # the position of the first sample's draw, also the same for all
    stream: int = 0  # selections of one stream get the same random bits
    sharing: int = 1  # neighbouring samples that have one draw
    lenient: bool = False  # the row -1 gives zeros
    on_host: bool = False  # NumPy may read the tensors

    def read(self, source: Tensor, recipe: Recipe) -> Tensor:
        """`recipe(source[indices])` in plain torch, in new memory."""
        index = torch_index(self.indices)
        index = index.clamp(min=0) if self.lenient else index
        if not (self.on_host and recipe.augment):
            return self.finish(select_rows(source, index), recipe)
        positions = np.arange(len(index)) // self.sharing + self.first
        rows = numpy_view(index)
        return self._cleared(
            augment_on_cpu(source, rows, recipe, self.generator, positions, self.stream)
        )

    def finish(self, rows: Tensor, recipe: Recipe) -> Tensor:
        """The same for rows that are gathered already, which it may change."""
        positions = None
        if recipe.augment:
            positions = torch.arange(len(rows), device=rows.device) // self.sharing + self.first
        return self._cleared(apply_recipe(rows, recipe, self.generator, positions, self.stream))

    def _cleared(self, batch: Tensor) -> Tensor:
        if self.lenient and self.on_host:
            numpy_view(batch)[numpy_view(self.indices) < 0] = 0
        elif self.lenient:
            indexable(batch).masked_fill_((self.indices < 0).view(-1, *[1] * (batch.dim() - 1)), 0)
        return batch


class Job(NamedTuple):
    """For a plan: `dst[...] = recipe(src[rows])`. The layouts may be views."""

    dst: Layout
    src: Layout
    rows: Selection = Selection()
    recipe: Recipe = Recipe()
