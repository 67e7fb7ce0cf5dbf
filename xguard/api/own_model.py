"""Make a model of the user's forecast model or ensemble, from the data of one call."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from xguard import catalogue
from xguard.api.period import requested_steps
from xguard.arguments import refuse
from xguard.assimilation.gain import FEWEST_MEMBERS
from xguard.assimilation.noise import stream_key
from xguard.dynamics import Dynamics, LabelledStepper
from xguard.grid.axes import (
    LEAD_DIMS,
    MEMBER_DIMS,
    as_dataset,
    find,
    find_axes,
    find_parameters,
    on_valid_times,
)
from xguard.grid.deviations import deviations_on
from xguard.grid.geometry import Geometry
from xguard.grid.gridded import Gridded, window_of
from xguard.grid.signature import Signature
from xguard.model import Model
from xguard.observations.table import ObservationTable
from xguard.priors.base import NoiseBelief
from xguard.priors.climatology import Climatology
from xguard.priors.covariance import Covariance
from xguard.priors.external import (
    NOISE_UNIT,
    DynamicsPrior,
    EnsemblePrior,
    noise_like,
    scaling_of,
    unknown_noise,
)
from xguard.priors.frames import Frames
from xguard.priors.gaussian import FEWEST_FRAMES, GaussianPrior, Layout
from xguard.priors.hybrid import HybridPrior, fit_hybrid
from xguard.training.data import complete_anomalies
from xguard.training.record import GriddedRecord

NOISE_ATTRIBUTE = "xguard_noise"


def resolved(
    model: catalogue.ModelLike | Dynamics | None, ds: xr.Dataset | xr.DataArray
) -> Model | None:
    """Return the model that is given or that `ds` names. The user's dynamics are fitted to `ds`."""
    if isinstance(model, Dynamics):
        return dynamics_model(model, ds)
    found = catalogue.resolve(model, ds)
    if found and isinstance(found.prior, DynamicsPrior):
        assert isinstance(found.prior.dynamics, Dynamics)
        return dynamics_model(found.prior.dynamics, ds)
    return found


def dynamics_model(dynamics: Dynamics, ds: xr.Dataset | xr.DataArray) -> Model:
    """Scale the state, and shape the model's error, by the first frame of `ds`."""
    plain = as_dataset(ds)
    if dynamics.time_step is None and plain[find(plain, "time") or "time"].size == 1:
        raise ValueError("One frame does not show the model's step. Give Dynamics a time_step=.")
    gridded = Gridded(ds, step=dynamics.step_length, parameters=find_parameters(plain))
    dynamics.require_kind_of_time(gridded)
    frames = _frames(gridded, gridded.steps[:1])[:, 0]
    signature, geometry, scaling, channels = _recordless(gridded, frames, dynamics.periodic)
    scale = scaling.deviation[0]
    if dynamics.noise is None:
        covariance = noise_like(scaling.encode(frames, torch.zeros(1, 2)), geometry, channels)
        # An earlier analysis may have estimated the model's error.
        name, unit = next(iter(noise_sizes(scaling, gridded, 1.0).items()))
        belief = unknown_noise((float(plain[name].attrs.get(NOISE_ATTRIBUTE, 0)) / unit) ** 2)
    else:
        given = torch.tensor(deviations_on(gridded, dynamics.noise, "noise"))
        covariance = Covariance([], torch.where(scale > 0, given / scale, 0).float())
        belief = NoiseBelief(1.0, 0.0)
    prior = DynamicsPrior(geometry, scaling, covariance, belief, channels)
    prior.dynamics = dynamics
    return Model(prior, signature, {})


def noise_sizes(scaling: Climatology, gridded: Gridded, multiple: float) -> dict[Hashable, float]:
    """Return each variable's standard deviation under this `multiple` of an unknown model error."""
    sizes = scaling.deviation[0].view(len(gridded.variable_of), -1).amax(1)
    return {
        name: float(sizes[own].mean()) * NOISE_UNIT * multiple**0.5
        for name, own in zip(gridded.variables, gridded.channels, strict=True)
        if name not in gridded.parameters
    }


@dataclass(frozen=True)
class OwnEnsemble:
    """An ensemble that is its own prior at these `steps`, and the `table` of its observations."""

    gridded: Gridded
    steps: np.ndarray
    table: ObservationTable

    @classmethod
    def of(
        cls, ds: xr.Dataset | xr.DataArray, time: Any, read: Callable[[Gridded], ObservationTable]
    ) -> OwnEnsemble | None:
        """Return None if `ds` has too few members, or is a record to fit a prior to.

        It is a record if it has no leads, and many frames lie outside the period or the period goes
        beyond it.
        """
        if all(ds.sizes.get(dim, 0) < FEWEST_MEMBERS for dim in MEMBER_DIMS):
            return None
        forecast = any(name in ds.coords for name in LEAD_DIMS)
        plain = as_dataset(ds := on_valid_times(ds))
        single = plain.sizes[find_axes(plain).time_dim] == 1
        gridded = Gridded(
            ds, step=window_of(plain) if single else None, parameters=find_parameters(plain)
        )
        table, own = read(gridded), gridded.steps
        if not len(met := np.intersect1d(table.reports.steps, own)):
            return cls(gridded, own, table) if single else None
        steps = requested_steps(time, gridded.clock, met)
        beyond = steps[0] < own[0] or steps[-1] > own[-1]
        if not (forecast or single) and (beyond or len(np.setdiff1d(own, steps)) >= FEWEST_FRAMES):
            return None
        if not len(steps := np.intersect1d(steps, own)):
            first, last = map(gridded.clock.text, own[[0, -1]])
            refuse(
                "time", time, f"a period within the ensemble's, from {first} to {last}, or a model="
            )
        return cls(gridded, steps, table)


def ensemble_model(gridded: Gridded, steps: np.ndarray) -> Model:
    """Take the members at `steps` as the prior."""
    frames = _frames(gridded, steps)
    signature, geometry, scaling, channels = _recordless(gridded, frames.flatten(0, 1), ())
    if (holes := (frames.isnan() & geometry.active.flatten()).any(2).any(0)).any():
        raise ValueError(
            f"The members have holes at {gridded.clock.text(steps[holes.numpy()][0])} where other "
            "members or times have values. Mask those cells everywhere, or pass a model=."
        )
    anomalies = scaling.encode(frames, torch.zeros(1, 2))
    shape = noise_like((anomalies - anomalies.mean(0)).flatten(0, 1), geometry, channels)
    prior = EnsemblePrior(geometry, scaling, shape, unknown_noise(), channels)
    streams = [
        stream_key(case, member)
        for case in gridded.trajectories
        for member in np.asarray(gridded.members)
    ]
    prior.hold(anomalies, streams, gridded.clock.keys(steps).tolist())
    return Model(prior, signature, {})


def hybrid_prior(
    record: GriddedRecord, layout: Layout, base: Model, dynamics: Dynamics
) -> tuple[HybridPrior, Frames]:
    """Run `dynamics` from the frames of the `record`, and regress its errors. See `fit_hybrid`."""
    gridded, prior = record.gridded, base.prior
    assert isinstance(prior, GaussianPrior)
    frames = complete_anomalies(record, prior)
    ends, members = frames.ends(2), gridded.members
    stepper = LabelledStepper(
        dynamics, gridded, base.signature, np.zeros(1, int) if members is None else members
    )
    steps, cases, rows = record.whereabouts(frames)[:, ends - 1]
    stepped = torch.empty(len(ends), gridded.size)
    for (step, case), own in (
        pd.DataFrame({"step": steps, "case": cases}).groupby(["step", "case"]).indices.items()
    ):
        before = prior.climatology.decode(frames.values[ends[own] - 1], frames.phase[ends[own] - 1])
        later = stepper.advanced(before.numpy(), step, case, rows[own])
        stepped[own] = prior.climatology.encode(torch.tensor(later), frames.phase[ends[own]])
    return fit_hybrid(prior, dynamics, frames, stepped, layout)


def _frames(gridded: Gridded, steps: np.ndarray) -> Tensor:
    """Read (trajectories times members, steps, state)."""
    cases = range(len(gridded.trajectories))
    return torch.tensor(np.concatenate([np.asarray(gridded.states(steps, case)) for case in cases]))


def _recordless(
    gridded: Gridded, frames: Tensor, periodic: Hashable | Sequence[Hashable]
) -> tuple[Signature, Geometry, Climatology, list[int]]:
    """Describe a state of which only `frames` are known, and give its parameters' channels."""
    record = GriddedRecord(gridded, gridded.placement.wrapping(periodic or ()), gridded.steps[:1])
    layout, active = record.layout(), frames.isfinite().any(0).view(len(gridded.variable_of), -1)
    channels = [gridded.channels[gridded.variables.index(name)][0] for name in gridded.parameters]
    active[channels] = False
    if not bool(active.any()):
        raise ValueError("The start has no value: it is all NaN. Give a state on the grid.")
    active[channels] = active.any(0)
    geometry = layout.geometry(active)
    # An update must not hand a model negative humidity, if it was given none.
    bounds = torch.tensor([-math.inf, math.inf, 1]).double()[:, None, None].repeat(1, *active.shape)
    fields = frames.unflatten(1, active.shape)
    for own in layout.limits:
        if own.never_negative and not bool((fields[:, own.channels] < 0).any()):
            bounds[0, own.channels] = 0
    scaling = scaling_of(
        frames, geometry, bounds.flatten(1) if bool((bounds[0] == 0).any()) else None
    )
    parameters = tuple(map(str, gridded.parameters))
    signature = replace(record.signature(), days=tuple(range(365)), parameters=parameters)
    return signature, geometry, scaling, channels
