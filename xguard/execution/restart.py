"""The NetCDF file through which one call of `assimilate` continues another."""

import os
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import xarray as xr

from xguard.arguments import listed
from xguard.assimilation.state import AdaptiveState, State
from xguard.execution.job import Job
from xguard.execution.options import Chunks, Options
from xguard.execution.plan import InitialCondition
from xguard.files import locked, replacing
from xguard.grid.clock import STEP_TOLERANCE
from xguard.grid.gridded import Gridded
from xguard.grid.output import label_ensemble
from xguard.model import Model
from xguard.observations.representativeness import RepresentativenessError
from xguard.observations.stations import StationStatistics
from xguard.observations.sufficient_statistics import SufficientStatistics, site_keys
from xguard.observations.table import SITE
from xguard.observations.window import AssimilationWindow
from xguard.priors.base import Prior
from xguard.transform import StateTransform

VERSION = 3
MARK = "xguard_restart_version"
SHARED = ("root", "persistence", "cycle")
SUMS = ("departures", "period_departures", "anomalies")
KEPT_ATTRIBUTES = ("units", "units_metadata", "standard_name", "axis", "positive")


@dataclass(frozen=True)
class Restart:
    """What a restart file holds. `frames` are the members' latest.

    They end at the step `last` of the call's own clock. `adaptive` has an entry for each
    trajectory.
    """

    path: Path
    frames: Gridded
    last: int
    adaptive: list[AdaptiveState]
    stations: StationStatistics
    early: xr.Dataset | None  # These reports came before their step; see `early_reports`.

    @property
    def seed(self) -> int:
        return int(self.frames.ds.attrs["xguard_seed"])

    def continues(self, steps: np.ndarray, prior: Prior) -> bool:
        """Return whether the system still remembers these frames at the first of `steps`."""
        return bool(steps[0] - self.last <= prior.memory)

    def window(
        self, period: AssimilationWindow, prior: Prior, *, background: bool
    ) -> AssimilationWindow:
        """Widen the `period` back to the restart, since observations between get no other turn."""
        if not self.continues(period.steps, prior):
            return replace(period, done=self.last)
        steps = np.concatenate([np.arange(self.last + 1, period.steps[0]), period.steps])
        usable = period.usable if background else np.setdiff1d(period.usable, steps)
        return AssimilationWindow(steps, usable, len(self.frames.steps), self.last)

    def initial_condition(self, trajectory: int, transform: StateTransform) -> InitialCondition:
        steps, model = self.frames.steps, transform.model
        states = self.frames.states(steps, trajectory)
        if len(steps) < model.prior.order or np.isnan(states[..., transform.domain]).any():
            raise ValueError(
                f"{self.path} holds {len(steps)} frames from another model, and this one needs "
                f"{model.prior.order} that cover its domain. Pass the model of the earlier calls, "
                "or begin a new restart file."
            )
        adaptive = self.adaptive[trajectory]
        if self.frames.ds.attrs["xguard_model_hash"] not in (model.hash, model.checksum):
            # The rest of what the filter learned holds only for the model that it ran.
            names = ["inflation", "monitor", "error_evidence"]
            # The user's own model is scaled anew by each start, and is still the same model.
            names += [] if model.prior.has_climate else ["noise_evidence", "localisation", "length"]
            adaptive = AdaptiveState(**{name: getattr(adaptive, name) for name in names})
        return InitialCondition(states, cold=False, adaptive=adaptive, own=True)


class RestartFile:
    """The `path` of a restart, held against other jobs and replaced only when all has gone well.

    It may be entered again, by a caller that must first put the result somewhere safe.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._depth, self._stack = Path(path).expanduser(), 0, ExitStack()

    def __fspath__(self) -> str:
        return str(self.path)

    def __enter__(self) -> Self:
        if not self._depth:
            self._stack.enter_context(locked(self.path))
        self._depth += 1
        return self

    def __exit__(self, *error: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._stack.__exit__(*error)

    def draft(self) -> Path:
        """Return a path to write to, which takes the restart's place on the last exit."""
        return self._stack.enter_context(replacing(self.path))


def holding(restart: str | os.PathLike[str] | None) -> AbstractContextManager[RestartFile | None]:
    if restart is None:
        return nullcontext()
    return restart if isinstance(restart, RestartFile) else RestartFile(restart)


def cycling(
    options: Options,
    earlier: Restart | None,
    gridded: Gridded,
    *,
    members: int | None,
    seed: int | None,
    chunks: Chunks,
) -> Options:
    """Adjust `options` for a call with a restart file, whose members and seed are the defaults."""
    options = replace(options.at_once("restart=", chunks), keeps_state=True)
    if earlier is None:
        return options
    labels = np.asarray(earlier.frames.members)
    asked = members is not None or gridded.members is not None
    if asked and not np.array_equal(labels, options.members):
        raise ValueError(
            f"{earlier.path} holds {len(labels)} members, which are not this call's "
            f"{len(options.members)}. Leave members= out, or begin a new restart file."
        )
    return replace(options, members=labels, seed=earlier.seed if seed is None else options.seed)


def read_restart(path: Path, gridded: Gridded, model: Model | None) -> Restart | None:
    """Read the restart at `path`, or return None if there is no file yet."""
    if not path.exists():
        return None
    groups = _groups(path)
    try:
        frames = Gridded(groups["/"], model.signature if model else None, gridded.clock.step)
        last = _last_step(frames, gridded)
    except ValueError as error:
        raise ValueError(
            f"The restart file {path} is of another run. Give that run's data, or a new path. "
            f"{error}"
        ) from error
    filters = (groups[f"/filter_{i}"] for i in range(len(frames.trajectories)))
    adaptive = [
        AdaptiveState.from_arrays({str(k): v.values for k, v in f.items()}) for f in filters
    ]
    # Version 1 summed the departures inside its periods with the others, and kept no early report.
    groups.setdefault("/period_departures", groups["/departures"].isel(site=slice(0)))
    sums = [
        SufficientStatistics(_sites(own), own["taught"].values, own["products"].values)
        for own in (groups[f"/{name}"] for name in SUMS)
    ]
    shared = groups["/shared_errors"]
    errors = RepresentativenessError(_sites(shared), *(shared[name].values for name in SHARED))
    stations = StationStatistics(sums[0], sums[1], sums[2], errors)
    early = groups.get("/early_reports")
    early = None if early is None else early.assign(step=early["step"] + last)
    return Restart(path, frames, last, adaptive, stations, early)


def _groups(path: Path) -> dict[str, xr.Dataset]:
    # A field in days must stay numbers.
    durations = xr.coders.CFTimedeltaCoder(decode_via_units=False)
    try:
        groups = xr.open_groups(path, engine="netcdf4", decode_timedelta=durations)
        for group in groups.values():
            group.load()
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"restart={str(path)!r} is not a readable NetCDF file ({error}). Restore it from a "
            "copy, or give a new path to start afresh."
        ) from error
    for group in groups.values():
        group.close()
    if (version := groups["/"].attrs.get(MARK)) is None:
        raise ValueError(
            f"restart={str(path)!r} is not a restart file, and would be overwritten. Give a new "
            "path, where the first call writes one."
        )
    if version > VERSION:
        raise ValueError(
            f"{path} has restart format {version}, and this xguard reads up to {VERSION}. Upgrade "
            "xarray-guard."
        )
    return groups


def _last_step(frames: Gridded, gridded: Gridded) -> int:
    """Find the last frame's step on the clock of `gridded`, which `frames` must agree with."""

    def description(data: Gridded) -> dict[str, str]:
        return {
            "variables": listed(f"{v} [{data.units(v)}]" for v in data.variables),
            "trajectories": listed(data.trajectories),
            "levels": str(data.levels),
            "calendar": str(data.clock.calendar),
        }

    for (what, its), own in zip(
        description(frames).items(), description(gridded).values(), strict=True
    ):
        if its != own:
            raise ValueError(f"It has the {what} {its}, and the data have {own}.")
    if difference := frames.grid.difference(gridded.grid):
        raise ValueError(f"Its grid is {frames.grid}, and the data's {gridded.grid}: {difference}.")
    (position,) = gridded.clock.index_of(frames.ds[frames.axes.time].values[-1:])
    if abs(position - round(position)) > STEP_TOLERANCE:
        raise ValueError("Its times lie between the data's steps.")
    return round(position)


def _sites(group: xr.Dataset) -> pd.DataFrame:
    return site_keys(pd.DataFrame({name: group[name].values for name in SITE}))


def write_restart(
    file: RestartFile,
    job: Job,
    states: Sequence[State],
    last: int,
    stations: StationStatistics,
    early: xr.Dataset | None,
) -> None:
    errors = stations.representativeness
    groups = {
        "/": _latest_frames(job, states, last),
        "/shared_errors": _table(errors.sites, **{name: getattr(errors, name) for name in SHARED}),
    }
    for name in SUMS:
        sums = getattr(stations, name)
        groups[f"/{name}"] = _table(sums.sites, taught=sums.span, products=sums.products)
    for i, state in enumerate(states):
        arrays = state.adaptive.to_arrays().items()
        groups[f"/filter_{i}"] = xr.Dataset({k: (_dims(k, v.ndim), v) for k, v in arrays})
    if early is not None:
        groups["/early_reports"] = early.assign(step=early["step"] - last)
    draft = file.draft()
    for name, group in groups.items():
        group.to_netcdf(draft, "w" if name == "/" else "a", group=name, engine="netcdf4")


def _latest_frames(job: Job, states: Sequence[State], last: int) -> xr.Dataset:
    gridded, history = job.transform.gridded, torch.stack([state.history for state in states], 1)
    steps = np.arange(last + 1 - history.shape[2], last + 1)
    phase = np.stack([job.transform.phase(steps, trajectory) for trajectory in range(len(states))])
    values = job.transform.climatology.decode(history, torch.tensor(phase)).numpy()
    ds = label_ensemble(values, gridded, members=job.options.members, steps=steps, provenance={})
    placing = {*gridded.variables, *ds[gridded.variables[0]].coords, *gridded.position_names}
    ds = ds.drop_vars(set(ds.variables) - placing).drop_encoding()
    # The user's other attributes need not be ones that NetCDF can hold.
    for variable in ds.variables.values():
        variable.attrs = {k: str(v) for k, v in variable.attrs.items() if k in KEPT_ATTRIBUTES}
    ds.attrs = {
        MARK: VERSION,
        "xguard_seed": job.options.seed,
        "xguard_model_hash": job.transform.model.hash,
    }
    return ds


def _dims(name: str, count: int) -> list[Hashable]:
    return [f"{name}_{axis}" for axis in range(count)]


def _table(sites: pd.DataFrame, **arrays: np.ndarray) -> xr.Dataset:
    text = ("quantity", "station")
    columns = {k: ("site", sites[k].to_numpy(str if k in text else float)) for k in SITE}
    sums = {k: (["site", *_dims(k, v.ndim - 1)], v) for k, v in arrays.items()}
    return xr.Dataset({**columns, **sums})
