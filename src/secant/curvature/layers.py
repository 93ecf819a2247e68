"""The flat parameter vector viewed as layers: matrices with one row per output, and the bias as an extra column."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from secant.linalg.host import Array

# A matrix with more columns and fewer rows than these is flattened, since its input factor would be as large as itself.
_WIDE_COLUMN_COUNT, _MIN_ROW_COUNT = 4096, 16
_MIN_VECTOR_RMS = 0.5  # a bias often starts at zero, so a 1-D layer's scale assumes at least this root mean square


@dataclass(frozen=True)
class LayerShape:
    rows: int
    local_rows: int  # on this rank
    inputs: int
    bias: bool
    is_vector: bool  # a 1-D tensor, such as the gain of a normalisation layer

    @property
    def columns(self) -> int:
        return self.inputs + self.bias

    @property
    def entries(self) -> int:
        return self.rows * self.columns

    def split_weight_and_bias(self, layer: Tensor) -> list[Tensor]:
        """Return views of the weight and of the bias, if any, each of shape (..., local_rows, width)."""
        widths = (self.inputs, 1) if self.bias else (self.inputs,)
        parts = layer.split_with_sizes([self.local_rows * width for width in widths], -1)
        return [part.unflatten(-1, (self.local_rows, width)) for part, width in zip(parts, widths, strict=True)]


class Layers:
    """The layers of a model, inferred from the shapes of its parameters."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], local_shapes: Sequence[tuple[int, ...]]) -> None:
        self.shapes: list[LayerShape] = []
        self.first_tensor_indices: list[int] = []
        index = 0
        while index < len(shapes):
            (rows, *input_dims), local_rows = shapes[index], local_shapes[index][0]
            inputs = math.prod(input_dims)
            if rows < _MIN_ROW_COUNT and inputs > _WIDE_COLUMN_COUNT:
                shape = LayerShape(rows * inputs, local_rows * inputs, 1, bias=False, is_vector=False)
            else:
                # A normalisation layer has two vectors, so this layer has a bias if an odd number of vectors follows.
                vector_count = len(list(takewhile((rows,).__eq__, shapes[index + 1 : index + 5])))
                shape = LayerShape(rows, local_rows, inputs, inputs > 0 and vector_count % 2 == 1, not input_dims)
            if rows * inputs:
                self.shapes.append(shape)
                self.first_tensor_indices.append(index)
            index += 1 + shape.bias
        self._sizes = [shape.local_rows * shape.columns for shape in self.shapes]

    def compute_reference_norms(self) -> tuple[Array, Array]:
        """Return each layer's minimum scale, and about half its norm under torch's default initialisation."""
        rows, columns, is_vector = np.array([(s.rows, s.columns, s.is_vector) for s in self.shapes], float).T
        return _MIN_VECTOR_RMS * np.sqrt(rows * columns) * is_vector, 0.3 * np.sqrt(rows * columns / (columns + 16))

    def split(self, vectors: Tensor) -> list[Tensor]:
        """Return one view of `vectors` per layer."""
        return list(vectors.split_with_sizes(self._sizes, -1))

    def compute_dots(self, left: Tensor, right: Tensor) -> Tensor:
        """Return this rank's part of each layer's inner product."""
        return torch.stack([a.dot(b) for a, b in zip(self.split(left), self.split(right), strict=True)])
