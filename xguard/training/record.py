"""A gridded dataset as a training record: blocks of time, read on demand."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np
import torch
import xarray as xr

from xguard.arguments import listed, refuse
from xguard.grid.calendars import DAY
from xguard.grid.forcing import Forcing
from xguard.grid.gridded import Gridded
from xguard.grid.intervals import require_no_running_total
from xguard.grid.placeholders import require_plausible_record
from xguard.grid.signature import Signature, day_of_year
from xguard.grid.structured import Grid
from xguard.grid.units import fraction_basis, is_temperature
from xguard.grid.variables import is_rain
from xguard.priors.anamorphosis import Limits
from xguard.priors.frames import MEMORY_LIMIT, Frames
from xguard.priors.gaussian import Layout

# A short record has this many blocks, so that folds and held-out blocks are spread through it.
BLOCKS = 24
LONGEST_BLOCK = 160  # A block has at most this many frames.
READ_LIMIT = 2**22  # At most this many values are read at once.


type Bounds = Mapping[Hashable, tuple[float | None, float | None]]
NEVER_NEGATIVE = re.compile(
    r"precipitation|rainfall|snowfall|humidity|wind_speed|concentration|fraction|mixing_ratio"
    r"|thickness|snow_amount|runoff|optical_depth|moisture|significant_height"
)
SIGNED = re.compile(r"anomal|tendency|change|difference|minus|departure|increment|_flux_|log")
# These are the names of CMIP, ECMWF and NCEP, which may end in a level.
NEVER_NEGATIVE_NAME = re.compile(
    r"(hus|huss|hur|hurs|q|qv|sh|shum|r|rh|rhum|sfcwind|wspd|ws|si|prw|tcwv|pr_wtr|clt|tcc|cl[wi]"
    r"|snd|snw|sd|swe|siconc|sic|sithick|mrso|mrsos|swvl|aod|od550aer|chl|swh|cape|pm)_?\d*m?"
)


@dataclass(frozen=True)
class Block:
    trajectory: int
    member: int | None
    steps: np.ndarray


class GriddedRecord:
    """The frames of `gridded` at `steps`. Members count as further trajectories.

    So do the interleaved series of frames that are `lag` steps apart.
    """

    def __init__(
        self,
        gridded: Gridded,
        grid: Grid,
        steps: np.ndarray,
        forcing: Forcing | None = None,
        lag: int = 1,
        bounds: Bounds | None = None,
    ) -> None:
        self.bounds = bounds or {}
        if not isinstance(self.bounds, Mapping) or set(self.bounds) - set(gridded.variables):
            known = listed(gridded.variables)
            refuse("bounds", bounds, f"(lower, upper) for some of {known}, with None for no limit")

        self.gridded, self.grid, self.steps, self.forcing = gridded, grid, steps, forcing
        self.state_size, self.lag = gridded.size, lag
        members = [None] if gridded.members is None else range(len(gridded.members))
        self.cases = list(product(range(len(gridded.trajectories)), members))
        roomy = max(16, MEMORY_LIMIT // (16 * self.state_size))
        total = len(steps) * len(self.cases)
        shortest = np.clip(total // 6, 4, 8)  # A held-out block should hold whole windows.
        length = max(min(total // BLOCKS, roomy, LONGEST_BLOCK), shortest * lag)
        runs = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)
        pieces = [p for run in runs for p in np.array_split(run, max(1, -(-len(run) // length)))]
        self.blocks = [Block(*case, piece) for case in self.cases for piece in pieces]
        self.block_lengths = [len(block.steps) for block in self.blocks]
        self._pieces = len(pieces)
        self._empty: dict[int, bool] = {}  # This says which steps reading has shown to be empty.

    def read(self, blocks: Sequence[int]) -> Frames:
        numbers = np.repeat(blocks, [self.block_lengths[b] for b in blocks])
        steps = np.concatenate([self.blocks[b].steps for b in blocks])
        values, row = np.empty((len(steps), self.state_size), np.float32), 0
        drivers = []
        for case, group in groupby(blocks, lambda b: b // self._pieces):
            wanted = np.concatenate([self.blocks[b].steps for b in group])
            for part in np.array_split(wanted, 1 + len(wanted) * self.state_size // READ_LIMIT):
                values[row : row + len(part)] = self.gridded.states(part, *self.cases[case])[0]
                row += len(part)
            if self.forcing:
                drivers.append(self.forcing.drivers(wanted, self.cases[case][0], wanted))
        self._require_plausible(values, steps)
        for step, frame in zip(steps.tolist(), values, strict=True):
            if self._empty.get(step, True):
                self._empty[step] = bool(np.isnan(frame).all())
        stride = self.steps[-1] - self.steps[0] + 2  # The stride leaves a gap between trajectories.
        series = self.lag * (numbers // self._pieces) + steps % self.lag
        position = steps // self.lag + stride * series
        order = position.argsort() if self.lag > 1 else slice(None)
        arrays = (a[order] for a in (values, self.gridded.clock.phase(steps), position, numbers))
        forced = torch.from_numpy(np.concatenate(drivers)) if drivers else None
        return Frames(*map(torch.from_numpy, arrays)).replacing(drivers=forced)

    def whereabouts(self, frames: Frames) -> np.ndarray:
        """Return the step, the trajectory and the member of each of `frames`, as (3, frames)."""
        stride, position = self.steps[-1] - self.steps[0] + 2, frames.position.numpy()
        series, within = np.divmod(position - self.steps[0], stride)
        cases = np.array([(case, member or 0) for case, member in self.cases])
        return np.vstack([within + self.steps[0], cases[series].T])

    def _require_plausible(self, values: np.ndarray, steps: np.ndarray) -> None:
        """Refuse placeholders and wild values, unless the user's `bounds` vouch for them."""
        gridded, clock = self.gridded, self.gridded.clock
        fields = values.reshape(len(values), len(gridded.variable_of), -1)
        for channel, number in enumerate(gridded.variable_of):
            name, frames = gridded.variables[number], fields[:, channel]
            given = limits_of(gridded.ds[name], range(0), self.bounds.get(name)).given
            if (
                name in self.bounds
                and given
                and not ((frames < given[0]) | (frames > given[1])).any()
            ):
                continue
            if name in gridded.turns:
                continue
            if (
                is_rain(gridded.ds[name])
                and len(follows := np.flatnonzero(np.diff(steps) == 1)) > 20
            ):
                some = frames[:, :: 1 + frames.size // 2**20]
                require_no_running_total(some[follows], some[follows + 1], f"The grid's {name!r}")
            require_plausible_record(
                frames,
                gridded.ds[name],
                lambda row: clock.text(steps[row]),
                dated=bool(clock.calendar),
            )

    def layout(self, static: Sequence[Hashable] = ()) -> Layout:
        gridded, bounds = self.gridded, self.bounds
        limits = [
            limits_of(
                gridded.ds[name],
                channels,
                (None, None) if name in gridded.turns else bounds.get(name),
            )
            for name, channels in zip(gridded.variables, gridded.channels, strict=True)
        ]
        fields = [gridded.static(name) for name in static]
        clock, line = self.gridded.clock, len(self.grid.shape) == 1
        dated = clock.calendar is not None
        return Layout(
            shape=(1 if line else self.grid.shape[0], self.grid.shape[-1]),
            periodic=(not line and self.grid.periodic[0], self.grid.periodic[-1]),
            points=torch.from_numpy(self.grid.points()).float(),
            annual=dated and clock.step < 200 * DAY,
            daily=min(2, int(DAY / clock.step) // 2) if dated else 0,
            limits=limits,
            static=torch.tensor(np.stack(fields)).double() if fields else None,
            adjacent=torch.tensor(self.grid.mesh.adjacent()).int() if self.grid.mesh else None,
        )

    def signature(self) -> Signature:
        """Describe the record. Call this after fitting, as frames found empty show no season."""
        steps = np.setdiff1d(self.steps, [step for step, empty in self._empty.items() if empty])
        gridded, clock = self.gridded, self.gridded.clock
        return Signature(
            self.grid,
            {str(v): gridded.units(v) for v in gridded.variables},
            clock.step * self.lag,
            clock.calendar,
            (clock.text(steps[0]), clock.text(steps[-1])),
            tuple(np.unique(day_of_year(clock, steps)).tolist()),
            gridded.levels,
            dict(self.forcing.units) if self.forcing else {},
            self.lag,
            directions=tuple(map(str, gridded.turns)),
        )


def limits_of(
    variable: xr.DataArray, channels: range, given: tuple[float | None, float | None] | None
) -> Limits:
    """Take the user's limits, or else name those that the record may turn out to keep."""
    if given is not None:
        try:
            lower, upper = given
            limits = -math.inf if lower is None else lower, math.inf if upper is None else upper
            ordered = limits[0] < limits[1]
        except TypeError, ValueError:
            ordered = False
        if not ordered:
            raise ValueError(
                f"bounds= has {given!r} for {variable.name!r}. Give (lower, upper), like (0, None)."
            )
        return Limits(channels, given=limits)
    if is_temperature(variable.attrs.get("units")):
        return Limits(channels, given=(-math.inf, math.inf))
    standard, name = str(variable.attrs.get("standard_name", "")), str(variable.name).lower()
    words = f"{name} {standard} {variable.attrs.get('long_name', '')}".lower().replace(" ", "_")
    known = NEVER_NEGATIVE.search(words) or NEVER_NEGATIVE_NAME.fullmatch(name)
    signed = SIGNED.search(f"{name} {standard}" if standard else words)
    return Limits(
        channels,
        never_negative=bool((known or fraction_basis(variable)) and not signed)
        or is_rain(variable),
        fraction="area_fraction" in standard or standard == "relative_humidity",
    )
