"""The error of a prior's own mean and trend, which lasts, and so adds up over a forecast."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xguard.priors.autoregression import Autoregression
from xguard.priors.climatology import harmonics
from xguard.priors.covariance import Covariance, Normal
from xguard.priors.frames import WORKSPACE, Frames

PATTERNS = 16


class ParameterError(nn.Module):
    """Each member adds ξ (√h `constant` + (year - `centre`) `growing`) to every step.

    Both are (patterns, state), and ξ is the member's own standard normal draw. h is the season's
    `leverage`, under the `posterior` of the annual terms.
    """

    def __init__(
        self, constant: Tensor, growing: Tensor, centre: Tensor, posterior: Tensor
    ) -> None:
        super().__init__()
        self.constant = nn.Buffer(constant.contiguous())
        self.growing = nn.Buffer(growing.contiguous())
        self.centre, self.posterior = nn.Buffer(centre), nn.Buffer(posterior.contiguous())

    def forward(self, phase: Tensor, normal: Normal) -> Tensor:
        draws = normal(len(self.constant) + len(self.growing))
        constant, growing = draws.split([len(self.constant), len(self.growing)], 1)
        size = leverage(self.posterior, phase).sqrt().float()[..., None]
        cycle = (constant @ self.constant).unflatten(1, (len(self.posterior), -1)) * size
        return cycle.flatten(1) + ((phase[:, :1] - self.centre).float() * growing) @ self.growing


def leverage(posterior: Tensor, phase: Tensor) -> Tensor:
    """Return the variance of the fitted cycle over that of white noise, as (frames, variables)."""
    design = harmonics(phase[:, 0].double(), posterior.shape[1] // 2)
    return torch.einsum("ti,vij,tj->tv", design, posterior, design)


def parameter_error(
    dynamics: Autoregression,
    covariance: Covariance,
    posterior: Tensor,
    slopes: Tensor,
    centre: Tensor,
) -> ParameterError:
    """Build the error of a fit whose trend has the error factor `slopes`.

    In z_t = a(t) + Φ z + q, the fitted a has the covariance h Q. A mean that is off by δ is the
    same as a step that is off by (1 - Φ) δ.
    """
    generator = torch.Generator().manual_seed(0)
    draws = covariance.sample(lambda count: torch.randn(PATTERNS, count, generator=generator))
    constant = F.normalize(draws, dim=0, eps=1e-30) * covariance.variance().sqrt()
    held = slopes[:, None].expand(-1, dynamics.order, -1)
    growing = slopes - dynamics(held) if len(slopes) else slopes
    return ParameterError(constant, growing, centre, posterior)


def lost_persistence(frames: Frames, residuals: Tensor, posterior: Tensor) -> Tensor:
    """Return the share of persistence that least squares loses (Marriott and Pope, 1954).

    Fitting k slow terms to n frames of red noise lowers its correlation ρ by (k (1 + ρ) + 2 ρ) / n.
    The bias comes from the noise, so it is less where the dynamics explain more than ρ does.
    """
    ends, variables = frames.ends(2), len(posterior)
    ends = ends[:: 1 + len(ends) * frames.values.shape[1] // WORKSPACE]

    def mean(values: Tensor) -> Tensor:
        return values.mean(0).view(variables, -1).mean(1)

    now, before = frames.values[ends], frames.values[ends - 1]
    variance = mean(now**2 + before**2).clamp_min(1e-30) / 2
    rho = (mean(now * before) / variance).clamp(-0.999, 0.999)
    noise = torch.linalg.vector_norm(residuals, dim=0)[None] ** 2 / len(residuals)
    noise = (mean(noise) / variance / (1 - rho**2)).clamp_max(1)
    terms = leverage(posterior, frames.phase).sum(0).float()
    bias = noise * (terms * (1 + rho) + 2 * rho) / len(frames)
    # The formula holds only while the bias is small, so the memory is at most doubled.
    return (bias / (1 - rho)).clamp(0, 0.5)
