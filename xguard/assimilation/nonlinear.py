"""Nonlinear observation operators, such as wind speed: linearisation and Gauss-Newton steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from xguard.assimilation import linalg
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.krylov import conjugate_gradients
from xguard.priors.covariance import Covariance, Normal

MOST_NEWTON_STEPS = 12
SETTLED = 0.02  # A smaller change in twice the negative log posterior is not worth another step.


class _Tangent:
    """The slopes of a nonlinear operator at each of `states` (batch, size).

    `predicted` is NaN, and the slopes zero, where the function is not defined.
    """

    def __init__(self, likelihood: Likelihood, states: Tensor) -> None:
        assert likelihood.nonlinear is not None
        variables = likelihood.nonlinear.offset.shape[1]
        self.slot = (
            likelihood.rows * variables
            + likelihood.columns // likelihood.nonlinear.cells % variables
        )
        terms = states[:, likelihood.columns] * likelihood.weights
        sums = terms.new_zeros(len(states), len(likelihood) * variables).index_add(
            1, self.slot, terms
        )
        self.inputs = sums.unflatten(1, (-1, variables))
        with torch.enable_grad():
            inputs = self.inputs.double().requires_grad_()
            predicted = likelihood.nonlinear(inputs)
            (slopes,) = torch.autograd.grad(predicted.sum(), inputs)
        self.predicted = predicted.detach().float().nan_to_num(torch.nan, torch.nan, torch.nan)
        defined = self.predicted.isfinite()[..., None]
        self.slopes = torch.where(defined, slopes.float().nan_to_num(0, 0, 0), 0)


def tangent(likelihood: Likelihood, states: Tensor) -> tuple[Likelihood, Tensor]:
    """Linearise at each of `states` (batch, size), and also return what is predicted there."""
    if likelihood.nonlinear is None:
        return likelihood, likelihood(states)
    near = _Tangent(likelihood, states)
    weights = likelihood.weights * near.slopes.flatten(1)[:, near.slot]
    return replace(likelihood, weights=weights), near.predicted


def linearised(likelihood: Likelihood, samples: Tensor) -> Likelihood:
    """Linearise statistically, by the mean slope over `samples` (members, size).

    What that cannot explain is added to the error, unless the error is yet to be estimated.
    """
    if likelihood.nonlinear is None:
        return likelihood
    near = _Tangent(likelihood, samples)
    slopes = near.slopes.mean(0)
    remainder = near.predicted - (slopes * near.inputs).sum(-1)
    remainder = torch.where(likelihood.nonlinear.function < 0, 0, remainder)
    offset = remainder.nanmean(0).nan_to_num()
    unexplained = (remainder - offset).square().nanmean(0).nan_to_num()
    return replace(
        likelihood,
        weights=likelihood.weights * slopes.flatten()[near.slot],
        values=torch.where(slopes.any(1), likelihood.values - offset, 0),
        variance=likelihood.variance + unexplained * (likelihood.unknown < 0),
        nonlinear=None,
    )


class Linearised(NamedTuple):
    """What is `predicted` at some frames, and the `pull` C⁻¹ (x - start) after a whole step."""

    predicted: Tensor
    pull: Tensor


def gauss_newton(
    start: Tensor,
    times_covariance: Callable[[Tensor], Tensor],
    linearise: Callable[[Tensor], Linearised],
    predict: Callable[[Tensor], Tensor],
    neg_log_likelihood: Callable[[Tensor, Tensor], Tensor],
    rounds: int,
) -> Tensor:
    """Find the most likely `start` + C pull, where C is the prior's covariance.

    `neg_log_likelihood` is twice that of the observations, given a prediction and where the last
    one was defined. Each member's step is halved until it gains, and ends once it has settled, so
    none affects another.
    """
    frame, pull, length = start, torch.zeros_like(start), torch.ones_like(start[:, :1])

    def cost(frame: Tensor, pull: Tensor, predicted: Tensor) -> Tensor:
        innovation = neg_log_likelihood(predicted, ~near.predicted.isnan())
        return (innovation + (pull * (frame - start)).sum(1))[:, None]

    for _ in range(rounds):
        near = linearise(frame)
        new_pull = torch.lerp(pull, near.pull, length)
        trial = start + times_covariance(new_pull)
        gain = cost(frame, pull, near.predicted) - cost(trial, new_pull, predict(trial))
        frame, pull = torch.where(gain > 0, trial, frame), torch.where(gain > 0, new_pull, pull)
        length = torch.where(gain > 0, 2 * length, length / 2).clamp_max(1)
        if not bool((length := length * ~(gain.abs() < SETTLED)).any()):
            break
    return frame


def most_likely(
    likelihood: Likelihood, covariance: Covariance, share: float, start: Tensor, normal: Normal
) -> Tensor:
    """Draw by randomised maximum likelihood, which is Matheron's rule for a linear operator.

    Each member moves to the most likely frame under N(its `start`, share Q), given its own
    perturbed observations.
    """
    targets = likelihood.values + likelihood.errors(normal)
    variance = likelihood.variance + likelihood.shared.square().sum(1)
    linear = ProjectedCovariance(linearised(likelihood, start), covariance)
    precondition = linalg.preconditioner([(share, linear)])

    def linearise(frame: Tensor) -> Linearised:
        local, predicted = tangent(likelihood, frame)
        innovation = (targets - predicted).nan_to_num() + local(frame - start)
        product = linalg.product([(share, ProjectedCovariance(local, covariance))])
        weights = conjugate_gradients(product, precondition, innovation.double())
        return Linearised(predicted, local.adjoint(weights))

    def neg_log_likelihood(predicted: Tensor, defined: Tensor) -> Tensor:
        return torch.where(defined, (targets - predicted) ** 2 / variance, 0).sum(1)

    return gauss_newton(
        start,
        lambda pull: share * covariance(pull),
        linearise,
        lambda frame: tangent(likelihood, frame)[1],
        neg_log_likelihood,
        MOST_NEWTON_STEPS,
    )
