"""Solve stacks of dense linear systems, on any number of threads.

Once `torch.set_num_threads` has asked for several threads, torch's own LU factorisation of a stack
of matrices with over about 150 rows gives wrong pivots on a CPU, or hangs. NumPy's does not.
"""

import numpy as np
import torch
from torch import Tensor


def solve(matrices: Tensor, columns: Tensor) -> Tensor:
    solution = np.linalg.solve(matrices.numpy(force=True), columns.numpy(force=True))
    return torch.from_numpy(solution).to(matrices)


def invert(matrices: Tensor) -> Tensor:
    """Invert one at a time, since in a tight loop NumPy's threads would compete with torch's."""
    return torch.stack([torch.linalg.inv(matrix) for matrix in matrices])
