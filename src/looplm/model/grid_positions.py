"""The position vectors of a grid's cells."""

import math

import torch
from torch import Tensor


def cell_vectors(table: Tensor, counts: list[int], box: int | None, cells: int) -> Tensor:
    """[cell, width]. The table has `counts` vectors: for the columns, then the rows, then the boxes of side `box`."""
    of_columns, of_rows, of_boxes = table.float().split(counts)
    columns = len(of_columns)
    cell = torch.arange(cells, device=table.device)
    row = cell // columns
    column = cell % columns
    vectors = of_columns[column] + of_rows[row]
    if box:
        boxes_across = math.ceil(columns / box)
        vectors = vectors + of_boxes[row // box * boxes_across + column // box]
    return vectors
