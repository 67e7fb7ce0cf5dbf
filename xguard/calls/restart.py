"""The NetCDF file through which one call of `assimilate` continues another."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import xarray as xr

from xguard.calls.biases import Learned
from xguard.calls.job import Job
from xguard.calls.options import Chunks, Options
from xguard.calls.window import Window
from xguard.dispatch.run import Origin
from xguard.files import replacing
from xguard.labels.axes import listed
from xguard.labels.clock import TOLERANCE
from xguard.labels.gridded import Gridded
from xguard.labels.output import label_ensemble
from xguard.model import Model
from xguard.observations.ledger import Ledger, plain
from xguard.observations.reports import SITE
from xguard.observations.shared_errors import SharedErrors
from xguard.sampling.experience import Experience
from xguard.sampling.method import State

VERSION = 1
MARK = "xguard_restart_version"
SHARED = ("root", "persistence", "cycle")
KEPT_ATTRIBUTES = ("units", "standard_name", "axis", "positive")


@dataclass(frozen=True)
class Restart:
    """`frames` are the members' latest, and end at the step `last` of the call's own clock."""

    path: Path
    frames: Gridded
    last: int
    experience: list[Experience]  # for each trajectory
    learned: Learned

    @property
    def seed(self) -> int:
        return int(self.frames.ds.attrs["xguard_seed"])

    def window(self, period: Window, *, resumed: bool, background: bool) -> Window:
        """Observations between the restart and the period are used: they get no other turn."""
        if not resumed:
            return replace(period, done=self.last)
        steps = np.concatenate([np.arange(self.last + 1, period.steps[0]), period.steps])
        usable = period.usable if background else np.setdiff1d(period.usable, steps)
        return Window(steps, usable, len(self.frames.steps), self.last, period.may_be_empty)

    def origin(self, trajectory: int, job: Job) -> Origin:
        steps, model = self.frames.steps, job.model
        states = self.frames.states(steps, trajectory)
        if len(steps) < model.prior.order or np.isnan(states[..., job.domain]).any():
            raise ValueError(
                f"{self.path} holds {len(steps)} frames from another model, and this one needs "
                f"{model.prior.order} that cover its domain. Pass the model of the earlier calls, "
                "or begin a new restart file."
            )
        experience = self.experience[trajectory]
        if self.frames.ds.attrs["xguard_model_hash"] != model.hash:
            experience = Experience(inflation=experience.inflation, errors=experience.errors)
        return Origin(states, cold=False, experience=experience)


def cycling(
    options: Options,
    earlier: Restart | None,
    gridded: Gridded,
    *,
    members: int | None,
    seed: int | None,
    chunks: Chunks,
) -> Options:
    """`options` for a call with a restart file, whose members and seed are the defaults."""
    if chunks is not None:
        raise ValueError(
            "A restart file is written when the run ends, so the result cannot be lazy. Leave "
            "chunks= out, and cycle over shorter periods if memory is short."
        )
    options = replace(options, chunks=None, keeps_state=True)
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
    """None if there is no file yet."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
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
    experience = [Experience.from_arrays({str(k): v.values for k, v in f.items()}) for f in filters]
    departures, anomalies = (
        Ledger(_sites(sums), sums["taught"].values, sums["products"].values)
        for sums in (groups["/departures"], groups["/anomalies"])
    )
    shared = groups["/shared_errors"]
    learned = Learned(
        departures,
        anomalies,
        SharedErrors(_sites(shared), *(shared[name].values for name in SHARED)),
    )
    return Restart(path, frames, last, experience, learned)


def _groups(path: Path) -> dict[str, xr.Dataset]:
    durations = xr.coders.CFTimedeltaCoder(decode_via_units=False)  # a field in days stays numbers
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
    """On the clock of `gridded`, which `frames` must agree with."""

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
    if abs(position - round(position)) > TOLERANCE:
        raise ValueError("Its times lie between the data's steps.")
    return round(position)


def _sites(group: xr.Dataset) -> pd.DataFrame:
    return plain(pd.DataFrame({name: group[name].values for name in SITE}))


def write_restart(
    path: Path, job: Job, states: Sequence[State], last: int, learned: Learned
) -> None:
    groups = {
        "/": _latest_frames(job, states, last),
        "/shared_errors": _table(
            learned.shared.sites, **{name: getattr(learned.shared, name) for name in SHARED}
        ),
    }
    for name, ledger in (("/departures", learned.departures), ("/anomalies", learned.anomalies)):
        groups[name] = _table(ledger.sites, taught=ledger.taught, products=ledger.products)
    for i, state in enumerate(states):
        arrays = state.experience.to_arrays().items()
        groups[f"/filter_{i}"] = xr.Dataset({k: (_dims(k, v.ndim), v) for k, v in arrays})
    with replacing(path) as draft:
        for name, group in groups.items():
            group.to_netcdf(draft, "w" if name == "/" else "a", group=name, engine="netcdf4")


def _latest_frames(job: Job, states: Sequence[State], last: int) -> xr.Dataset:
    gridded, history = job.gridded, torch.stack([state.history for state in states], 1)
    steps = np.arange(last + 1 - history.shape[2], last + 1)
    phase = np.stack([job.phase(steps, trajectory) for trajectory in range(len(states))])
    values = job.climatology.decode(history, torch.tensor(phase)).numpy()
    ds = label_ensemble(values, gridded, members=job.options.members, steps=steps, provenance={})
    placing = {*gridded.variables, *ds[gridded.variables[0]].coords, *gridded.position_names}
    ds = ds.drop_vars(set(ds.variables) - placing).drop_encoding()
    # The user's other attributes need not be ones that NetCDF can hold.
    for variable in ds.variables.values():
        variable.attrs = {k: str(v) for k, v in variable.attrs.items() if k in KEPT_ATTRIBUTES}
    ds.attrs = {MARK: VERSION, "xguard_seed": job.options.seed, "xguard_model_hash": job.model.hash}
    return ds


def _dims(name: str, count: int) -> list[Hashable]:
    return [f"{name}_{axis}" for axis in range(count)]


def _table(sites: pd.DataFrame, **arrays: np.ndarray) -> xr.Dataset:
    text = ("quantity", "station")
    columns = {k: ("site", sites[k].to_numpy(str if k in text else float)) for k in SITE}
    sums = {k: (["site", *_dims(k, v.ndim - 1)], v) for k, v in arrays.items()}
    return xr.Dataset({**columns, **sums})
