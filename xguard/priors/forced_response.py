"""The linear response of each value to the recent history of known forcings."""

import torch
from torch import Tensor, nn

from xguard.priors.frames import Frames, pieces
from xguard.priors.linear_systems import solve

RIDGES = (1e-6, 1e-4, 1e-2, 0.1, 1.0, 1e6)


class Response(nn.Module):
    """`weights` (features, state) multiply the drivers less `centre` (features, 1 or cells)."""

    def __init__(self, weights: Tensor, centre: Tensor) -> None:
        super().__init__()
        self.weights = nn.Buffer(weights)
        self.centre = nn.Buffer(centre)

    def forward(self, drivers: Tensor) -> Tensor:
        """Map `drivers` (frames, features, 1 or cells) to the response (frames, state)."""
        anomalies = (drivers.double() - self.centre).nan_to_num()
        repeats = self.weights.shape[1] // anomalies.shape[2]
        weights = self.weights.unflatten(1, (repeats, -1))
        return torch.einsum("tfc,fvc->tvc", anomalies, weights).flatten(1)


def fit_response(frames: Frames, cycles: Tensor) -> Response:
    """Regress each value on its own cell's drivers, beside the `cycles` (frames, terms).

    Both sides are first rid of the residual's persistence, which would pass for a response.
    """
    assert frames.drivers is not None
    centre = frames.drivers.double().nanmean(0).nan_to_num()
    ends, size = frames.ends(2), frames.values.shape[1]
    weights, fold = torch.zeros(len(centre), size, dtype=torch.float64), frames.fold[ends]
    for elements in pieces(torch.arange(size), len(frames) * (len(centre) + cycles.shape[1])):
        cells = elements % centre.shape[1]
        drivers = (frames.drivers[..., cells] - centre[:, cells]).nan_to_num().permute(2, 0, 1)
        scale = drivers.square().mean(1, keepdim=True).sqrt().clamp_min(1e-30)
        design = torch.cat([drivers / scale, cycles.expand(len(cells), -1, -1)], 2)
        values = frames.values[:, elements].T.double()[..., None]
        solution = _prewhitened(design, values, ends, fold, len(centre))
        weights[:, elements] = (solution[:, : len(centre), 0] / scale[:, 0]).T
    return Response(weights, centre)


def _prewhitened(design: Tensor, values: Tensor, ends: Tensor, fold: Tensor, free: int) -> Tensor:
    """Fit coefficients (series, terms, 1) by the method of Cochrane and Orcutt.

    The first `free` terms get a cross-validated ridge.
    """
    persistence = torch.zeros(len(design), 1, 1, dtype=torch.float64)
    ridged = (torch.arange(design.shape[2]) < free).double()

    def ridged_fit(moments: Tensor, ridge: float) -> Tensor:
        penalty = len(ends) * (ridge * ridged + 1e-9).diag()
        return solve(moments[..., :-1, :-1] + penalty, moments[..., :-1, -1:])

    def held_out_error(moments: Tensor, ridge: float) -> float:
        solution = ridged_fit(moments.sum(0) - moments, ridge)
        error = torch.cat([solution, -torch.ones_like(solution[..., :1, :])], -2)
        return float((error.mT @ moments @ error).sum(0).clamp_min(1e-300).log().sum())

    both = torch.cat([design, values - values.nanmean(1, keepdim=True)], 2)
    for _ in range(2):
        pairs = both[:, ends] - persistence * both[:, ends - 1]
        pairs = torch.where(pairs[..., -1:].isfinite(), pairs, 0)
        moments = torch.stack([pairs[:, fold == k].mT @ pairs[:, fold == k] for k in fold.unique()])
        solution = ridged_fit(moments.sum(0), min(RIDGES, key=lambda r: held_out_error(moments, r)))
        residual = both[..., -1:] - design @ solution
        lagged = (residual[:, ends] * residual[:, ends - 1]).nanmean(1, keepdim=True)
        persistence = (lagged / residual.square().nanmean(1, keepdim=True)).nan_to_num()
        persistence = persistence.clamp(-0.99, 0.99)
    return solution
