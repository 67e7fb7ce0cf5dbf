"""Preconditioned conjugate gradients, for many right-hand sides at once."""

from collections.abc import Callable

import torch
from torch import Tensor

RELATIVE_RESIDUAL = 1e-3
MOST_ITERATIONS = 1000


def conjugate_gradients(
    product: Callable[[Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor],
    target: Tensor,
    steps: int | None = None,
) -> Tensor:
    """Solve M x = b for each row b of `target` (batch, count).

    `product` multiplies by M, and `precondition` by an approximation of its inverse. With `steps`,
    the solver stops after that many whether or not it has converged. Each row stops on its own, so
    no row affects another.
    """

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(1, keepdim=True)

    solution, residual = torch.zeros_like(target), target
    direction = precondition(residual)
    size = first_size = dot(residual, direction)
    for _ in range(steps or MOST_ITERATIONS):
        unfinished = size > RELATIVE_RESIDUAL**2 * first_size
        if not bool(unfinished.any()):
            return solution
        image = product(direction)
        length = torch.where(unfinished, size / dot(direction, image), 0)
        solution, residual = solution + length * direction, residual - length * image
        preconditioned = precondition(residual)
        previous, size = size, dot(residual, preconditioned)
        direction = preconditioned + torch.where(unfinished, size / previous, 0) * direction
    if not steps and bool((size > 0.03**2 * first_size).any()):
        raise FloatingPointError(
            f"The update from {target.shape[1]} observations of one frame did not converge. They "
            "are too dense for so small an error: thin them, or give a larger error=."
        )
    return solution
