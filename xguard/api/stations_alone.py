"""An analysis with no gridded record: of stations alone, or of one image with holes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import torch
import xarray as xr
from dask.utils import format_bytes

from xguard.api.period import Period
from xguard.api.results import of_input_type
from xguard.arguments import chosen_seed, listed, refuse, whole_number
from xguard.assimilation.kriging import FEWEST_PLACES, ObservingNetwork, Scattered, Simulation
from xguard.assimilation.noise import Noise, stream_key
from xguard.execution.options import Chunks, member_count, memory_limit
from xguard.grid.axes import MEMBER_DIMS, NAMES, as_dataset, bounds_names, find
from xguard.grid.cleaning import Cleaner
from xguard.grid.clock import Clock
from xguard.grid.directions import angle, components, full_turn
from xguard.grid.flags import is_flag
from xguard.grid.output import PROVENANCE_PREFIX, conforming, fresh_attributes
from xguard.grid.placeholders import require_no_marks
from xguard.observations.bias import TERM_GROUPS, cycles
from xguard.observations.io.sources import Source
from xguard.observations.places import Places
from xguard.observations.scattered import KrigingTargets, read_scattered
from xguard.priors.anamorphosis import anamorphosis, find_bounds, inverse_anamorphosis
from xguard.priors.space_time import Sites
from xguard.summary import announce
from xguard.training.record import limits_of
from xguard.version import __version__

BLOCK_VALUES = 2**22  # A block of steps holds about this many values, over all members.
# A cycle is fitted if the steps' moments of it have no eigenvalue below this. Whole ones have 0.5.
WELL_SAMPLED = 0.25
FAR = 30.0  # No value lies this many robust standard deviations from the median of all.


def has_no_record(ds: xr.Dataset | xr.DataArray, *, observed: bool) -> bool:
    """Return whether `ds` is only places, or else one image that comes with no observations."""
    ds = as_dataset(ds)
    if set(MEMBER_DIMS) & set(ds.dims):
        return False
    time = find(ds, "time") or next((d for d in ds.dims if str(d).lower() in NAMES["time"]), None)
    along = set() if time is None else set(ds[time].dims)
    if not observed:
        named = any("xguard_model" in own.attrs for own in (ds, *ds.data_vars.values()))
        return not named and all(ds.sizes[dim] == 1 for dim in along)
    return not any(along & set(ds[name].dims) for name in set(ds.data_vars) - bounds_names(ds))


@dataclass(frozen=True)
class Sampling:
    """The arguments of `assimilate` that say which members to draw, and how to hold them."""

    members: int
    seed: int
    chunks: Chunks

    @classmethod
    def of(cls, members: int | None, seed: int | None, chunks: Chunks) -> Sampling:
        if not isinstance(chunks, Mapping | int | None) and chunks != "auto":
            refuse("chunks", chunks, "'auto', or a size for 'time'")
        return cls(member_count(members), chosen_seed(seed), chunks)

    def noise(self, name: Hashable) -> Noise:
        keys = [stream_key(name, member) for member in range(self.members)]
        return Noise(self.seed, keys, torch.device("cpu"))

    def steps_in_a_block(self, steps: int, places: int) -> int:
        size = self.chunks.get("time", "auto") if isinstance(self.chunks, Mapping) else self.chunks
        if size in (None, "auto"):
            return max(1, BLOCK_VALUES // (self.members * places))
        return steps if size == -1 else whole_number("chunks['time']", size, 1)

    def require_room(self, values: int) -> None:
        if self.chunks is None and (size := 4 * self.members * values) > memory_limit() / 2:
            raise MemoryError(
                f"The result takes {format_bytes(size)}, and this machine has "
                f"{format_bytes(memory_limit())}. Give chunks='auto' for a lazy result."
            )

    def labelled(self, result: xr.Dataset, names: Sequence[Hashable]) -> xr.Dataset:
        provenance = {"version": __version__, "method": "kriging", "seed": self.seed}
        for attrs in (result.attrs, *(result[name].attrs for name in names)):
            attrs |= {PROVENANCE_PREFIX + key: value for key, value in provenance.items()}
        described = {"standard_name": "realization", "units": "1"}
        members = ("realization", np.arange(self.members), described)
        return conforming(result.assign_coords(realization=members), "Ensemble")


def from_stations_alone(
    data: xr.Dataset | xr.DataArray,
    obs: Source | Sequence[Source],
    time: Any,
    sampling: Sampling,
    *,
    qc: bool,
    **reading: Any,
) -> xr.Dataset:
    """Sample each observed variable at the places of `data`. `reading` is for `read_scattered`."""
    ds = as_dataset(data)
    targets, clock, variables = read_scattered(ds, obs, **reading)
    observed = np.concatenate([own.rows["step"] for own in variables])
    steps = Period.of(time, clock, np.unique(observed), observed, cycle=False, done=None).steps
    if targets.steps is not None:
        steps = targets.steps if time is None else np.intersect1d(steps, targets.steps)
    if not len(steps):
        refuse("time", time, "a period that holds some of the times of `ds`")
    sampling.require_room(len(steps) * len(targets.places) * len(variables))

    result, lines = targets.places.labels.copy(), {"covariates": listed(targets.names) or "none"}
    for own in variables:
        values, rejected = _sampled(own.field, own.rows, targets, clock, steps, sampling, qc=qc)
        dims = ("realization", "time", *targets.places.sizes)
        values = values.reshape(*values.shape[:2], *targets.places.sizes.values())
        field = xr.Variable(dims, values, fresh_attributes(own.field.attrs))
        result[own.field.name] = field if targets.timed else field.isel(time=0)
        dropped = own.dropped | {"far from their neighbours": rejected}
        others = ", ".join(f"{count:,} {why}" for why, count in dropped.items() if count)
        used = f"{len(own.rows) - rejected:,} reports used"
        lines[str(own.field.name)] = used + f"; not used: {others}" * bool(others)
    period = ""
    if targets.timed:
        result.coords["time"] = "time", clock.labels(steps), {"standard_name": "time"}
        period = f", {len(steps)} steps from {clock.text(steps[0])} to {clock.text(steps[-1])}"
    if "station" in targets.places.table and targets.timed:
        result.attrs["featureType"] = "timeSeries"
    announce(
        f"xguard.assimilate: {sampling.members} members{period}, kriged from the observations "
        f"alone, seed {sampling.seed}",
        lines,
    )
    return sampling.labelled(result, [own.field.name for own in variables])


def from_one_image(data: xr.Dataset | xr.DataArray, sampling: Sampling) -> Any:
    """Keep the values that were seen, and sample the holes. Whole fields serve as covariates."""
    ds = as_dataset(data)
    names = [
        n for n, v in ds.data_vars.variables.items() if v.dtype.kind in "fiu" and not is_flag(n, v)
    ]
    space = max((ds[name].squeeze().dims for name in names), key=len, default=())
    names = [name for name in names if set(ds[name].squeeze().dims) == set(space)]
    if len(space) not in (1, 2):
        raise ValueError(
            f"With no time axis and no observations, this fills the holes of one image, but the "
            f"data are on {listed(space)}. Name the time axis 'time', or select one image."
        )
    cleaned = {name: Cleaner(ds, name, "time")({}).compute() for name in names}
    flat = ds.assign(cleaned).squeeze(drop=True)
    flat = flat.assign_coords({dim: flat[dim] for dim in space})
    holed = [name for name in names if cleaned[name].isnull().any()]
    if not holed:
        raise ValueError("The image has no holes. Mask what is unknown as NaN, or give obs.")
    targets = KrigingTargets.of(Places.of(flat, space), flat.drop_vars(holed), space)
    sampling.require_room(len(targets.places) * len(holed))
    result, lines = ds.copy(), {"covariates": listed(targets.names) or "none"}
    clock, step = Clock(0.0, 1.0, np.zeros(1)), np.zeros(1, int)
    for name in holed:
        values = require_no_marks(targets.places.flat(flat[name].variable), name, "of the image")
        seen = np.isfinite(values)
        rows = pd.DataFrame(targets.features[seen & targets.inside]).add_prefix("feature")
        rows = rows.assign(step=0, value=values[seen & targets.inside], error=0.0)
        holes = targets.without(seen)
        drawn = _sampled(ds[name], rows, holes, clock, step, sampling, qc=False)[0][:, 0]
        drawn = np.where(seen, values, drawn).reshape(-1, *targets.places.sizes.values())
        field = xr.Variable(("realization", *targets.places.sizes), drawn)
        field = field.set_dims({"realization": sampling.members, **ds[name].sizes})
        result[name] = field.dims, field.data, fresh_attributes(ds[name].attrs)
        lines[str(name)] = f"{seen.sum():,} values kept, and {holes.inside.sum():,} drawn"
    announce(
        f"xguard.assimilate: {sampling.members} members of one image, seed {sampling.seed}", lines
    )
    return of_input_type(sampling.labelled(result, holed), data)


def _sampled(
    like: xr.DataArray,
    rows: pd.DataFrame,
    targets: KrigingTargets,
    clock: Clock,
    steps: np.ndarray,
    sampling: Sampling,
    *,
    qc: bool,
) -> tuple[Any, int]:
    """Return (members, steps, places) of one variable, and how many `rows` were rejected."""
    if turn := full_turn(like):
        parts = (
            rows.assign(value=values, error=rows["error"] * 2 * np.pi / turn)
            for values in components(rows["value"], turn)
        )
        cosine, sine = (
            _sampled(xr.DataArray(name=name), part, targets, clock, steps, sampling, qc=False)[0]
            for name, part in zip(("cosine", "sine"), parts, strict=True)
        )
        return angle(cosine, sine, turn), 0

    table = rows.drop(columns=["step", "value", "error"])
    place = table.groupby(list(table), sort=True).ngroup().to_numpy()
    features = table.to_numpy()[np.unique(place, return_index=True)[1]]
    if len(np.unique(features[:, : targets.dimensions], axis=0)) < FEWEST_PLACES:
        raise ValueError(
            f"{like.name!r} is known at {len(features)} places, too few to learn how it varies. "
            f"Give at least {FEWEST_PLACES}, or a gridded record as `ds`."
        )
    value, error = (torch.tensor(rows[key].to_numpy(float)) for key in ("value", "error"))
    bounds = find_bounds(value[:, None], 1, [limits_of(like, range(1), None)])
    bounds = None if bounds is None else bounds[:, 0]
    # An error is transformed by the slope over one error either side.
    noise = ((anamorphosis(value + error, bounds) - anamorphosis(value - error, bounds)) / 2) ** 2
    value, skewed = anamorphosis(value, bounds), bounds is not None and bool(bounds[2] < 1)
    reports = Scattered(
        _sites(features, targets),
        torch.tensor(place),
        torch.tensor(rows["step"].to_numpy()),
        value,
        noise,
    )

    design = cycles(clock, np.unique(rows["step"]))
    resolved = [own for own in TERM_GROUPS if _well_sampled(design[:, sorted({0, *own})])]
    columns = [column for own in resolved for column in own]

    def terms(at: torch.Tensor) -> torch.Tensor:
        return torch.tensor(cycles(clock, at.numpy())[:, columns])

    if qc:
        low, median, high = np.quantile(value, [0.02, 0.5, 0.98])
        reports = reports.where((value - median).abs() <= (FAR * (high - low) / 4 or np.inf))
    network = ObservingNetwork(reports, terms)
    # A downpour at one gauge is no fault.
    if qc and not skewed and bool((gross := network.outliers()).any()):
        network = ObservingNetwork(reports.where(~gross), terms)
    simulation = Simulation(
        network,
        _sites(targets.features[targets.inside], targets),
        torch.tensor(steps),
        [[columns.index(column) for column in own] for own in resolved],
        sampling.noise(like.name),
        clock.keys(steps).tolist(),
    )
    series = _Series(simulation, bounds, targets.inside)
    return series.drawn(sampling), len(rows) - len(network.reports.value)


def _well_sampled(design: np.ndarray) -> bool:
    return bool(np.linalg.eigvalsh(design.T @ design / len(design))[0] > WELL_SAMPLED)


def _sites(features: np.ndarray, targets: KrigingTargets) -> Sites:
    table = torch.tensor(features)
    return Sites.of(table[:, : targets.dimensions], table[:, targets.dimensions :])


@dataclass(frozen=True)
class _Series:
    """Draws the blocks of a `simulation` in the variable's units, with NaN where not `inside`."""

    simulation: Simulation
    bounds: torch.Tensor | None
    inside: np.ndarray

    def block(self, rows: slice, errors: Any) -> tuple[np.ndarray, Any]:
        values, errors = self.simulation.block(rows, errors)
        frames = np.full((*values.shape[:2], len(self.inside)), np.nan, np.float32)
        frames[..., self.inside] = inverse_anamorphosis(values, self.bounds).numpy()
        return frames, errors

    def drawn(self, sampling: Sampling) -> Any:
        count, places, errors = len(self.simulation.steps), len(self.inside), None
        size = sampling.steps_in_a_block(count, places)
        blocks = [slice(first, min(first + size, count)) for first in range(0, count, size)]
        if sampling.chunks is None:
            result = np.empty((sampling.members, count, places), np.float32)
            for rows in blocks:
                result[:, rows], errors = self.block(rows, errors)
            return result
        parts, shared = [], dask.delayed(self, traverse=False)
        for rows in blocks:
            frames, errors = dask.delayed(_Series.block, nout=2)(shared, rows, errors)
            shape = sampling.members, rows.stop - rows.start, places
            parts.append(da.from_delayed(frames, shape, np.float32))
        return da.concatenate(parts, 1)
