"""A reduced-rank Kalman filter: the exact error covariance of a prior's leading linear modes.

The errors of a noisy system fill far more directions than an ensemble has members, and a gain from
their sample covariance wastes much of what the observations say. This one has no sampling noise,
but knows nothing of the flow of the day.
"""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance, cholesky
from xguard.priors.autoregression import shifted
from xguard.priors.base import Prior

WHOLE_STATE = 512  # A state of up to this many values needs no reduction.
MOST_MODES, FEWEST_MODES = 192, 128
HISTORY_VALUES = 1024  # This bounds the number of modes times that of the frames of history.
BASIS_VALUES = 2**22
MOST_VALUES = 2**24  # This bounds the covariance's size, and lets it reach at least 32 frames back.
LEAST_CAPTURED = 0.5  # The modes must hold this share of the climate's variance.
MOST_OBSERVED = 2000  # A frame with more observations than this leaves little error to carry over.
# The variance is kept below this multiple of the climate's, since leaving modes out can make the
# rest unstable.
LARGEST_VARIANCE = 4.0
BLEND_WEIGHTS = (0.0, 0.2, 0.5, 1.0)
JITTER = 1e-5  # The noise grows by this share, against rounding where observations are exact.

_modes: WeakKeyDictionary[Prior, dict[int, Modes | None]] = WeakKeyDictionary()


class Modes:
    """The prior's linear dynamics and its noise on an orthonormal `basis` (modes, state)."""

    def __init__(self, prior: Prior, basis: Tensor) -> None:
        self.basis, self.rank, self.memory = basis, len(basis), prior.memory
        self.shares = blend_weights(prior)
        # These are the basis and its product with Q, side by side, as (state, 2 * modes).
        self.table = torch.cat([basis, prior.covariance(basis)]).T.contiguous()
        noise = (basis @ self.table[:, self.rank :]).double()
        self.noise = (noise + noise.T) / 2 + JITTER * noise.diag().diag()
        self.ceiling = LARGEST_VARIANCE * float(prior.geometry.active.sum())
        order = prior.order
        alone = (F.pad(basis[:, None], (0, 0, k, order - 1 - k)) for k in range(order))
        self.dynamics = torch.cat([prior.linear(frames) @ basis.T for frames in alone]).double()

    @cached_property
    def climate(self) -> Tensor:
        """The stationary covariance of a history, as far as the prior's memory reaches."""
        size = len(self.dynamics)
        shift = torch.eye(size).to(self.noise)[:, self.rank :]
        step = torch.cat([shift, self.dynamics], 1)
        total = F.pad(self.noise, (size - self.rank, 0) * 2)
        # Each pass doubles the number of terms of the Lyapunov series.
        for _ in range((self.memory + size // self.rank).bit_length()):
            if float(total[-self.rank :, -self.rank :].trace()) > self.ceiling:
                break
            total, step = total + step.T @ total @ step, step @ step
        return total

    def like(self, history: Tensor) -> Tensor:
        """Return the climate's covariance, shrunk to the spread of each frame of `history`."""
        size, rank = len(self.dynamics), self.rank
        anomalies = (history - history[:1])[:, -(size // rank) :] @ self.basis.T
        spread = anomalies.double().var(0).sum(1)
        if not bool(spread.any()):
            return spread.new_zeros(size, size)
        factor = (spread / self.climate[-rank:, -rank:].trace()).sqrt().repeat_interleave(rank)
        return factor[:, None] * self.climate * factor

    def forecast(self, errors: Tensor, frames: int) -> Tensor:
        """Append the next frame's mean to `errors`, after at least `frames` frames on both axes."""
        size, rank = self.dynamics.shape
        rows, columns = (max(0, frames * rank - own) for own in errors.shape)
        total = F.pad(errors, (columns, rank, rows, rank))
        total[:-rank, -rank:] = cross = total[:-rank, -size - rank : -rank] @ self.dynamics
        total[-rank:, :-rank] = cross[rank - total.shape[1] :].T
        own = self.dynamics.T @ cross[-size:]
        total[-rank:, -rank:] = (own + own.T) / 2
        return total


def blend_weights(prior: Prior) -> list[float]:
    """Return the weights that the ensemble may have beside this filter, which is linear."""
    # Where it is dry an intermittent field has no error at all, which no linear filter can know.
    linearity = 0 if prior.intermittent else prior.linearity
    least = min(BLEND_WEIGHTS, key=lambda weight: abs(1 - linearity - weight))
    return [max(weight, least) for weight in BLEND_WEIGHTS]


def modes_of(prior: Prior, frames: int) -> Modes | None:
    """Return the modes for a history of so many `frames`, or None if a few do not describe it."""
    known = _modes.setdefault(prior, {})
    if frames not in known:
        basis = _basis(prior, frames) if blend_weights(prior)[0] < 1 else None
        known[frames] = None if basis is None else Modes(prior, basis)
    return known[frames]


def _basis(prior: Prior, frames: int) -> Tensor | None:
    """Find the leading patterns of the noise and of what it grows into, by subspace iteration."""
    active = prior.geometry.active.flatten()
    rank = min(MOST_MODES, HISTORY_VALUES // frames, BASIS_VALUES // len(active))
    if int(active.sum()) <= min(WHOLE_STATE, HISTORY_VALUES // frames, BASIS_VALUES // len(active)):
        return F.one_hot(active.nonzero()[:, 0], len(active)).float()
    if rank < FEWEST_MODES:
        return None
    generator = torch.Generator().manual_seed(0)

    def normal(count: int) -> Tensor:
        return torch.randn(rank, count, generator=generator).to(active.device)

    history, grown = normal(1).new_zeros(rank, prior.order, len(active)), []
    for step in range(32):
        history = shifted(history, prior.linear(history) + prior.covariance.sample(normal))
        if step % 4 == 3:
            grown.append(history[:, -1].clone())
    samples = torch.cat(grown)
    samples /= samples.norm()
    basis, noise_variance = grown[-1], prior.covariance.variance().sum()
    for _ in range(3):
        image = prior.covariance(basis) / noise_variance + basis @ samples.T @ samples
        q, r = torch.linalg.qr(image.T)
        basis = (q * r.diag().sign()).T * active  # This gives the same signs on every machine.
    return basis if float((samples @ basis.T).square().sum()) >= LEAST_CAPTURED else None


@dataclass(frozen=True)
class ReducedRankFilter:
    """The covariance `errors`, in `modes`, of some past frames with the last few of them.

    Frames run from the oldest along both axes, and end in a forecast without its noise. The next
    step needs only the latest of them, whose numbers on the two axes are `kept`.
    """

    modes: Modes
    errors: Tensor
    kept: tuple[int, int]

    def analysis(
        self, projected: ProjectedModes | None = None, noise: ProjectedCovariance | None = None
    ) -> Tensor:
        """Return the kept `errors` once the noise is added and these observations are used."""
        rank = self.modes.rank
        errors = self.errors[-self.kept[0] * rank :, -self.kept[1] * rank :].clone()
        multiple = noise.covariance.multiple if noise else 1
        errors[-rank:, -rank:] += multiple * self.modes.noise
        if projected and noise:
            cross = projected.cross[-len(errors) :].clone()
            cross[-rank:] += multiple * projected.noise_cross
            root = cholesky([(1.0, noise), (1.0, projected)])
            whitened = torch.linalg.solve_triangular(root.T, cross, upper=True, left=False)
            errors.addmm_(whitened, whitened[-errors.shape[1] :].T, alpha=-1)
        excess = errors[-rank:, -rank:].trace() / self.modes.ceiling
        return errors.div_(excess.clamp_min(1))


class ProjectedModes:
    """A P Aᵀ, for the forecast covariance P of a reduced-rank filter."""

    def __init__(self, likelihood: Likelihood, reduced: ReducedRankFilter) -> None:
        self.likelihood, self.basis = likelihood, reduced.modes.basis
        self.shares, size = reduced.modes.shares, self.basis.shape[1]
        backs, rank = reversed(range(likelihood.size // size)), len(self.basis)
        seen = [likelihood.of_frame(k, size).of_table(reduced.modes.table).T for k in backs]
        operator = torch.cat([own[:rank] for own in seen]).double()
        self.noise_cross = seen[-1][rank:]
        self.cross = reduced.errors[:, -len(operator) :] @ operator
        self.matrix = operator.T @ self.cross[-len(operator) :]

    def __call__(self, values: Tensor) -> Tensor:
        return values @ self.matrix

    def where(self, keep: Tensor) -> ProjectedModes:
        """Select the observations for which `keep` (count,) is True."""
        other = copy(self)
        other.likelihood, other.matrix = self.likelihood.where(keep), self.matrix[keep][:, keep]
        other.cross, other.noise_cross = self.cross[:, keep], self.noise_cross[:, keep]
        return other

    def among(self, rows: Tensor) -> Tensor:
        return self.matrix[rows[:, None], rows]

    def increments(self, weights: Tensor) -> Tensor:
        """Return P Aᵀ w as (batch, frames, state). The last frame is the forecast."""
        return (weights @ self.cross.T).float().unflatten(1, (-1, len(self.basis))) @ self.basis
