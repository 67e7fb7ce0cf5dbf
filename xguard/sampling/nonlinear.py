"""Observations that are a function of the interpolated variables, such as wind speed."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance, Normal
from xguard.priors.krylov import conjugate_gradients
from xguard.sampling import conditioning
from xguard.sampling.conditioning import Observed
from xguard.sampling.measurement import Measurement

MOST_STEPS = 12
SETTLED = 0.02  # a change in twice the negative log posterior that is not worth another step


class _Tangent:
    """A measurement near each of `states` (batch, size).

    `predicted` is NaN, and the slopes zero, where the function is not defined.
    """

    def __init__(self, seen: Measurement, states: Tensor) -> None:
        assert seen.link is not None
        variables = seen.link.offset.shape[1]
        self.slot = seen.rows * variables + seen.columns // seen.link.cells % variables
        terms = states[:, seen.columns] * seen.weights
        sums = terms.new_zeros(len(states), len(seen) * variables).index_add(1, self.slot, terms)
        self.inputs = sums.unflatten(1, (-1, variables))
        with torch.enable_grad():
            inputs = self.inputs.double().requires_grad_()
            predicted = seen.link(inputs)
            (slopes,) = torch.autograd.grad(predicted.sum(), inputs)
        self.predicted = predicted.detach().float().nan_to_num(torch.nan, torch.nan, torch.nan)
        defined = self.predicted.isfinite()[..., None]
        self.slopes = torch.where(defined, slopes.float().nan_to_num(0, 0, 0), 0)


def tangent(seen: Measurement, states: Tensor) -> tuple[Measurement, Tensor]:
    """The slopes of `seen` at each of `states` (batch, size), and what it predicts there."""
    if seen.link is None:
        return seen, seen(states)
    near = _Tangent(seen, states)
    weights = seen.weights * near.slopes.flatten(1)[:, near.slot]
    return replace(seen, weights=weights), near.predicted


def linearised(seen: Measurement, samples: Tensor) -> Measurement:
    """The linear measurement that best stands for `seen` over `samples` (members, size).

    What it cannot explain is added to the error, unless that is yet to be estimated.
    """
    if seen.link is None:
        return seen
    near = _Tangent(seen, samples)
    slopes = near.slopes.mean(0)
    remainder = near.predicted - (slopes * near.inputs).sum(-1)
    remainder = torch.where(seen.link.function < 0, 0, remainder)
    offset = remainder.nanmean(0).nan_to_num()
    unexplained = (remainder - offset).square().nanmean(0).nan_to_num()
    return replace(
        seen,
        weights=seen.weights * slopes.flatten()[near.slot],
        values=torch.where(slopes.any(1), seen.values - offset, 0),
        variance=seen.variance + unexplained * (seen.unknown < 0),
        link=None,
    )


class Linearised(NamedTuple):
    """Near some frames: what is `predicted`, and the `pull` after a whole Gauss-Newton step."""

    predicted: Tensor
    pull: Tensor


def gauss_newton(
    start: Tensor,
    spread: Callable[[Tensor], Tensor],
    linearise: Callable[[Tensor], Linearised],
    predict: Callable[[Tensor], Tensor],
    surprise: Callable[[Tensor, Tensor], Tensor],
    rounds: int,
) -> Tensor:
    """The most likely `start` + C pull, where `spread` multiplies by the prior's covariance C.

    `surprise` is that of the observations, given a prediction and where the last was defined. Each
    member's step is halved until it gains, and ends once it has settled, so none affects another.
    """
    frame, pull, length = start, torch.zeros_like(start), torch.ones_like(start[:, :1])

    def cost(frame: Tensor, pull: Tensor, predicted: Tensor) -> Tensor:
        misfit = surprise(predicted, ~near.predicted.isnan())
        return (misfit + (pull * (frame - start)).sum(1))[:, None]

    for _ in range(rounds):
        near = linearise(frame)
        new_pull = torch.lerp(pull, near.pull, length)
        trial = start + spread(new_pull)
        gain = cost(frame, pull, near.predicted) - cost(trial, new_pull, predict(trial))
        frame, pull = torch.where(gain > 0, trial, frame), torch.where(gain > 0, new_pull, pull)
        length = torch.where(gain > 0, 2 * length, length / 2).clamp_max(1)
        if not bool((length := length * ~(gain.abs() < SETTLED)).any()):
            break
    return frame


def most_likely(
    seen: Measurement, covariance: Covariance, share: float, start: Tensor, normal: Normal
) -> Tensor:
    """Randomised maximum likelihood, which is Matheron's rule if the function is linear.

    Each member moves to the most likely frame under N(its `start`, share Q), given its own
    perturbed observations.
    """
    targets = seen.values + seen.errors(normal)
    variance = seen.variance + seen.shared.square().sum(1)
    linear = Observed(linearised(seen, start), covariance)
    precondition = conditioning.preconditioner([(share, linear)])

    def linearise(frame: Tensor) -> Linearised:
        local, predicted = tangent(seen, frame)
        misfit = (targets - predicted).nan_to_num() + local(frame - start)
        product = conditioning.product([(share, Observed(local, covariance))])
        weights = conjugate_gradients(product, precondition, misfit.double())
        return Linearised(predicted, local.adjoint(weights))

    def surprise(predicted: Tensor, defined: Tensor) -> Tensor:
        return torch.where(defined, (targets - predicted) ** 2 / variance, 0).sum(1)

    return gauss_newton(
        start,
        lambda pull: share * covariance(pull),
        linearise,
        lambda frame: tangent(seen, frame)[1],
        surprise,
        MOST_STEPS,
    )
