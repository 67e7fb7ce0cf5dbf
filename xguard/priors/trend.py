"""A linear trend in the mean, where years that it was not fitted to bear it out."""

import torch
from torch import Tensor, nn

from xguard.priors.frames import FOLDS, Frames, pieces

LOCAL_SHARES = (0.0, 0.5, 1.0)  # A cell keeps one of these of its difference from the mean slope.


class Trend(nn.Module):
    """The `slope` (state,) of the mean in a year. The trend is zero at the year `centre`."""

    def __init__(self, slope: Tensor, centre: Tensor) -> None:
        super().__init__()
        self.slope, self.centre = nn.Buffer(slope), nn.Buffer(centre)

    def forward(self, phase: Tensor) -> Tensor:
        return (phase[..., :1] - self.centre) * self.slope


def fit_trend(
    frames: Frames, cycles: tuple[Tensor, Tensor], variables: int
) -> tuple[Trend, Tensor] | None:
    """Regress complete `frames` on time, beside the `cycles`, a design matrix and its smoother.

    The years are cut into consecutive folds, so that a slow swing does not pass for a trend. This
    also returns the slope's error, as a factor (folds, state) of its jackknife covariance.
    """
    years, (design, smoother) = frames.phase[:, 0], cycles
    counted, year = (years - years.min() + 1e-6).floor().unique(return_inverse=True)
    if len(counted) < FOLDS:
        return None
    member = (year * FOLDS // len(counted) == torch.arange(FOLDS)[:, None]).double()
    time = years - years.mean()
    time = time - design @ (smoother @ time)
    weights = torch.cat([member, member * time])
    weights = weights - weights @ design @ smoother  # This takes the cycles out of the values.
    columns = pieces(torch.arange(frames.values.shape[1]), len(frames))
    sums = torch.cat([weights @ frames.values[:, own].double() for own in columns], 1)
    varies = frames.values.amax(0) > frames.values.amin(0)
    powers = (member @ time[:, None] ** torch.arange(3)).T[..., None]

    slope, error = torch.zeros_like(sums[0]), torch.zeros_like(sums[:FOLDS])
    for field in torch.arange(len(slope)).chunk(variables):
        if len(own := field[varies[field]]):
            slope[own], error[:, own] = _of_one_field(*powers, *sums[:, own].chunk(2))
    return (Trend(slope, years.mean()), error) if bool(slope.any()) else None


def _of_one_field(n: Tensor, t: Tensor, tt: Tensor, y: Tensor, ty: Tensor) -> tuple[Tensor, Tensor]:
    """Choose the slope from the sums of 1, t, t², y and t y, each (folds, 1 or cells)."""
    rest_n, rest_t, rest_tt, rest_y, rest_ty = (a.sum(0) - a for a in (n, t, tt, y, ty))
    centre, level = rest_t / rest_n, rest_y / rest_n
    slopes = (rest_ty - centre * rest_y) / (rest_tt - centre * rest_t)
    cross, square = ty - centre * y - level * (t - centre * n), tt - 2 * centre * t + centre**2 * n

    def shrunk(slope: Tensor, share: float) -> Tensor:
        return torch.lerp(slope.mean(-1, keepdim=True), slope, share)

    def gains(share: float) -> Tensor:
        """Return how much each held-out fold's squared error falls."""
        slope = shrunk(slopes, share)
        return (slope * (2 * cross - slope * square)).sum(1)

    best = max(LOCAL_SHARES, key=lambda share: float(gains(share).sum()))
    # The gain must exceed its own standard error, since a false trend is carried ever further.
    borne_out = gains(best).mean() > gains(best).std() / FOLDS**0.5
    error = (slopes - slopes.mean(0)) * (1 - 1 / FOLDS) ** 0.5
    return shrunk(ty.sum(0) / tt.sum(), best) * borne_out, error * borne_out
