from unittest.mock import patch

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def dot_as_on_a_card():
    """Triton's interpreter calls BLAS, which rounds a row by its place in the tile. A card treats all rows alike."""
    with patch.object(np, "matmul", lambda a, b, dtype=None: (a[:, :, None] * b).sum(1, dtype=dtype)):
        yield
