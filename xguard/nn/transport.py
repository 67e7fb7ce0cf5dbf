"""Semi-Lagrangian transport: move fields by a displacement, and find that displacement.

Fields are (batch, channels, rows, columns). A displacement has two channels, which count the cells
along the rows' axis and along the columns' axis from a cell to the place that its value comes from.
"""

import math
from functools import lru_cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xguard.nn.edges import Edges, continued

# A substep moves the field by about this many cells, unless that would take too many.
COURANT, MOST_SUBSTEPS = 1.0, 3
SCALES = (20.0, 10.0, 5.0, 2.5, 1.25, 0.6)  # The wind follows the field smoothed over these cells.
DECAY_KNOTS = 16  # Each of so many wavenumbers has its own rate of decay.
HALO = 8  # Fields are continued by this many cells, for the filters and for paths over a pole.
LANCZOS = 4  # The filter that doubles the resolution reaches this many cells.
# Each pass of the search for motion smooths the frames, and pools the evidence, over so many cells.
PASSES = ((3.0, 30.0), (1.5, 12.0), (0.8, 7.0), (0.8, 5.0))
DAMPING = 0.15  # A pass hardly moves where gradients have less than this share of their usual size.


def warp(fields: Tensor, displacement: Tensor, edges: Edges, *, sharp: bool = False) -> Tensor:
    """Take each cell's value from its displaced place, by linear interpolation.

    A `sharp` one is cubic and on a grid twice as fine, and so keeps the smallest scales.
    """
    shape, places = fields.shape[2:], []
    for axis in (-2, -1):
        size, halo = shape[axis], min(HALO if sharp else HALO // 2, shape[axis])
        place = displacement[:, axis] + _along(torch.arange(size, device=fields.device), axis)
        if edges[axis] != "polar":
            place = place % size if edges[axis] == "periodic" else place.clamp(0, size - 1)
        fields, place = continued(fields, axis, edges[axis], halo, halo), place + halo
        places.append(_centred(2 * place) if sharp else place)
    if sharp:
        rows, columns = (_doubling(size, fields.device) for size in fields.shape[2:])
        fields = rows @ fields @ columns.T
    grid = [2 * places[axis] / (fields.shape[axis] - 1) - 1 for axis in (-1, -2)]
    mode = "bicubic" if sharp else "bilinear"
    return F.grid_sample(fields, torch.stack(grid, -1), mode, "border", align_corners=True)


def entering(displacement: Tensor, edges: Edges) -> Tensor:
    """Return how far, up to one cell, each value comes from beyond an open edge."""
    beyond = torch.zeros_like(displacement[:, 0])
    for axis in (axis for axis in (-2, -1) if edges[axis] == "open"):
        size = displacement.shape[axis]
        place = displacement[:, axis] + _along(torch.arange(size, device=beyond.device), axis)
        beyond = beyond.maximum((place - place.clamp(0, size - 1)).abs())
    return beyond.clamp_max(1)


def _along(values: Tensor, axis: int) -> Tensor:
    return values[:, None] if axis == -2 else values


def _centred(place: Tensor) -> Tensor:
    """Undo the shift, of up to a twentieth of a cell, that torch's cubic kernel gives a slope."""
    part = place.detach().frac()
    return place - 0.48 * part * (1 - part) * (1 - 2 * part)


@lru_cache(maxsize=32)
def _doubling(size: int, device: torch.device) -> Tensor:
    """Return the matrix that interpolates to every cell and to every point halfway between."""
    gaps = torch.arange(2 * size - 1)[:, None] / 2 - torch.arange(size)
    weights = (gaps.sinc() * (gaps / LANCZOS).sinc()).where(gaps.abs() < LANCZOS, 0)
    return (weights / weights.sum(1, keepdim=True)).to(device)


@lru_cache(maxsize=64)
def _smoothing(size: int, width: float, wraps: bool, device: torch.device) -> Tensor:
    gaps = (torch.arange(size)[:, None] - torch.arange(size)).abs()
    gaps = gaps.minimum(size - gaps) if wraps else gaps
    weights = (-0.5 * (gaps / width) ** 2).exp().where(gaps < 5 * width, 0)
    return (weights / weights.sum(1, keepdim=True)).to(device)


def smoothed(fields: Tensor, width: float, edges: Edges) -> Tensor:
    """Average with Gaussian weights of this `width`, in cells."""
    rows, columns = (
        _smoothing(fields.shape[axis], width, edges[axis] == "periodic", fields.device)
        for axis in (-2, -1)
    )
    return rows @ fields @ columns.T


@torch.no_grad()
def motion(frames: Tensor, edges: Edges) -> Tensor:
    """Find the displacement from each of `frames` (batch, frames, variables, ...) to the next.

    This is the least-squares optical flow of Lucas and Kanade (1981), from coarse to fine. Where
    nothing is to be seen, the flow of the surroundings holds.
    """
    displacement = frames.new_zeros(len(frames), 2, *frames.shape[3:])
    for number, (detail, window) in enumerate(PASSES):
        fields = smoothed(frames, detail, edges)
        earlier, later = fields[:, :-1].flatten(1, 2), fields[:, 1:].flatten(1, 2)
        earlier = warp(earlier, displacement, edges) if number else earlier
        (y, x), change = torch.gradient((earlier + later) / 2, dim=(2, 3)), later - earlier
        pairs = (y, y), (x, x), (x, y), (y, change), (x, change)
        moments = smoothed(torch.stack([(a * b).mean(1) for a, b in pairs], 1), window, edges)
        yy, xx, xy, y_change, x_change = moments.unbind(1)
        ridge = 1e-5 + DAMPING * (yy + xx).mean((1, 2), keepdim=True) * (number > 0)
        yy, xx = yy + ridge, xx + ridge
        step = torch.stack([xx * y_change - xy * x_change, yy * x_change - xy * y_change], 1)
        displacement = displacement + step / (yy * xx - xy**2)[:, None]
    return displacement


class Advection(nn.Module):
    """Moves fields with a wind of their own, and damps each scale at its own rate.

    The wind is a learned mix of the fields and their gradients, smoothed at several scales. Wind
    follows the gradient of pressure in this way, and currents that of sea level. It starts as calm.
    """

    def __init__(self, variables: int, edges: Edges) -> None:
        super().__init__()
        self.edges = edges
        self.wind = nn.Parameter(torch.zeros(2 * variables, 3 * len(SCALES)))
        # This is the usual displacement in a step. Training measures it, and keeps it as a weight.
        self.speed = nn.Parameter(torch.zeros(()))
        self.decay = nn.Parameter(torch.full((variables, DECAY_KNOTS), 1e-7))

    def _apply(self, *args: Any, **options: Any) -> Self:
        if self.speed.is_cpu:  # Reading it back from a card would make the host wait in each step.
            self._last_speed = float(self.speed.detach())
        return super()._apply(*args, **options)

    def forward(self, fields: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the fields a step later, having gained `source` on the way, and the last wind."""
        edges, (rows, columns) = self.edges, fields.shape[2:]
        shape = [
            n if e == "periodic" else 2 * n for n, e in zip((rows, columns), edges, strict=True)
        ]
        slopes, bands = _filters(*shape, fields.device)
        settled = not (self.speed.is_cpu or self.speed.requires_grad)
        speed = self._last_speed if settled else float(self.speed.detach())
        substeps = min(max(round(speed / COURANT), 1), MOST_SUBSTEPS)
        wind = torch.tensordot(self.wind * (MOST_SUBSTEPS / substeps), slopes, 1)
        wind = torch.view_as_complex(wind).unflatten(0, (2, -1))
        kept = torch.tensordot(-self.decay.abs() * (MOST_SUBSTEPS / substeps), bands, 1).exp()

        def spectrum(fields: Tensor) -> Tensor:
            for axis in (-2, -1):
                if edges[axis] != "periodic":
                    fields = continued(fields, axis, edges[axis], 0, fields.shape[axis])
            return torch.fft.rfft2(fields)

        def on_grid(modes: Tensor) -> Tensor:
            return torch.fft.irfft2(modes, shape)[..., :rows, :columns]

        def blown_by(modes: Tensor) -> Tensor:
            return on_grid((modes[:, None] * wind).sum(2))

        fields, before = fields + source / (2 * substeps), None
        now = blown_by(spectrum(fields))
        if torch.is_grad_enabled() and self.speed.requires_grad:
            self.speed.data.lerp_(substeps * now.detach().square().sum(1).mean().sqrt(), 0.05)
        for substep in range(1, substeps + 1):
            # The midpoint rule needs the wind half a substep later, and halfway along the path.
            if speed < COURANT / 2:
                middle = now
            elif before is None:
                middle = blown_by(spectrum(warp(fields, now / 2, edges)))
            else:
                middle = 1.5 * now - 0.5 * before
            path = middle if middle is now else warp(middle, middle / 2, edges)
            gained = source / (substeps * (1 + (substep == substeps)))
            modes = kept * spectrum(warp(fields, path, edges, sharp=True) + gained)
            fields, before = on_grid(modes), now
            now = blown_by(modes) if substep < substeps else now
        return fields, middle * substeps / MOST_SUBSTEPS


@lru_cache(maxsize=8)
def _filters(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the gains that make a wind, as real pairs, and the bands that decay alike."""
    y = 2 * math.pi * torch.fft.fftfreq(rows)[:, None]
    x = 2 * math.pi * torch.fft.rfftfreq(columns)
    wavenumber, scales = torch.hypot(y, x), torch.tensor(SCALES)[:, None, None]
    smooth = 1 / (1 + (scales * wavenumber) ** 2)
    # The factors make the weights of a brisk flow about one.
    gains = 3 * torch.cat([2j * scales * y * smooth, 2j * scales * x * smooth, smooth + 0j])
    knots = torch.linspace(0, math.pi, DECAY_KNOTS)[:, None, None]
    bands = (1 - (wavenumber.clamp_max(math.pi) - knots).abs() / knots[1]).clamp_min(0)
    return torch.view_as_real(gains).to(device), (bands * (0.1 + knots**2)).to(device)
